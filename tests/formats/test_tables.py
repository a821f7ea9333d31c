import gzip
import io
from decimal import Decimal

import openpyxl
import pytest

from corepair.formats import cells
from corepair.formats.tables import TableSchema, read_table
from corepair.placement.errors import InputError

LAYOUT = TableSchema({"name": ("vm",), "memory_mb": (), "on": ()}, required=("name", "memory_mb"))
CLEAN = "name,memory_mb,on\nZoë,16384,true\n101,512,\n"


def read_rows(data):
    table = read_table(data, "t.csv", LAYOUT)
    return [
        (row.get_string("name"), row.get_integer("memory_mb"), row.get_boolean("on"))
        for row in table
    ]


def build_workbook(*rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    sheet = book.create_sheet("second")
    for row in rows:
        sheet.append(row)
    book.save(file)
    return file.getvalue()


FILE_FORMATS = {
    "clean": CLEAN.encode(),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "German Excel": "sep=;\nVM;Memory (MB);On\nZoë;16.384;WAHR\n;;\n101;512,00;\n".encode("cp1252"),
    "typed": 'Export, January\n\n name , memory mb , on\nZoë, "16,384", Yes\n\n101, 512'.encode(),
    "joined": "name,memory_mb,on\nZoë,16384,true\nname,memory_mb,on\n101,512,\n".encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "workbook": build_workbook(
        ["Title"], [], ["name", "memory_mb", "on"], ["Zoë", 16384, True], [101, 512]
    ),
}


@pytest.mark.parametrize("form", FILE_FORMATS)
def test_every_file_format_yields_same_rows(form):
    assert read_rows(FILE_FORMATS[form]) == [("Zoë", 16384, True), ("101", 512, None)]


INVALID_TABLES = {
    "line 3: memory_mb must be a number, not 'lots'": b"name,memory_mb\n\na,lots\n",
    "line 2: has 3 cells, and the header has 2": b"name,memory_mb\na,16,384\n",
    "line 2: memory_mb 4,000 could have a thousands separator": b"name;memory_mb\na;4,000\n",
    'the columns "name" and "VM" are duplicates': b"name,VM,memory_mb\n",
    "has no header row with the columns name, memory_mb": b"",
    "is a damaged gzip file": gzip.compress(CLEAN.encode())[:-9],
    "is not a workbook": b"PK\x03\x04 and no more",
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_invalid_table_is_reported_with_line(message):
    with pytest.raises(InputError, match=r"^t\.csv: ") as error:
        read_rows(INVALID_TABLES[message])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "separator", "number"),
    [
        ("1,5", ";", "1.5"),
        ("1.500", ",", "1.5"),
        ("1,500", ",", "1500"),
        ("0,125", ";", "0.125"),
        ("1.234,5", ";", "1234.5"),
        ("1,234.5", ",", "1234.5"),
        ("1\u202f234,5", ";", "1234.5"),
        ("40 %", ",", "0.4"),
    ],
)
def test_numbers_parse_in_any_locale(text, separator, number):
    assert cells.parse_decimal(text, separator) == Decimal(number)


@pytest.mark.parametrize("newline", ["\n", "\r"])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "utf-8") for name in ("姴袬", "Щ", "€d€", "한")),
        *((name, "cp1252") for name in ("é", "€", "œuvre")),
        *(("Щ", encoding) for encoding in ("utf-16-le", "utf-16-be")),
    ],
)
def test_short_file_is_decoded_exactly(name, encoding, newline):
    byte_order_mark = "\ufeff" if "16" in encoding else ""
    text = f"{byte_order_mark}name,memory_mb{newline}{name},1{newline}"
    assert read_rows(text.encode(encoding)) == [(name, 1, None)]


def test_file_in_unsupported_encoding_is_rejected():
    with pytest.raises(InputError, match="is not UTF-8 text"):
        read_rows("name,memory_mb\nサーバー、本番,1\n".encode("shift_jis"))

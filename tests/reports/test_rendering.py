import base64
import csv
import hashlib
import io
import json
import re
from decimal import Decimal
from xml.etree import ElementTree

import click
import pytest

from corepair.cli.report_output import add_report_options
from corepair.placement.errors import InputError
from corepair.reports.charts import render_chart
from corepair.reports.html_page import build_content_security_policy, render_fragment, render_page
from corepair.reports.report import (
    BarChart,
    Column,
    Figures,
    LineChart,
    Note,
    RangeChart,
    Report,
    Series,
    Table,
)
from corepair.reports.spreadsheet import render_csv
from corepair.reports.terminal import render_text

PRICES = Table(
    "prices",
    "Prices",
    [Column("Name"), Column("Price per host", 2), Column("Share", percent=True)],
    [["東京", Decimal("1234.567"), 0.5], ["b", -3, None]],
    total=["All", 1231.567, 1],
)


def make_report(text):
    axis, series = Column(text), [Series(text, [1]), Series(text, [2])]
    parts = [
        Note(text, "warning"),
        Figures([(axis, text)]),
        Table(text, text, [axis], [[text]], total=[text]),
        BarChart(text, axis, [text], series),
        BarChart(text, axis, [text], series, stacked=True),
        LineChart(text, axis, [text], series, text),
        RangeChart(text, axis, [text], [(1, 2, 3)]),
    ]
    return Report(text, parts, subtitle=text)


def test_html_escapes_markup_in_all_text():
    def parse_structure(text):
        root = ElementTree.fromstring(render_fragment(make_report(text)))
        return [(node.tag, sorted(node.attrib)) for node in root.iter()]

    assert parse_structure('"><b x="1">&') == parse_structure("plain")


def test_page_uses_only_stylesheet_allowed_by_its_policy():
    page = render_page(make_report("plain"))
    styles = re.search("<style>(.*)</style>", page, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(styles.encode()).digest()).decode()
    assert f"'sha256-{digest}'" in build_content_security_policy()
    assert not re.search(r"<script| style=|src=|href=|url\((?!#)", page)


def test_text_escapes_control_characters_and_keeps_brackets():
    text = render_text(make_report("[red]\x1b[2J\r"))
    assert "[red]\\x1b[2J\\r" in text
    assert text.replace("\n", "").isprintable()


def test_narrow_text_wraps_headings_and_aligns_cells():
    assert render_text(Report("T", [PRICES]), width=20).splitlines()[3:] == [
        "         Price",
        "Name  per host  Share",
        "----  --------  -----",
        "東京  1,234.57    50%",
        "b        -3.00      -",
        "----  --------  -----",
        "All   1,231.57   100%",
    ]


def test_truncated_table_names_csv_option():
    table = Table("many", "", [Column("N")], [[index] for index in range(9)], terminal_rows=2)
    assert "7 more; --csv --table many" in render_text(Report("T", [table]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("=1+1", "'=1+1"), (" @a", "' @a"), ("-a", "'-a"), ("a;+1", "a;'+1"), ("a-b, c", "a-b, c")],
)
def test_csv_escapes_formulas(text, expected):
    table = Table("t", "", [Column(text)], [[text]])
    assert list(csv.reader(io.StringIO(render_csv(table)))) == [[expected], [expected]]


def test_csv_keeps_precision_and_omits_total():
    assert render_csv(PRICES).splitlines()[1:] == ["東京,1234.567,0.5", "b,-3,"]


def test_stacked_bars_are_proportional_and_hatched():
    chart = BarChart("T", Column("n"), ["a"], [Series("x", [10]), Series("y", [30])], stacked=True)
    root = ElementTree.fromstring(render_chart(chart))
    first, second = root.findall(".//rect[@class='bar']")
    assert float(second.get("width")) == pytest.approx(3 * float(first.get("width")), abs=0.3)
    assert len({path.get("d") for path in root.findall(".//pattern/path")}) == 2


@pytest.mark.parametrize("value", [0, 0.0, 1e-7, 1, Decimal("2.5"), 10**15])
def test_chart_stays_inside_view_box(value):
    axis, series = Column("n"), [Series("x", [value])]
    for chart in (
        BarChart("T", axis, ["a"], series),
        LineChart("T", axis, ["a"], series),
        RangeChart("T", axis, ["a"], [(0, value, value)]),
    ):
        positions = re.findall(r' c?[xy]\d?="([^"]+)"', render_chart(chart))
        assert positions
        assert all(0 <= float(position) <= 640 for position in positions)


def write_with_options(report, *options):
    callback = add_report_options(lambda output: output.write_report(report))
    return click.command("report")(callback).main(options, standalone_mode=False)


def test_write_report_prints_json_and_writes_files(tmp_path, capsys):
    report = Report("T", [PRICES], {"price": Decimal("0.10")}, complete=False)
    page, csv_path = tmp_path / "r.html", tmp_path / "r.csv"
    assert write_with_options(report, "--json", "--html", str(page), "--csv", str(csv_path)) == 1
    assert json.loads(capsys.readouterr().out) == {"price": 0.1}
    assert "1,234.57" in page.read_text()
    assert csv_path.read_text().startswith("Name,")


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--json", "--csv"], "same destination"),
        (["--table", "prices"], "add --csv"),
        (["--csv", "--table", "price"], 'did you mean "prices"'),
    ],
)
def test_write_report_rejects_conflicting_options(options, expected_error):
    with pytest.raises(InputError, match=expected_error):
        write_with_options(Report("T", [PRICES]), *options)

import json
from pathlib import Path

import openpyxl
import pytest

from corepair.formats.fleet_file import read_fleet
from corepair.placement.model import Group
from support.fleets import make_fleet, make_host, make_vm
from support.prerequisites import get_shared_path

VINFO = """VM,Powerstate,Template,CPUs,Memory,Folder,Host,VM ID
web,poweredOn,False,2,4096,Müller,ESX1.example.org,vm-1
web,poweredOn,False,1,16384,Müller,esx2,vm-2
old,poweredOff,False,1,512,Müller,esx2,vm-3
gold,poweredOff,True,1,512,,esx2,vm-4
lost,poweredOn,False,1,512,,esx9,vm-5
"""
VHOST = """Host,Cluster,in Maintenance Mode,HT Active,# CPU,# Cores,# Memory
esx1.example.org,prod,False,True,2,16,262144
esx2,prod,True,False,1,8,65536
"""
ESXI = {"scheduler": "esxi", "migration_domain": "prod"}
RVTOOLS = make_fleet(
    make_host("esx1.example.org", 16, 262144, **ESXI),
    make_host("esx2", 8, 65536, "process", threads_per_core=1, state="maintenance", **ESXI),
    make_vm("web (vm-1)", 2, tenant="Müller", memory_mb=4096, host="esx1.example.org"),
    make_vm("web (vm-2)", 1, tenant="Müller", memory_mb=16384, host="esx2"),
)


@pytest.fixture
def load(command):
    def run_import(files, *options, encoding="utf-8"):
        for name, text in files.items():
            if text is not None:
                Path(name).write_text(text, encoding)
        return command("import", *files, "--output", "fleet.yaml", "--json", *options)

    return run_import


def get_skip_reasons(result):
    return {entry["name"]: entry["reason"] for entry in result.json["left_out"]}


def test_import_reads_or_reports_every_rvtools_row(load):
    files = {
        "RVTools_tabvInfo.csv": VINFO,
        "RVTools_tabvHost.csv": VHOST,
        "RVTools_tabvCPU.csv": "VM,CPUs",
    }
    result = load(files, "--boundary", "vm", "--tenant-column", "folder")
    assert read_fleet("fleet.yaml") == RVTOOLS
    assert get_skip_reasons(result) == {
        "old": "it is powered off or suspended (--powered-off keeps it)",
        "gold": "it is a template",
        "lost (on esx9)": "its host is not listed",
    }


def test_import_of_german_excel_files_gives_same_fleet(load):
    def to_german_locale(text):
        text = text.replace(",", ";").replace("False", "FALSCH").replace("True", "WAHR")
        return "Inventar\r\n\r\n" + text.replace("16384", "16.384").replace("262144", "262.144")

    files = {"h.csv": to_german_locale(VHOST), "i.csv": to_german_locale(VINFO)}
    load(files, "--boundary", "vm", "--tenant-column", "Folder", encoding="cp1252")
    assert read_fleet("fleet.yaml") == RVTOOLS


def test_import_of_workbook_with_internal_headings_gives_same_fleet(load):
    headers = {
        "vHost": "vHostName,vHostCluster,vHostinMaintenanceMode,vHostHTActive,vHostNumCpu,"
        "vHostNumCpuCores,vHostMemorySize",
        "vInfo": "vInfoVMName,vInfoPowerstate,vInfoTemplate,vInfoCPUs,vInfoMemory,vInfoFolder,"
        "vInfoHost,vInfoObjectID",
    }
    book = openpyxl.Workbook()
    for name, text in (("vInfo", VINFO), ("vHost", VHOST)):
        sheet = book.create_sheet(name)
        for line in (headers[name], *text.splitlines()[1:]):
            sheet.append([int(cell) if cell.isdigit() else cell for cell in line.split(",")])
    book.save("export.xlsx")
    load({"export.xlsx": None}, "--boundary", "vm", "--tenant-column", "Folder")
    assert read_fleet("fleet.yaml") == RVTOOLS


def test_import_of_rvtools_sample_accounts_for_nine_vms(load):
    path = get_shared_path("data/inventory/rvtools/migration-planner-example1.xlsx")
    result = load({path: None}, "--boundary", "vm")
    assert (result.json["hosts"], result.json["vms"], len(result.json["left_out"])) == (7, 0, 9)
    assert get_skip_reasons(result)["vm-9"] == "it has no CPUs or memory"


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_import_of_openstack_lists_accounts_for_all_servers(load, suffix):
    directory = get_shared_path("data/inventory/openstack-cli")
    names = "server-list-long", "flavor-list-long", "hypervisor-list-long-2.87"
    files = dict.fromkeys(directory / f"{name}.{suffix}" for name in names)
    assert "--threads-per-core" in load(files, "--boundary", "vm").err
    result = load(files, "--boundary", "vm", "--threads-per-core", "2")
    assert read_fleet("fleet.yaml") == make_fleet(make_host("host2", 1, 8192))
    assert sorted(get_skip_reasons(result).values()) == [
        "it has no host (only an admin's list shows hosts)",
        "its cell did not answer",
    ]
    assert "2.87" in load({directory / f"hypervisor-list-long-default.{suffix}": None}).err


def test_import_takes_server_sizes_and_boundaries_from_flavors(load):
    hypervisor = {
        "hypervisor_hostname": "node-a.example.org",
        "service": {"host": "cmp1"},
        "cpu_info": {"topology": {"threads": 4}},
        "vcpus": 32,
        "memory_mb": 65536,
        "status": "disabled",
    }
    files = {
        "hypervisors.json": json.dumps({"hypervisors": [hypervisor]}),
        "flavors.csv": "ID,Name,RAM,Disk,VCPUs,Properties\n"
        "1,small,1024,1,1,{}\n2,safe,1024,1,2,{'corepair:boundary': 'process'}\n",
        "servers.csv": "ID,Name,Status,Flavor,Host,Project ID\n1,a,SHUTOFF,small,cmp1,acme\n"
        "2,b,ACTIVE,safe,node-a,acme\n3,c,SHELVED_OFFLOADED,small,None,acme\n4,d,ACTIVE,gone,cmp1,acme\n",
    }
    result = load(files, "--boundary", "vm", "--vm-boundary", "tenant")
    on = "node-a.example.org"
    assert read_fleet("fleet.yaml") == make_fleet(
        make_host(on, 8, threads_per_core=4, state="maintenance"),
        make_vm("a", 1, "tenant", host=on),
        make_vm("b", 2, "process", host=on),
    )
    assert list(get_skip_reasons(result)) == ["c", "d (flavor gone)"]


HOSTS = "Host,Cores,Threads per core,RAM (GB),Boundary,CPU ratio,Owner\nh,4,2,64,VM,1.5,ops\n"


def test_import_of_generic_tables_accepts_fleet_file_keys(load):
    files = {
        "hosts.csv": HOSTS + "Total,4,2,64\n",
        "vms.csv": "name;project;vCPUs;memory_mb;host;group;utilization\nv;acme;1;1024;h;db;25%\n",
        "groups.csv": "name,policy\ndb,affinity\n",
    }
    result = load(files)
    assert read_fleet("fleet.yaml") == make_fleet(
        make_host(cpu_ratio="1.5"),
        Group("db", "affinity"),
        make_vm(host="h", groups=["db"], utilization=0.25),
    )
    assert get_skip_reasons(result) == {"Total": "it is a row of totals"}
    assert result.json["notes"] == ["hosts.csv: these columns were not read: Owner."]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"h.csv": VHOST},
            "line 2: does not say how the host's scheduler isolates VMs; give --boundary",
        ),
        ({"i.csv": VINFO}, "none of the files lists hosts"),
        ({"h.csv": "name,cores,memory_mb\nh,1,1\n"}, "give --threads-per-core"),
        ({"h.csv": HOSTS.replace("RAM (GB)", "RAM")}, "named memory_mb or memory_gb"),
        (
            {"h.csv": HOSTS, "v.csv": "name,vcpus,memory_mb,boundry\nv,1,1,process\n"},
            'did you mean "boundary"',
        ),
        (
            {"h.csv": HOSTS, "v.csv": "name,vcpus,memory_mb\nv,1,1\nv,1,1\n"},
            'v.csv: line 3: the name "v" is used twice',
        ),
        ({"i.csv": VINFO.replace("CPUs", "Size")}, "line 1: the header has no column named CPUs"),
        ({"x.csv": "a,b\n1,2\n"}, "x.csv: is not an RVTools or OpenStack export"),
    ],
)
def test_import_error_names_cause_and_writes_nothing(load, files, message):
    result = load(files)
    assert (result.status, Path("fleet.yaml").exists()) == (2, False)
    assert message in result.err


def test_import_of_host_with_smt_off_keeps_hardware_threads(load):
    header = "Host,HT Available,HT Active,# Cores,# Memory\n"
    load({"h.csv": header + "off,True,False,8,1024\nnone,False,False,8,1024\n"}, "--boundary", "vm")
    hosts = read_fleet("fleet.yaml").hosts.values()
    assert [(h.threads_per_core, h.boundary) for h in hosts] == [(2, "process"), (1, "process")]


def test_import_never_merges_tenantless_vm_into_same_named_tenant(load):
    load({"h.csv": HOSTS, "v.csv": "name,tenant,vcpus,memory_mb\nacme,,1,1\nweb,acme,1,1\n"})
    assert len({entry.tenant for entry in read_fleet("fleet.yaml").vms.values()}) == 2


def test_import_preserves_list_in_json_table(load):
    vms = [{"name": "v", "vcpus": 1, "memory_mb": 1, "traits": ["gpu", "ssd"]}]
    load({"h.csv": HOSTS, "v.json": json.dumps(vms)})
    assert read_fleet("fleet.yaml").vms["v"].traits == {"gpu", "ssd"}


def test_import_skips_total_row_of_rvtools_hosts(load):
    header = "Host,HT Active,# Cores,# Memory\n"
    rows = "esx,True,8,1024\nTotal,,8,1024\n"
    load({"h.csv": header + rows}, "--boundary", "vm", "--threads-per-core", "2")
    assert list(read_fleet("fleet.yaml").hosts) == ["esx"]


def test_import_never_misdetects_utf_8(load):
    load({"h.csv": "name,cores,threads_per_core,memory_mb\n秸函滴侧秸,1,1,1\n"})
    assert list(read_fleet("fleet.yaml").hosts) == ["秸函滴侧秸"]


def test_missing_column_error_uses_closest_schema(load):
    result = load({"v.csv": "tenant,vcpus,memory_mb,host\nacme,1,1,h\n"})
    assert "has no column named name" in result.err


def test_unknown_encoding_error_names_the_option_value(load):
    result = load({"h.csv": VHOST}, "--encoding", "cp125")
    assert (result.status, 'unknown encoding "cp125"' in result.err) == (2, True)

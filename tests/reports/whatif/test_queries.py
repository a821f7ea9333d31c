import json
from xml.etree import ElementTree

import pytest

from corepair.placement.errors import InputError
from corepair.placement.model import Group
from corepair.reports.html_page import render_fragment
from corepair.reports.report import Table
from corepair.reports.serialization import deserialize_report, serialize_report, to_json_types
from corepair.reports.spreadsheet import render_csv
from corepair.reports.terminal import render_text
from corepair.reports.whatif.queries import (
    AdviseQuery,
    CompareQuery,
    FailureQuery,
    FitQuery,
    GrowQuery,
    ModesQuery,
    QueryContext,
    ScenariosQuery,
    ThroughputQuery,
)
from corepair.solver.analysis import isolation_comparison, placement
from corepair.solver.analysis.host_modes import compare_mode_assignments
from corepair.solver.planners.pack.planner import pack_fleet
from support.fleets import generate_random_fleet, make_fleet, make_host, make_vm


def build_report(fleet, query):
    return query.build_report(QueryContext(fleet, "test"), lambda step, fraction: None)


def run_query(fleet, query):
    return to_json_types(build_report(fleet, query).data)


def make_hosts(count, **overrides):
    return [make_host(f"h{index}", **overrides) for index in range(count)]


def make_vms(count, prefix="v", **overrides):
    return [make_vm(f"{prefix}{index}", **overrides) for index in range(count)]


def test_compare_counts_each_mode_and_adds_missing_hosts():
    # Four tenants with three 1-vCPU VMs each, on two hosts of four cores.
    vms = [make_vm(f"v{index}", tenant=f"t{index % 4}") for index in range(12)]
    modes = run_query(
        make_fleet(*make_hosts(2), *vms), CompareQuery(price_per_host=100, time_limit=60)
    )["ways"]

    def get_column(key):
        return [mode[key] for mode in modes.values()]

    assert list(modes) == ["unprotected", "smt_off", "cookie_per_vm", "tenant_pairing"]
    assert get_column("hosts_needed") == [2, 3, 3, 2]
    assert get_column("hosts_to_buy") == [0, 1, 1, 0]
    assert get_column("cost") == [200, 300, 300, 200]
    assert get_column("stranded_threads") == [0, 0, 12, 4]
    assert get_column("vcpus_for_sale")[:3] == [16, 8, 8]
    assert 12 <= modes["tenant_pairing"]["vcpus_for_sale"] <= 16


def test_compare_packs_whole_vms_and_lists_unplaced_ones():
    vms = [*make_vms(4, vcpus=6), make_vm("huge", 8, memory_mb=10**6)]
    modes = run_query(make_fleet(*make_hosts(2), *vms), CompareQuery(time_limit=60))["ways"]
    assert modes["unprotected"]["hosts_needed"] == 4
    assert modes["unprotected"]["left_over"] == ["huge"]
    assert len(modes["smt_off"]["left_over"]) == 5


def test_compare_adds_hosts_for_anti_affinity_group():
    fleet = make_fleet(*make_hosts(2), Group("g", "anti-affinity"), *make_vms(7, groups=["g"]))
    assert run_query(fleet, CompareQuery(time_limit=60))["ways"]["unprotected"]["hosts_needed"] == 7


def make_model(name, cores, price, **overrides):
    return dict(name=name, cores=cores, memory_mb=65536, boundary="vm", price=price, **overrides)


def test_grow_finds_full_month_and_cheapest_complete_model():
    fleet = make_fleet(*make_hosts(4), *make_vms(2, vcpus=4))
    models = [make_model("tiny", 1, 1), make_model("odd", 5, 100), make_model("even", 6, 130)]
    result = run_query(fleet, GrowQuery(vms_per_month=2, months=6, models=models, time_limit=60))
    assert (result["n_plus_one_lost_in_month"], result["full_in_month"]) == (3, 4)
    assert result["vcpus_when_full"] == 32
    # Per core `odd` is cheaper, but these VMs cannot use its fifth core.
    assert [
        (name, entry["hosts"], entry["left_over"]) for name, entry in result["models"].items()
    ] == [
        ("even", 2, 0),
        ("odd", 3, 0),
        ("tiny", 0, 6),
    ]
    assert result["cheapest"] == "even"


def test_grow_compounds_and_buys_smt_off_hosts_for_process_vms():
    fleet = make_fleet(make_host(boundary="process"), *make_vms(2, boundary="process"))
    result = run_query(
        fleet, GrowQuery(percent=100, months=3, models=[make_model("m", 4, 1)], time_limit=60)
    )
    assert [month["vms"] for month in result["months"]] == [2, 4, 8, 16]
    assert result["models"]["m"] == {"hosts": 3, "smt_off": 3, "cost": 3, "left_over": 0}


def test_grow_rejects_growth_beyond_vm_limit():
    with pytest.raises(InputError, match="in month 6"):
        run_query(make_fleet(make_host(), make_vm()), GrowQuery(percent=1000))


def test_modes_disables_smt_only_for_process_vms():
    vms = [*make_vms(4, "p", boundary="process"), *make_vms(12, vcpus=2)]
    result = run_query(make_fleet(*make_hosts(4), *vms), ModesQuery(time_limit=60))
    assert sorted(result["hosts"].values()) == ["process", "vm", "vm", "vm"]
    unplaced_counts = {name: len(entry["left_over"]) for name, entry in result["options"].items()}
    assert unplaced_counts["recommended"] == 0 < unplaced_counts["current"] == 4
    assert unplaced_counts["all_smt_off"] > 0
    smt_safe_fleet = make_fleet(*make_hosts(4, boundary="process", smt_leaks=False), *vms)
    assert set(run_query(smt_safe_fleet, ModesQuery(time_limit=60))["hosts"].values()) == {"vm"}


def test_modes_reserves_growth_capacity_for_process_vms():
    vms = [*make_vms(4, "p", boundary="process"), *make_vms(12, vcpus=2)]
    assert (
        run_query(make_fleet(*make_hosts(12), *vms), ModesQuery(time_limit=60))["options"][
            "recommended"
        ]["smt_off"]
        == 3
    )


def test_advise_lists_free_siblings_except_in_shared_domains():
    vms = [*make_vms(2, vcpus=3), make_vm("shares", 1, "tenant"), make_vm("strict", 1, "process")]
    result = run_query(make_fleet(make_host(cores=16, smt_leaks=False), *vms), AdviseQuery())
    assert result["odd_flavors"] == [{"vcpus": 3, "memory_mb": 1024, "free_vcpus": 4, "vms": 2}]


def test_advise_omits_sibling_when_threads_are_exhausted():
    fleet = make_fleet(
        make_host(cores=2, single_cores=1), make_vm("a", 1, host="h"), make_vm("b", 2, host="h")
    )
    assert run_query(fleet, AdviseQuery())["odd_flavors"] == []


def test_advise_recommends_pairing_only_on_busy_host():
    assert (
        len(
            run_query(make_fleet(make_host(cores=8), *make_vms(4, vcpus=4)), AdviseQuery())[
                "paired"
            ]
        )
        == 4
    )
    assert (
        run_query(make_fleet(make_host(cores=8), *make_vms(2, vcpus=4)), AdviseQuery())["paired"]
        == []
    )


def test_advise_recommends_resize_or_smt_off_for_host_sized_vm():
    (large,) = run_query(
        make_fleet(make_host(cores=96), make_vm(vcpus=192)), AdviseQuery(sockets=4)
    )["large_vms"]
    assert (large["smaller_vcpus"], large["smt_off_vcpus"]) == (184, 96)
    assert large["throughput"] < large["smaller_throughput"] < large["smt_off_throughput"]
    assert (
        run_query(make_fleet(make_host(cores=96), make_vm(vcpus=100)), AdviseQuery())["large_vms"]
        == []
    )


def make_scenario(name, *changes):
    return {"name": name, "changes": list(changes)}


def test_scenarios_start_from_same_fleet_and_move_only_displaced_vms():
    vms = [make_vm(f"v{index}", 1, "tenant", host=f"h{index // 6}") for index in range(12)]
    scenarios = [
        make_scenario("stronger", {"set_tier": {"tenants": "acme", "tier": "vm"}}),
        make_scenario("smaller", {"remove_hosts": ["h1", "h2"]}),
        make_scenario("denser", {"remove_hosts": ["h1", "h2"]}, {"set_hosts": {"cpu_ratio": 2}}),
    ]
    result = run_query(
        make_fleet(*make_hosts(3), *vms), ScenariosQuery(scenarios=scenarios, time_limit=60)
    )
    assert {
        name: (entry["hosts"], entry["moved"], len(entry["left_over"]), entry["n_plus_one"])
        for name, entry in result["scenarios"].items()
    } == {
        "now": (3, 0, 0, True),
        "stronger": (3, 4, 0, False),
        "smaller": (1, 2, 4, False),
        "denser": (1, 6, 0, False),
    }


def test_modes_keeps_stopped_vms_on_their_hosts():
    def count_hosts_used(state):
        vms = [make_vm(f"v{index}", host=f"h{index}", state=state) for index in range(2)]
        return compare_mode_assignments(make_fleet(*make_hosts(2), *vms), 1)["current"].hosts_used

    assert (count_hosts_used("running"), count_hosts_used("stopped")) == (1, 2)


@pytest.mark.parametrize(
    "fields", [{"movable": False}, {"state": "stopped"}, {"live_migratable": False}]
)
def test_scenario_removing_host_leaves_immovable_vm_unplaced(fields):
    fleet = make_fleet(*make_hosts(2), make_vm(host="h0", **fields))
    result = run_query(
        fleet, ScenariosQuery(scenarios=[make_scenario("s", {"remove_hosts": "h0"})])
    )
    assert list(result["scenarios"]["s"]["left_over"]) == ["v"]


def test_failure_first_places_vms_of_down_hosts():
    fleet = make_fleet(
        *make_hosts(2),
        make_host("d", state="down"),
        make_vm("a", 8, host="h0"),
        make_vm("b", 8, host="d"),
    )
    assert run_query(fleet, FailureQuery())["survives"] is False


ALL_QUERIES = [
    FitQuery(vms=[{"vcpus": 1, "memory_mb": 512}], rebalance=True, time_limit=1),
    FitQuery(vms=[{"vcpus": 1, "memory_mb": 512}, {"vcpus": 2, "memory_mb": 512}], time_limit=0.3),
    CompareQuery(price_per_host=9.5, time_limit=0.3),
    FailureQuery(k=2, time_limit=0.3),
    GrowQuery(percent=10, months=6, time_limit=0.3),
    ModesQuery(time_limit=0.3),
    AdviseQuery(time_limit=0.3),
    ThroughputQuery(utilization=0.3, time_limit=0.3),
    ScenariosQuery(
        scenarios=[
            make_scenario(
                "<b>", {"add_hosts": {"name": "n", "cores": 4, "memory_mb": 9, "boundary": "vm"}}
            )
        ],
        time_limit=0.3,
    ),
]
EDGE_CASE_FLEETS = [
    make_fleet(),
    make_fleet(make_host(cores=0, memory_mb=0), make_vm(host="h")),
    make_fleet(make_vm()),
    make_fleet(make_host(), make_host("i"), make_vm(host="h", migrating_to="i", utilization=0)),
    *(generate_random_fleet(seed, 5, 12, placed=0.8, legal=seed % 2) for seed in range(4)),
]


@pytest.mark.parametrize("query", ALL_QUERIES, ids=lambda entry: type(entry).__name__)
def test_every_query_renders_in_every_format_or_raises_input_error(query):
    report_count = 0
    for fleet in EDGE_CASE_FLEETS:
        try:
            report = build_report(fleet, query)
        except InputError as error:
            assert len(fleet.vms) < 2, error
            continue
        report_count += 1
        stored = deserialize_report(json.loads(json.dumps(serialize_report(report))))
        assert render_text(stored) == render_text(report)
        assert ElementTree.fromstring(render_fragment(stored)).find(".//b") is None
        for table in (part for part in report.parts if isinstance(part, Table)):
            assert len(render_csv(table).splitlines()) == len(table.rows) + 1
    assert report_count >= 5


def test_compare_never_needs_more_hosts_for_weaker_mode(monkeypatch):
    def pack_suboptimally(fleet, strategy, *args, **kwargs):
        strategy = "spread" if fleet.vms["v0"].boundary == "host" else strategy
        return pack_fleet(fleet, strategy, *args, **kwargs)

    monkeypatch.setattr(placement, "pack_fleet", pack_suboptimally)
    modes = run_query(
        make_fleet(*make_hosts(4, scheduler="esxi"), *make_vms(4, vcpus=2)),
        CompareQuery(time_limit=60),
    )["ways"]
    assert [mode["hosts_needed"] for mode in modes.values()] == [1, 2, 1, 1]
    assert [mode["hosts_to_buy"] for mode in modes.values()] == [0] * 4


def test_grow_buys_no_host_for_vms_that_still_fit():
    # Only the large VM's copies are rejected; the small hosts accept all the others.
    fleet = make_fleet(
        make_host("large", 4), *make_hosts(40, cores=1), make_vm("big", 8), *make_vms(3, vcpus=2)
    )
    result = run_query(
        fleet, GrowQuery(vms_per_month=8, months=1, models=[make_model("m", 4, 1)], time_limit=60)
    )
    assert (result["full_in_month"], result["models"]["m"]["hosts"]) == (1, 2)


def test_grow_rejects_capacity_beyond_vm_limit():
    fleet = make_fleet(*make_hosts(100, cores=10_000, memory_mb=2**30), make_vm())
    with pytest.raises(InputError, match="capacity for over 1,000,000"):
        run_query(fleet, GrowQuery(percent=1))


def test_compare_buys_missing_shape_despite_idle_hosts():
    fleet = make_fleet(make_host("large", 8), *make_hosts(4, cores=2), *make_vms(2, vcpus=8))
    modes = run_query(fleet, CompareQuery(time_limit=60))["ways"]
    assert (modes["smt_off"]["hosts_needed"], modes["smt_off"]["hosts_to_buy"]) == (2, 1)


def test_compare_repacks_to_count_vcpus_for_sale(monkeypatch):
    monkeypatch.setattr(isolation_comparison, "_TRIAL_SECONDS", 60)
    # Each large VM comes with eight small ones, and only the one large host can take it.
    vms = [make_vm("large", 8), *make_vms(8, vcpus=2)]
    fleet = make_fleet(make_host("large", 12), *make_hosts(12, cores=2), *vms)
    assert (
        run_query(fleet, CompareQuery(time_limit=60))["ways"]["cookie_per_vm"]["vcpus_for_sale"]
        >= 64
    )

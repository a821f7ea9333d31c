import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corepair.agents.node.leaks import read_leaks
from corepair.agents.node.libvirt import parse_domain, parse_status, read_sched_core_setting
from corepair.agents.node.topology import read_topology
from support.hypervisor import CPU, MDS_LEAK, write_cpus, write_files
from support.prerequisites import get_shared_path

L1TF = "Mitigation: PTE Inversion"
VMSCAPE = "Mitigation: IBPB before exit to userspace"


def test_inspect_matches_expected_topology_of_real_sysfs_trees(command, tmp_path):
    trees = sorted(get_shared_path("data/hosts").glob("*.json"))
    assert len(trees) > 10
    for path in trees:
        tree = json.loads(path.read_text())
        root = write_files(tmp_path / path.stem, tree["files"])
        result = command("agent", "inspect", "--sysroot", root, "--json").json
        assert result["siblings"] == tree["expected_sibling_groups"], path.stem
        assert [result[key] for key in ("cores", "threads")] == [
            tree["expected"][key] for key in ("cores", "threads")
        ]
        assert result["smt_leaks"] == (path.stem != "arm-gb10-vulns"), path.stem
        assert result["core_scheduling"] is None


@given(st.data(), st.integers(1, 12), st.sampled_from([1, 2, 4, 8]), st.booleans(), st.booleans())
def test_topology_groups_online_siblings(tmp_path_factory, data, cores, width, masks, listed):
    cpus = data.draw(st.permutations(range(0, 3 * cores * width, 3)))
    offline = data.draw(st.sets(st.sampled_from(cpus), max_size=min(len(cpus) - 1, 6)))
    groups = [cpus[start : start + width] for start in range(0, len(cpus), width)]
    files = {f"{CPU}/cpufreq/boost": "1"}
    for group in groups:
        for cpu in group:
            if masks:
                mask = f"{sum(1 << sibling for sibling in group):_x}".replace("_", ",")
                files[f"{CPU}/cpu{cpu}/topology/thread_siblings"] = mask + "\n"
            else:
                files[f"{CPU}/cpu{cpu}/topology/core_cpus_list"] = str(group)[1:-1] + "\n\0"
    files |= {f"{CPU}/cpu{cpu}/online": "0\n" for cpu in offline}
    if listed:
        files[f"{CPU}/online"] = ",".join(map(str, set(cpus) - offline)) + "\n\0"
    topology = read_topology(write_files(tmp_path_factory.mktemp("tree"), files))
    expected = sorted(tuple(sorted(set(group) - offline)) for group in groups)
    assert list(topology.siblings) == [core for core in expected if core]


def test_mixed_core_widths_use_smallest_smt_width(tmp_path):
    topology = read_topology(write_cpus(tmp_path, [(0, 1, 2, 3), (4, 5), (8,)]))
    assert (topology.cores, topology.threads_per_core, topology.single_cores) == (3, 2, 1)


@pytest.mark.parametrize(
    "files",
    [{}, {f"{CPU}/online": "0-x"}, {f"{CPU}/online": "0-3", f"{CPU}/smt/active": "1"}],
    ids=["empty", "malformed", "no topology"],
)
def test_inspect_rejects_tree_without_sibling_data(command, tmp_path, files):
    result = command("agent", "inspect", "--sysroot", write_files(tmp_path / "tree", files))
    assert (result.status, result.out) == (2, "")
    assert CPU in result.err


@pytest.mark.parametrize(
    ("statuses", "leaks", "mitigated"),
    [
        ({}, False, True),
        ({"mds": MDS_LEAK}, True, True),
        ({"mds": "Mitigation: Clear CPU buffers; SMT mitigated"}, False, True),
        ({"mds": "Mitigation: Clear CPU buffers; SMT Host state unknown"}, True, True),
        ({"mds": "Vulnerable; SMT disabled"}, True, False),
        ({"mds": ""}, True, True),
        ({"mds": "Mitigation: Something new"}, True, True),
        ({"l1tf": L1TF}, True, True),
        ({"l1tf": f"{L1TF}; VMX: vulnerable"}, True, False),
        ({"l1tf": f"{L1TF}; VMX: EPT disabled"}, False, True),
        ({"tsx_async_abort": "Vulnerable"}, True, False),
        ({"tsx_async_abort": "Mitigation: TSX disabled"}, False, True),
        ({"mmio_stale_data": "Unknown: No mitigations"}, True, True),
        ({"gather_data_sampling": "Vulnerable: No microcode"}, True, False),
        ({"gather_data_sampling": "Mitigation: Microcode"}, False, True),
        ({"srbds": "Unknown: Dependent on hypervisor status"}, True, True),
        ({"retbleed": "Mitigation: untrained return thunk; SMT vulnerable"}, True, True),
        ({"spec_store_bypass": "Vulnerable"}, False, True),
        ({"vmscape": VMSCAPE, "spectre_v2": "Mitigation: IBRS; STIBP: conditional"}, True, True),
        ({"vmscape": VMSCAPE, "spectre_v2": "Mitigation: IBRS; STIBP: always-on"}, False, True),
        ({"vmscape": VMSCAPE, "spectre_v2": "Mitigation: Enhanced / Automatic IBRS"}, False, True),
        ({"vmscape": VMSCAPE}, True, True),
        ({"future_leak": "Vulnerable: No microcode"}, True, True),
        ({"future_leak": "Mitigation: Microcode"}, False, True),
        ({"meltdown": "Vulnerable"}, True, False),
        ({"meltdown": "Mitigation: PTI"}, False, True),
        ({"retbleed": "Vulnerable"}, True, False),
        ({"spectre_v2": "Vulnerable; IBPB: disabled; STIBP: disabled"}, True, False),
        ({"spectre_v2": "Mitigation: Enhanced / Automatic IBRS; BHI: Vulnerable"}, False, True),
        ({"spec_rstack_overflow": "Vulnerable"}, True, False),
        ({"spec_rstack_overflow": "Vulnerable: Safe RET, no microcode"}, True, False),
        ({"spec_rstack_overflow": "Mitigation: safe RET, no microcode"}, True, False),
        ({"spec_rstack_overflow": "Mitigation: Safe RET"}, False, True),
    ],
)
def test_only_known_safe_status_clears_leak(tmp_path, statuses, leaks, mitigated):
    result = read_leaks(write_cpus(tmp_path, [(0, 1)], **statuses))
    assert (bool(result), all(leak.mitigated for leak in result)) == (leaks, mitigated)


@pytest.mark.parametrize(
    ("vendor", "family", "has_file", "expected"),
    [
        ("AuthenticAMD", 25, False, ["tsa"]),
        ("AuthenticAMD", 25, True, []),
        ("AuthenticAMD", 23, False, []),
        ("GenuineIntel", 25, False, []),
    ],
)
def test_missing_tsa_file_is_a_leak_on_amd_family_0x19(
    tmp_path, vendor, family, has_file, expected
):
    write_cpus(tmp_path, [(0, 1)])
    write_files(tmp_path, {"proc/cpuinfo": f"vendor_id\t: {vendor}\ncpu family\t: {family}\n"})
    if not has_file:
        (tmp_path / CPU / "vulnerabilities/tsa").unlink()
    assert [leak.name for leak in read_leaks(tmp_path)] == expected


def test_parse_status_reads_pid_vcpus_and_project():
    text = get_shared_path("data/inventory/libvirt/nova-1.0-run-domstatus.xml").read_bytes()
    status = parse_status(text)
    assert (status.name, status.pid, status.vcpu_threads) == (
        "instance-00000001",
        1791722,
        {0: 1791749},
    )
    assert status.from_nova
    assert f'project uuid="{status.project}"'.encode() in text
    assert f"<memory unit='KiB'>{status.memory_mb * 1024}<".encode() in text


def test_parse_domain_reads_nova_1_1_metadata():
    metadata = get_shared_path(
        "data/inventory/libvirt/nova-1.1-metadata-from-unit-test.xml"
    ).read_text()
    domain = parse_domain(
        f"<domain><name>a</name><metadata>{metadata}</metadata></domain>".encode()
    )
    assert domain.project == "f241e906-010e-4917-ae81-53f4fb8aa021"


@pytest.mark.parametrize(
    ("text", "setting"),
    [('#sched_core = "full"', "none"), ("  sched_core='vcpus' # why\r\n", "vcpus"), ("", "none")],
)
def test_sched_core_setting_tolerates_comments_and_quotes(tmp_path, text, setting):
    assert (
        read_sched_core_setting(write_files(tmp_path, {"etc/libvirt/qemu.conf": text})) == setting
    )

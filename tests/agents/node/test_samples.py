import itertools
import time
from pathlib import Path

from corepair.agents.node.enforcer import Verdict
from corepair.agents.node.sampler import MAX_GAP_S, Counters, Sampler, compute_counter_deltas
from corepair.agents.node.spool import Spool
from corepair.agents.protocol import Sample
from support.hypervisor import build_policy, run_busy_loop

ENFORCED, VIOLATED = Verdict("enforced"), Verdict("violated", "why")
DRIFTED = Verdict("enforced", drifted=True)
SAMPLE = Sample("a", 1, 2, "enforced")


def collect_spans(hypervisor, node, passes):
    node.discover_guests(build_policy(hypervisor.start_vm("a").build_policy_entry("vm")))
    sampler = Sampler()
    for now, verdict in passes.items():
        sampler.record_pass({node.guests["a"]: verdict} if verdict else {}, now, schedstats=False)
    sampler.split_spans()
    return [(sample.start, sample.end, sample.isolation) for sample in sampler.pop_samples()]


def test_violation_starts_at_last_clean_pass(hypervisor, node):
    verdicts = [ENFORCED, ENFORCED, DRIFTED, DRIFTED, ENFORCED, VIOLATED, ENFORCED, ENFORCED]
    assert collect_spans(hypervisor, node, dict(enumerate(verdicts, 1))) == [
        (1, 2, "enforced"),
        (2, 3, "violated"),
        (3, 4, "violated"),
        (4, 5, "enforced"),
        (5, 7, "violated"),
        (7, 8, "enforced"),
    ]


def test_pass_gaps_and_absent_vms_produce_no_sample(hypervisor, node):
    after_gap = 3 + MAX_GAP_S
    passes = {
        1: ENFORCED,
        2: ENFORCED,
        after_gap: ENFORCED,
        after_gap + 1: ENFORCED,
        after_gap + 2: None,
    }
    assert collect_spans(hypervisor, node, passes) == [
        (1, 2, "enforced"),
        (after_gap, after_gap + 1, "enforced"),
    ]


def test_cpu_time_is_sampled_and_disabled_counter_is_none(hypervisor, node):
    vm = hypervisor.start_vm("a", 1, work=run_busy_loop)
    time.sleep(0.1)
    node.discover_guests(build_policy(vm.build_policy_entry("vm")))
    sampler = Sampler()
    for now in (1, 2):
        sampler.record_pass({node.guests["a"]: ENFORCED}, now, schedstats=False)
        time.sleep(0.2)
    sampler.split_spans()
    [sample] = sampler.pop_samples()
    assert (sample.vm, sample.boundary, sample.forced_idle_ns) == (vm.id, "vm", None)
    if Path("/proc/self/schedstat").exists():
        assert sample.cpu_ns + sample.wait_ns > 0.2e9
    else:
        assert sample.cpu_ns is None


def test_counter_deltas_are_never_negative():
    before = {1: Counters(100, 10, 5), 2: Counters(900, 90, None), 3: Counters(7, 7, 7)}
    after = {1: Counters(150, 12, 6), 2: Counters(20, 3, 1), 4: Counters(1, 1, 1)}
    assert compute_counter_deltas(before, after) == Counters(71, 6, None)
    assert compute_counter_deltas(before, {}) == Counters(None, None, None)


def drain_spool(spool):
    while (delivery := spool.build_delivery())[0]:
        spool.remove_batches(delivery[0])
        yield [(batch["stream"], batch["sequence"]) for batch in delivery[1]["batches"]]


def test_spool_survives_restart_and_delivers_streams_in_order(tmp_path):
    first = Spool(tmp_path)
    for _ in range(3):
        first.add_samples([SAMPLE])
    sorted(tmp_path.iterdir())[1].write_text("{torn")
    second = Spool(tmp_path)
    second.add_samples([SAMPLE])
    assert list(drain_spool(second)) == [
        [(first.stream, 1), (first.stream, 3)],
        [(second.stream, 1)],
    ]
    assert not list(tmp_path.iterdir())


def test_full_spool_drops_its_oldest_batches(tmp_path):
    spool = Spool(tmp_path, max_bytes=3 * 4096)
    for _ in range(10):
        spool.add_samples([SAMPLE])
    assert [sequence for _, sequence in itertools.chain(*drain_spool(spool))] == [8, 9, 10]

"""Properties of cookie planning and of policy merging."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from corepair.agents.node.cookie_planning import Thread, TrustDomain, plan_assignments
from corepair.agents.node.policy import merge_policy, parse_policy
from corepair.agents.protocol import HostPolicy, VMPolicy
from corepair.placement.model import BOUNDARIES, BOUNDARY_STRENGTH

HOST_COOKIES = {4}
hosts = st.lists(
    st.tuples(st.sampled_from("abcd").map(TrustDomain), st.integers(0, 4)), max_size=10
)


def apply_assignments(assignments, threads, new_cookies, failing_threads=()):
    """Yields the threads after each single call."""
    for assignment in assignments:
        cookie = next(new_cookies) if assignment.source_thread is None else assignment.cookie
        for thread in assignment.threads:
            if thread not in failing_threads:
                threads[thread] = threads[thread]._replace(cookie=cookie)
                yield threads


def find_unsafe_pairs(threads):
    """The pairs of different domains that may share a core. The host's tasks are thread -1."""
    pairs = itertools.combinations(threads, 2)
    return {(a.id, b.id) for a, b in pairs if a.cookie == b.cookie and a.domain != b.domain} | {
        (-1, item.id) for item in threads if item.cookie in {0, *HOST_COOKIES}
    }


@given(hosts)
def test_two_rounds_give_each_domain_one_cookie_of_its_own(host):
    threads, new_cookies = [Thread(n, *item) for n, item in enumerate(host)], itertools.count(100)
    for keep_majority in (True, False):
        list(
            apply_assignments(
                plan_assignments(threads, HOST_COOKIES, keep_majority=keep_majority),
                threads,
                new_cookies,
            )
        )
    assert not find_unsafe_pairs(threads)
    assert len({item.cookie for item in threads}) == len({item.domain for item in threads})
    assert plan_assignments(threads, HOST_COOKIES, keep_majority=False) == []


@given(hosts, st.sets(st.integers(0, 9)))
def test_no_step_adds_unsafe_pair_even_if_tagging_fails(host, failing_threads):
    threads, new_cookies = [Thread(n, *item) for n, item in enumerate(host)], itertools.count(100)
    for keep_majority in (True, False, False):
        before = find_unsafe_pairs(threads)
        for step in apply_assignments(
            plan_assignments(threads, HOST_COOKIES, keep_majority=keep_majority),
            threads,
            new_cookies,
            failing_threads,
        ):
            assert find_unsafe_pairs(step) <= before


vms = st.lists(
    st.builds(
        VMPolicy,
        st.sampled_from("xyz"),
        st.sampled_from("ab"),
        st.sampled_from(BOUNDARIES),
        st.booleans(),
    ).filter(lambda vm: not (vm.paired and vm.boundary == "process")),
    unique_by=lambda vm: vm.name,
).map(tuple)


@given(vms, vms, st.sampled_from([("first", 4), ("second", 9)]), st.booleans())
def test_older_policy_tightens_and_never_loosens(cached_vms, received_vms, version, adopted):
    cached = HostPolicy("first", 5, True, cached_vms)
    merged = merge_policy(HostPolicy(*version, adopted, received_vms), cached)
    assert (merged.lineage, merged.serial, merged.adopted) == ("first", 5, True)
    result = {vm.name: vm for vm in merged.vms}
    for vm in cached_vms + received_vms:
        assert BOUNDARY_STRENGTH[result[vm.name].boundary] >= BOUNDARY_STRENGTH[vm.boundary]
        assert not vm.paired or result[vm.name].paired or result[vm.name].boundary == "process"
    for vm in cached_vms:
        assert (
            vm.boundary != "tenant"
            or result[vm.name].boundary != "tenant"
            or result[vm.name].tenant == vm.tenant
        )
    new = result.keys() - {vm.name for vm in cached_vms}
    assert all(result[name].boundary in ("vm", "process") for name in new)


def test_newer_or_confirmed_policy_replaces_cached_policy():
    cached = HostPolicy("first", 5, True, (VMPolicy("x", "a", "process"),))
    for received in (
        HostPolicy("first", 6, False),
        HostPolicy("second", 1, False, supersedes="first"),
    ):
        assert merge_policy(received, cached) == received


def test_parse_policy_ignores_unknown_fields_and_boundaries():
    vms = [
        {"name": "x", "tenant": "a", "boundary": "vm", "colour": "red"},
        {"name": "y", "tenant": "a", "boundary": "socket"},
    ]
    parsed = parse_policy({"lineage": "l", "serial": 1, "adopted": True, "vms": vms, "new": 1})
    assert parsed == HostPolicy("l", 1, True, (VMPolicy("x", "a", "vm"),))

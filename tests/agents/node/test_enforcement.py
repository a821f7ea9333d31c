"""Cookies of real processes. The kernel suite runs these again on real core scheduling."""

import errno
import itertools

from corepair.agents.node.cookies import _SHARE_TO
from corepair.agents.node.enforcer import Enforcer, Verdict
from corepair.agents.protocol import VMPolicy
from support.hypervisor import build_policy

ENFORCED = Verdict("enforced")


def enforce_policy(node, *vms):
    return node.run_pass(build_policy(*vms), repair=True)


def assert_domains(hypervisor, *domains):
    """Each list of processes and threads has one cookie, which is its own."""
    cookies = [hypervisor.read_cookies(*domain) for domain in domains]
    assert all(len(cookie_set) == 1 and min(cookie_set) > 0 for cookie_set in cookies), cookies
    assert len(set.union(*cookies)) == len(domains), cookies


def test_host_boundary_vms_share_one_cookie_without_host_tasks(hypervisor, node):
    a, b, daemon = hypervisor.start_vm("a"), hypervisor.start_vm("b"), hypervisor.start_host_task()
    assert enforce_policy(
        node, a.build_policy_entry("host"), b.build_policy_entry("host", "other")
    ) == {
        "a": ENFORCED,
        "b": ENFORCED,
    }
    assert_domains(hypervisor, [a, b])
    assert hypervisor.read_cookies(daemon) == {0}


def test_each_tenant_has_one_cookie_and_each_vm_boundary_its_own(hypervisor, node):
    a, b, c, d, e = (hypervisor.start_vm(name, 1) for name in "abcde")
    tenants = (
        a.build_policy_entry("tenant"),
        b.build_policy_entry("tenant"),
        c.build_policy_entry("tenant", "other"),
    )
    verdicts = enforce_policy(
        node, *tenants, d.build_policy_entry("vm"), e.build_policy_entry("tenant", dedicated=True)
    )
    assert set(verdicts.values()) == {ENFORCED}
    assert_domains(hypervisor, [a, b], [c], [d], [e])


def test_process_vm_has_a_cookie_for_each_vcpu(hypervisor, node):
    vm = hypervisor.start_vm("a", 3)
    io_thread = vm.start_thread()
    assert enforce_policy(node, vm.build_policy_entry("process")) == {"a": ENFORCED}
    assert_domains(hypervisor, [vm.pid, io_thread], *([vcpu] for vcpu in vm.vcpus))


def test_paired_vm_has_a_cookie_for_each_virtual_core(hypervisor, node):
    vm, peer = hypervisor.start_vm("a", 5, guest_threads=2), hypervisor.start_vm("b")
    enforce_policy(
        node, vm.build_policy_entry("tenant", paired=True), peer.build_policy_entry("tenant")
    )
    assert_domains(hypervisor, [peer], [vm.pid], vm.vcpus[:2], vm.vcpus[2:4], vm.vcpus[4:])


def test_existing_child_processes_get_vm_cookie(hypervisor, node):
    vm = hypervisor.start_vm("a")
    child = vm.start_child()
    enforce_policy(node, vm.build_policy_entry("vm"))
    assert_domains(hypervisor, [vm, child])


def test_vm_without_policy_gets_own_cookie(hypervisor, node):
    known, unknown_vm = hypervisor.start_vm("a"), hypervisor.start_vm("b", project="acme")
    named_after_it = VMPolicy("some-id", "acme", "tenant", domain="b")
    enforce_policy(node, known.build_policy_entry("tenant"), named_after_it)
    assert_domains(hypervisor, [known], [unknown_vm])


def test_non_nova_domain_is_matched_by_name(hypervisor, node):
    a, b = hypervisor.start_vm("a"), hypervisor.start_vm("b")
    enforce_policy(
        node, a.build_policy_entry("tenant"), VMPolicy("some-id", "acme", "tenant", domain="b")
    )
    assert_domains(hypervisor, [a, b])


def test_vm_removed_from_policy_keeps_split_cookies(hypervisor, node):
    vm = hypervisor.start_vm("a")
    enforce_policy(node, vm.build_policy_entry("process"))
    enforce_policy(node)
    assert_domains(hypervisor, [vm.pid], [vm.vcpus[0]], [vm.vcpus[1]])


def test_correct_cookies_are_unchanged_by_pass_and_restart(hypervisor, node, monkeypatch):
    a, b, c = (hypervisor.start_vm(name) for name in "abc")
    hypervisor.set_cookie(a)  # As libvirt's sched_core does.
    libvirt_cookies = hypervisor.read_cookies(a)
    vms = (
        a.build_policy_entry("vm"),
        b.build_policy_entry("process"),
        c.build_policy_entry("tenant"),
    )
    enforce_policy(node, *vms)
    assert hypervisor.read_cookies(a) == libvirt_cookies
    monkeypatch.setattr(hypervisor.kernel, "_call_prctl", None)
    assert set(enforce_policy(Enforcer(hypervisor.root, hypervisor.kernel), *vms).values()) == {
        ENFORCED
    }


def test_split_creates_no_transient_cookie_sharing(hypervisor, node, monkeypatch):
    vms = [hypervisor.start_vm(name) for name in "abcd"]
    a, b, c, d = vms
    threads = [thread for vm in vms for thread in vm.threads]

    def list_sharing_pairs():
        cookies = dict(zip(threads, hypervisor.kernel.read_cookies(threads), strict=True))
        assert 0 not in cookies.values()
        return {(x, y) for x, y in itertools.combinations(threads, 2) if cookies[x] == cookies[y]}

    enforce_policy(
        node,
        a.build_policy_entry("host"),
        b.build_policy_entry("host"),
        c.build_policy_entry("tenant"),
        d.build_policy_entry("tenant"),
    )
    before, steps, call = list_sharing_pairs(), [], hypervisor.kernel._call_prctl

    def record_call(command, thread):
        error = call(command, thread)
        steps.append(list_sharing_pairs())
        return error

    monkeypatch.setattr(hypervisor.kernel, "_call_prctl", record_call)
    verdicts = enforce_policy(
        node,
        a.build_policy_entry("tenant"),
        b.build_policy_entry("host"),
        c.build_policy_entry("tenant"),
        d.build_policy_entry("process"),
    )
    assert set(verdicts.values()) == {ENFORCED}
    assert_domains(hypervisor, [a, c], [b], [d.pid], [d.vcpus[0]], [d.vcpus[1]])
    assert len(steps) > 6
    assert set().union(*steps) <= before | list_sharing_pairs()


def test_leaving_tenant_domain_retags_only_that_vm(hypervisor, node):
    a, b, c = (hypervisor.start_vm(name) for name in "abc")
    enforce_policy(
        node,
        a.build_policy_entry("tenant"),
        b.build_policy_entry("tenant"),
        c.build_policy_entry("tenant"),
    )
    cookie = hypervisor.read_cookies(a, b)
    verdicts = enforce_policy(
        node,
        a.build_policy_entry("tenant"),
        b.build_policy_entry("tenant"),
        c.build_policy_entry("vm"),
    )
    assert set(verdicts.values()) == {ENFORCED}
    assert hypervisor.read_cookies(a, b) == cookie != hypervisor.read_cookies(c)


def test_hot_plugged_vcpu_is_repaired_and_reported_once(hypervisor, node):
    vm = hypervisor.start_vm("a", 1)
    host_policy = build_policy(vm.build_policy_entry("process"))
    node.run_pass(host_policy, repair=True)
    vm.plug_vcpu()
    assert node.run_pass(host_policy, repair=True) == {"a": Verdict("enforced", drifted=True)}
    assert_domains(hypervisor, [vm.pid], [vm.vcpus[0]], [vm.vcpus[1]])
    assert node.run_pass(host_policy, repair=True) == {"a": ENFORCED}


def test_replaced_thread_is_detected_as_drift(hypervisor, node):
    vm, daemon = hypervisor.start_vm("a"), hypervisor.start_host_task()
    worker, host_policy = vm.start_thread(), build_policy(vm.build_policy_entry("vm"))
    node.run_pass(host_policy, repair=True)
    vm.end_thread(worker)
    hypervisor.set_cookie(vm.start_thread(), like=daemon.pid)
    assert node.run_pass(host_policy, repair=True)["a"].drifted
    assert_domains(hypervisor, [vm])


def test_cookie_shared_between_vms_is_repaired(hypervisor, node):
    a, b, c = (hypervisor.start_vm(name) for name in "abc")
    host_policy = build_policy(
        a.build_policy_entry("vm"), b.build_policy_entry("vm"), c.build_policy_entry("vm")
    )
    node.run_pass(host_policy, repair=True)
    hypervisor.set_cookie(a.vcpus[0], like=b.pid)
    observed = Enforcer(hypervisor.root, hypervisor.kernel).run_pass(host_policy, repair=False)
    assert [observed[name].isolation for name in "abc"] == ["violated", "violated", "enforced"]
    verdicts = node.run_pass(host_policy, repair=True)
    assert [verdicts[name].drifted for name in "abc"] == [True, True, False]
    assert_domains(hypervisor, [a], [b], [c])


def test_cookie_shared_with_host_task_is_replaced(hypervisor, node):
    vm, daemon = hypervisor.start_vm("a"), hypervisor.start_host_task()
    hypervisor.set_cookie(vm, daemon.start_thread())
    daemon_cookies = hypervisor.read_cookies(daemon)
    assert enforce_policy(node, vm.build_policy_entry("vm")) == {"a": ENFORCED}
    assert_domains(hypervisor, [vm])
    assert hypervisor.read_cookies(daemon) == daemon_cookies
    assert not hypervisor.read_cookies(vm) & daemon_cookies


def test_tagging_failure_affects_only_that_vm(hypervisor, node, monkeypatch):
    stuck, fine, broken = (hypervisor.start_vm(name) for name in ("stuck", "fine", "broken"))
    broken.status_file.write_text("<domstatus")
    call, denied = hypervisor.kernel._call_prctl, stuck.threads
    monkeypatch.setattr(
        hypervisor.kernel,
        "_call_prctl",
        lambda command, t: (
            errno.EPERM if command == _SHARE_TO and t in denied else call(command, t)
        ),
    )
    verdicts = enforce_policy(node, stuck.build_policy_entry("vm"), fine.build_policy_entry("vm"))
    assert verdicts["fine"] == ENFORCED
    assert verdicts["stuck"].isolation == "violated"
    assert "not permitted" in verdicts["stuck"].reason
    assert list(node.status_directory.unreadable) == ["broken"]
    assert_domains(hypervisor, [fine])


def test_status_file_with_reused_pid_tags_nothing(hypervisor, node):
    vm, daemon = hypervisor.start_vm("a"), hypervisor.start_host_task()
    vm.kill()
    vm.status_file.write_text(vm.status_file.read_text().replace(f"'{vm.pid}'", f"'{daemon.pid}'"))
    assert enforce_policy(node, vm.build_policy_entry("vm")) == {}
    assert hypervisor.read_cookies(daemon) == {0}


def test_restarted_vm_is_tagged_without_drift(hypervisor, node):
    first = hypervisor.start_vm("a")
    host_policy = build_policy(first.build_policy_entry("vm"))
    node.run_pass(host_policy, repair=True)
    first.kill()
    second = hypervisor.start_vm("a", id=first.id)
    assert node.run_pass(host_policy, repair=True) == {"a": ENFORCED}
    assert_domains(hypervisor, [second])


def test_host_that_is_not_adopted_is_only_observed(hypervisor, node):
    vm = hypervisor.start_vm("a")
    for host_policy in (None, build_policy(vm.build_policy_entry("vm"), adopted=False)):
        assert node.run_pass(host_policy, repair=True)["a"].isolation == "unprotected"
    assert hypervisor.read_cookies(vm) == {0}


def test_pass_for_one_vm_retags_only_that_vm(hypervisor, node):
    peer = hypervisor.start_vm("peer", 1)
    enforce_policy(node, peer.build_policy_entry("tenant"))
    new, other = hypervisor.start_vm("new", 4), hypervisor.start_vm("other")
    hypervisor.set_cookie(new)
    host_policy, peers = (
        build_policy(
            peer.build_policy_entry("tenant"),
            new.build_policy_entry("tenant"),
            other.build_policy_entry("vm"),
        ),
        hypervisor.read_cookies(peer),
    )
    verdicts = Enforcer(hypervisor.root, hypervisor.kernel).run_pass(host_policy, repair={"new"})
    assert verdicts["new"] == ENFORCED
    assert hypervisor.read_cookies(peer, new) == peers
    assert hypervisor.read_cookies(other) == {0}


def test_release_clears_cookies_or_keeps_one_per_vm(hypervisor, node):
    a, b, c = (hypervisor.start_vm(name) for name in "abc")
    a.start_child()
    enforce_policy(
        node,
        a.build_policy_entry("process"),
        b.build_policy_entry("tenant"),
        c.build_policy_entry("tenant"),
    )
    assert node.release_cookies(keep_one_each=True) == {}
    assert_domains(hypervisor, [a], [b], [c])
    assert node.release_cookies(keep_one_each=False) == {}
    assert hypervisor.read_cookies(a, b, c) == {0}

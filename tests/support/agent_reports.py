"""Builds the reports that a node agent sends to the service."""

import time

from corepair.agents.protocol import AgentReport, HostReport, VMReport


def build_host_report(cores=4, boundary="vm", **overrides):
    facts = {
        "threads_per_core": 1 if boundary == "process" else 2,
        "single_cores": 0,
        "memory_mb": 65536,
        "smt_leaks": False,
        "mitigated": True,
        "leaks": (),
        "core_scheduling": {"host": "unsupported", "vm": "available"}.get(boundary, "smt_off"),
    }
    return HostReport(cores=cores, boundary=boundary, **facts | overrides)


def build_report(policy=None, isolation="enforced", vms=(), **facts):
    """Every VM of the policy is seen, as well as `vms`. `facts` are the host's."""
    adopted = policy is not None and policy.adopted
    seen = [
        VMReport(
            vm.name,
            isolation if adopted else "unprotected",
            1_800_000_000,
            vm.boundary,
            vm.paired,
            tenant=vm.tenant,
        )
        for vm in (policy.vms if policy else ())
    ]
    tag = policy.tag if policy else ""
    return AgentReport(time.time(), build_host_report(**facts), (*seen, *vms), "1.0", adopted, tag)

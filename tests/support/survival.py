"""Fleets and queries for N+1 tests."""

from corepair.solver.failover.simulator import FailoverSimulator
from support.fleets import make_fleet, make_host, make_vm


def find_unprotected_vms(world, targets=None, unobserved=()):
    """For each host whose failure leaves evacuable VMs without capacity, those VMs."""
    survival = FailoverSimulator(world, targets, unobserved)
    outages = (survival.simulate_failure([name]) for name in survival.occupied_hosts)
    return {outage.hosts[0]: list(outage.unplaced) for outage in outages if outage.unplaced}


def build_tight_fleet(host_count, sizes_gib=(8, 7, 7, 7), spares_gib=(21, 8), prefix="", **options):
    """Full hosts and empty spares. With the default sizes, only the exact search finds restarts."""
    names = [f"{prefix}h{index}" for index in range(host_count)]
    capacities_gib = dict.fromkeys(names, sum(sizes_gib))
    capacities_gib |= {f"{prefix}spare{index}": gib for index, gib in enumerate(spares_gib)}
    hosts = [make_host(name, 32, gib * 1024, **options) for name, gib in capacities_gib.items()]
    vms = [
        make_vm(f"{name}-{index}", 2, tenant=name, memory_mb=gib * 1024, host=name)
        for name in names
        for index, gib in enumerate(sizes_gib)
    ]
    return make_fleet(*hosts, *vms)

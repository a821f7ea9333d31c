"""Makes group members on hosts that are not adopted visible to the planner, as placeholders.

A placeholder host has the name, rack, zone and migration domain of the real one, and is exactly
filled by immovable placeholder VMs. It therefore takes no VM, strands no thread, has no demand and
violates no capacity rule: only its group memberships affect a plan.
"""

from collections import Counter
from dataclasses import replace

from corepair.control.state.cache import FleetCache
from corepair.placement.groups import get_scope
from corepair.placement.model import VM, Fleet, Group, Host
from corepair.placement.plan import Plan


def add_unadopted_members(cache: FleetCache, controlled: Fleet) -> Fleet:
    """Return `controlled` with placeholders for the other members of its VMs' groups."""
    groups = {group for vm in controlled.vms.values() for group in vm.groups}
    vms: dict[str, VM] = {}
    member_counts: Counter[str] = Counter()
    for name in cache.hosts.keys() - controlled.hosts.keys():
        for record in cache.vms_by_host[name].values():
            shared_groups = tuple(group for group in record.spec.groups if group in groups)
            key, hosts = record.key, record.hosts
            if counted := controlled.vms.get(key):
                # It is migrating to or from an adopted host, where it already counts.
                adopted_host = controlled.hosts[counted.host or ""]
                shared_groups = tuple(
                    group
                    for group in shared_groups
                    if _excludes_second_scope(
                        controlled.groups[group], adopted_host, cache.get_host(name)
                    )
                )
                key, hosts = f"{key} (migrating)", (name,)
            if not shared_groups:
                continue
            member_counts[name] += 1
            vms[key] = VM(
                name=key,
                tenant=record.tenant,
                vcpus=1,
                memory_mb=1,
                boundary="host",
                host=hosts[0],
                migrating_to=hosts[1] if len(hosts) > 1 else None,
                groups=shared_groups,
                movable=False,
                utilization=0.0,
            )
    placeholders = {
        name: _build_host(cache.get_host(name), count) for name, count in member_counts.items()
    }
    return replace(
        controlled,
        hosts={**controlled.hosts, **dict(sorted(placeholders.items()))},
        vms={**controlled.vms, **dict(sorted(vms.items()))},
    )


def _excludes_second_scope(group: Group, first: Host, second: Host) -> bool:
    """Whether a member on both hosts excludes other members from two scopes."""
    return group.policy == "anti-affinity" and get_scope(group, first) != get_scope(group, second)


def _build_host(host: Host, member_count: int) -> Host:
    return Host(
        name=host.name,
        cores=member_count,
        memory_mb=member_count,
        boundary="host",
        threads_per_core=1,
        rack=host.rack,
        zone=host.zone,
        migration_domain=host.migration_domain,
    )


def exclude_placeholders(plan: Plan, host_count: int) -> Plan:
    """Remove `host_count` placeholder hosts from the figures of `plan` that count hosts."""
    return replace(
        plan,
        before=replace(plan.before, hosts_used=plan.before.hosts_used - host_count),
        after=replace(plan.after, hosts_used=plan.after.hosts_used - host_count),
        bound=max(plan.bound - host_count, 0) if plan.objective == "hosts_used" else plan.bound,
    )

"""Builds the policy that the Nova filter caches for use during an outage."""

from dataclasses import replace as replace_fields

from corepair.agents.nova.protocol import (
    FilterPolicy,
    HostUsage,
)
from corepair.control.backup import RESTORE_PAUSE_REASON
from corepair.control.openstack.connection import (
    get_nova_name,
)
from corepair.control.scheduling.host_selection import (
    require_unpaused,
)
from corepair.control.state.cache import FleetCache


def build_filter_policy(cache: FleetCache) -> FilterPolicy:
    if cache.paused == RESTORE_PAUSE_REASON:
        require_unpaused(cache)  # The filter's cache is newer than the backup.
    adopted = {get_nova_name(record): record for record in cache.hosts.values() if record.adopted}
    tenants = {name: record.tier for name, record in cache.tenants.items() if record.tier}
    tier_boundaries = {name: cache.tiers[tier].tier.boundary for name, tier in tenants.items()}
    servers = {
        vm.id: vm.policy.boundary
        for vm in cache.vms.values()
        if vm.policy.promised
        and vm.origin == "nova"
        and vm.policy.boundary != tier_boundaries.get(vm.tenant)
    }
    return FilterPolicy(
        cache.default_tier,
        {name: record.tier for name, record in cache.tiers.items()},
        tenants,
        {
            name: replace_fields(cache.get_host(host.name), name=name)
            for name, host in adopted.items()
        },
        frozenset(name for name, record in adopted.items() if record.agent == "silent"),
        servers,
        {name: record.stronger_boundaries for name, record in cache.tiers.items()},
        {
            name: HostUsage.from_load(
                cache.get_host(host.name), cache.cluster_state.occupancy.loads[host.name]
            )
            for name, host in adopted.items()
        },
        cache.paused,
    )

"""Maps the names that Nova, agents and operators use for one machine to a single host."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from corepair.control.errors import Problem
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import HostRecord
from corepair.placement.host_names import HostNameResolver


class HostAliases:
    """Finds a host by its own name, or else by Nova's service or hypervisor name for it."""

    def __init__(self, records: Collection[HostRecord]) -> None:
        self._hosts_by_nova_name: dict[str, set[str]] = defaultdict(set)
        for record in records:
            for key in ("service", "hypervisor"):
                if name := (record.details or {}).get(key):
                    self._hosts_by_nova_name[name].add(record.name)
        self._host_names = HostNameResolver(record.name for record in records)
        self._nova_names = HostNameResolver(self._hosts_by_nova_name)

    def find_host_name(self, name: str) -> str | None:
        hosts = self._hosts_by_nova_name.get(self._nova_names.resolve_name(name) or "", set())
        return self._host_names.resolve_name(name) or (min(hosts) if len(hosts) == 1 else None)


def reject_duplicate_hosts(cache: FleetCache, declared: Iterable[str]) -> None:
    """Declaring a discovered host under another name would count its capacity twice."""
    if new_names := [name for name in declared if name not in cache.hosts]:
        aliases = HostAliases([r for r in cache.hosts.values() if r.origin in ("nova", "agent")])
        for name in new_names:
            if existing_name := aliases.find_host_name(name):
                raise Problem(
                    "name_taken", f'host "{name}" is known as "{existing_name}"; use that name'
                )

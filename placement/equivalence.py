"""Which VMs, and which hosts, the constraints cannot tell apart.

Searches group by these keys and cache by them. A field that a constraint reads and a key omits
would give one VM the result of another, so a test checks that every field is accounted for.
"""

from collections.abc import Callable, Hashable
from operator import attrgetter

from corepair.placement.capacity import HostCapacity, get_host_capacity
from corepair.placement.model import VM, Host

VM_KEY_FIELDS = (
    "vcpus",
    "memory_mb",
    "paired",
    "dedicated",
    "emulator_thread",
    "resources",
    "boundary",
    "zone",
    "traits",
    "promised",
)
"""All that the constraints read of a VM, except for its trust domain, groups and location."""

_get_host_fields = attrgetter(
    "state", "zone", "traits", "awaits_measurement", "best_effort_boundaries"
)
_get_capacity_fields = attrgetter(
    "width", "physical", "dedicated", "supports_shared_domains", "boundaries", "resources"
)


def build_vm_key_getter(*excluded_fields: str) -> Callable[[VM], Hashable]:
    """A key function over `VM_KEY_FIELDS`, for a caller that handles `excluded_fields` itself."""
    return attrgetter(*(name for name in VM_KEY_FIELDS if name not in excluded_fields))


get_vm_key = build_vm_key_getter()


def get_host_key(host: Host, capacity: HostCapacity | None = None) -> Hashable:
    """Hosts with equal keys are eligible for the same VMs at the same core cost, memory aside.

    Memory is omitted because hosts of one model often differ by a few MB.
    """
    return _get_host_fields(host), _get_capacity_fields(capacity or get_host_capacity(host))

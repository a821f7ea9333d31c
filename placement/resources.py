"""Resource classes and inventories, as in OpenStack Placement.

The built-in classes are derived from a host's CPU and memory fields. Every other class is
counted: a host lists an `Inventory` of it, and a VM requests an amount.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import TypeVar

ResourceClass = str
"""A built-in class, or a counted one with an upper-case name such as `VGPU`."""

BUILT_IN_CLASSES: tuple[ResourceClass, ...] = (
    "cores",
    "threads",
    "memory",
    "dedicated_cores",
    "dedicated_threads",
)
"""In the order in which they are checked. Counted classes follow, sorted by name."""

CORE_CLASS_BY_THREAD_CLASS: Mapping[ResourceClass, ResourceClass] = {
    "threads": "cores",
    "dedicated_threads": "dedicated_cores",
}
"""Each pair measures one core pool in two units."""

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Inventory:
    total: int
    reserved: int = 0
    allocation_ratio: Decimal = Decimal(1)
    max_unit: int | None = None
    """The largest amount that one VM may request. None means `total - reserved`."""

    @property
    def capacity(self) -> int:
        """The amount that all VMs of the host may use together."""
        return apply_ratio(max(self.total - self.reserved, 0), self.allocation_ratio)

    @property
    def max_request(self) -> int:
        return max(self.total - self.reserved, 0) if self.max_unit is None else self.max_unit


# Pairs instead of mappings keep `Host` and `VM` hashable. `freeze_resources` builds them.
Inventories = tuple[tuple[ResourceClass, Inventory], ...]
ResourceRequests = tuple[tuple[ResourceClass, int], ...]


def freeze_resources(
    resources: Mapping[ResourceClass, _Value],
) -> tuple[tuple[ResourceClass, _Value], ...]:
    """Convert a mapping to the sorted pairs of `Host.resources` or `VM.resources`."""
    return tuple(sorted(resources.items()))


def apply_ratio(amount: int, ratio: Decimal) -> int:
    """`amount * ratio`, rounded down without floating-point error."""
    numerator, denominator = ratio.as_integer_ratio()
    return amount * numerator // denominator


def get_unit_name(resource_class: ResourceClass) -> str:
    """The text that follows an amount of `resource_class` in a message."""
    if resource_class == "memory":
        return "MB of memory"
    is_built_in = resource_class in BUILT_IN_CLASSES
    return resource_class.replace("_", " ") if is_built_in else resource_class

"""Resolves the flavor keys in Nova's migration records.

A migration names its flavors by database key, which the flavors API can sort by but does not show.
A key is known once some server's last resize ended on it. Others are found by their position
relative to the known keys in the sorted list.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from functools import cached_property
from operator import attrgetter

from corepair.control.openstack.nova.client import CloudClient
from corepair.control.openstack.nova.records import Flavor, FlavorRecord, Migration

FlavorSize = tuple[int, int, str | None]
"""vCPUs, memory in MB and flavor name."""


class FlavorResolver:
    """Reads from Nova lazily, and caches the results."""

    def __init__(
        self, cloud: CloudClient, get_sizes: Callable[[], Mapping[str, FlavorSize]]
    ) -> None:
        """`get_sizes` returns the current size of each server."""
        self._cloud, self._get_sizes = cloud, get_sizes

    @cached_property
    def _flavors(self) -> list[Flavor]:
        query = {"is_public": "None", "sort_key": "id", "sort_dir": "asc"}
        records = self._cloud.list_resources("/flavors/detail", "flavors", FlavorRecord, query)
        return [
            Flavor(flavor.vcpus, flavor.ram, flavor.name, flavor.extra_specs) for flavor in records
        ]

    @cached_property
    def _sizes_by_key(self) -> dict[int, FlavorSize]:
        query = {"migration_type": "resize"}
        migrations = self._cloud.list_resources("/os-migrations", "migrations", Migration, query)
        last_keys = {}
        for migration in sorted(migrations, key=attrgetter("created_at", "id")):
            is_confirmed = migration.status == "confirmed"
            key = migration.new_instance_type_id if is_confirmed else migration.old_instance_type_id
            last_keys[migration.instance_uuid] = key if migration.is_terminal else None
        sizes = self._get_sizes()
        return {key: sizes[server] for server, key in last_keys.items() if key and server in sizes}

    def find_by_size(self, vcpus: int, memory_mb: int) -> Flavor:
        """The flavor has no name unless exactly one has that size."""
        matches = [
            flavor for flavor in self._flavors if (flavor.vcpus, flavor.ram) == (vcpus, memory_mb)
        ]
        return matches[0] if len(matches) == 1 else Flavor(vcpus, memory_mb)

    def resolve_key(
        self, key: int, known_sizes: Mapping[int, FlavorSize]
    ) -> tuple[Flavor | None, bool]:
        """Returns the flavor and whether it is certain. `known` adds to the known keys."""
        sizes = {**self._sizes_by_key, **known_sizes}
        indexes = {(f.vcpus, f.ram, f.original_name): i for i, f in enumerate(self._flavors)}
        if size := sizes.get(key):
            return self._flavors[indexes[size]] if size in indexes else Flavor(*size), True
        # Keys start at 1, so key 0 precedes the first flavor.
        anchors = sorted([(0, -1), *((k, indexes[s]) for k, s in sizes.items() if s in indexes)])
        if (index := _extrapolate_index(anchors[1:], key)) is not None:
            return self._flavors[index] if index < len(self._flavors) else None, False
        position = bisect_left(anchors, (key, -1))
        lower_key, lower_index = anchors[position - 1]
        index = lower_index + key - lower_key
        if position < len(anchors):
            upper_key, upper_index = anchors[position]
            contiguous = upper_key - lower_key == upper_index - lower_index
            return self._flavors[index] if contiguous else None, contiguous
        # Past the last known key, a deleted flavor would shift the position unnoticed.
        no_gap_seen = lower_index + 1 == lower_key
        return self._flavors[index] if no_gap_seen and index < len(self._flavors) else None, False


def _extrapolate_index(anchors: list[tuple[int, int]], key: int) -> int | None:
    """The index of `key` if all (key, index) `anchors` fit one key increment greater than 1.

    Galera sets `auto_increment_increment` to the number of its nodes.
    """
    if len(anchors) < 2 or anchors[-1][1] <= anchors[0][1]:
        return None
    (first_key, first_index), (last_key, last_index) = anchors[0], anchors[-1]
    increment = (last_key - first_key) // (last_index - first_index)
    offset = first_key - increment * first_index
    if increment < 2 or not 1 <= offset <= increment:
        return None
    if any(anchor_key != offset + increment * index for anchor_key, index in anchors):
        return None
    index, remainder = divmod(key - offset, increment)
    return None if remainder else index

"""Estimates how many allocation candidates Placement can return for one boot.

`[scheduler] max_placement_results` truncates that list before any filter runs. A host has one
candidate for each combination of providers that can serve the request.
"""

from collections import Counter

import msgspec

from corepair.control.openstack.nova.client import CloudClient


class _Provider(msgspec.Struct):
    root_provider_uuid: str


def estimate_candidate_count(cloud: CloudClient, host_count: int) -> int:
    """For a request with a disk and one device. Requests for several devices yield more."""
    # Placement counts the combinations of local and shared disks, but omits hosts that are full.
    query = {"resources": "MEMORY_MB:1,DISK_GB:1"}
    candidates = cloud.get_resource(
        "/allocation_candidates", "allocation_requests", list[msgspec.Raw], query, "placement"
    )
    providers = cloud.get_resource(
        "/resource_providers", "resource_providers", list[_Provider], service="placement"
    )
    tree_sizes = Counter(provider.root_provider_uuid for provider in providers)
    # A root and its first child make one candidate, and each further child makes another.
    extra_device_count = sum(max(size - 2, 0) for size in tree_sizes.values())
    return max(len(candidates), host_count) + extra_device_count

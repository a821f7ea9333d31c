"""The service's cloud client, and the mapping between fleet and Nova host names."""

from corepair.control.errors import Problem
from corepair.control.openstack.nova.client import CloudClient, connect_to_cloud
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings
from corepair.control.state.cache import FleetCache
from corepair.control.state.records import HostRecord

ACTOR = "openstack"


def get_cloud_name(service: Service) -> str:
    name = service.get_settings(OpenStackSettings).openstack_cloud
    if name is None:
        raise Problem("no_cloud", "set COREPAIR_OPENSTACK_CLOUD to a cloud of clouds.yaml")
    return name


def _create_client(service: Service) -> CloudClient:
    return connect_to_cloud(get_cloud_name(service))


def get_cloud_client(service: Service) -> CloudClient:
    return service.get_singleton(_create_client)


def get_host_detail(record: HostRecord, key: str) -> str | None:
    """`service` and `hypervisor` are Nova's names for the host, and `cell` is its cell."""
    return record.details.get(key) if record.details else None


def get_nova_name(record: HostRecord) -> str:
    """Nova's name for the host. `record.name` is the alias under which it was first added."""
    return get_host_detail(record, "service") or record.name


def index_hosts_by_nova_name(cache: FleetCache) -> dict[str, HostRecord]:
    synced = {
        name: host for host in cache.hosts.values() if (name := get_host_detail(host, "service"))
    }
    return cache.hosts | synced

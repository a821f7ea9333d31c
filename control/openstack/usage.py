"""Reads Nova's usage totals, for reconciliation with bills."""

from datetime import datetime

from corepair.control.db.tables import to_ms
from corepair.control.openstack.connection import get_cloud_client
from corepair.control.openstack.nova.queries import read_usage
from corepair.control.openstack.nova.records import ServerUsage
from corepair.control.service import Service


def read_tenant_usage(service: Service, start: datetime, end: datetime) -> list[ServerUsage]:
    """Raises CloudError, an InputError, if Nova cannot be read, and Problem if no cloud is
    configured.
    """
    return list(read_usage(get_cloud_client(service), to_ms(start), to_ms(end)))

"""Runs the service's own sync into a temporary database, so that doctor fails where sync would."""

from contextlib import closing
from itertools import islice
from tempfile import TemporaryDirectory

from corepair.control.openstack.nova import queries
from corepair.control.openstack.nova.client import CloudClient
from corepair.control.openstack.sync.cloud_sync import SyncReport, sync_cloud
from corepair.control.service import Service
from corepair.control.settings import OpenStackSettings, Settings


def run_trial_sync(cloud: CloudClient) -> SyncReport:
    """Returns the report of a full sync, after also running a sync of changes. Only reads `cloud`.

    Raises CloudError if any request that sync can make fails.
    """
    with TemporaryDirectory(prefix="corepair-doctor-") as directory:
        # Defaults only: the COREPAIR_* variables describe the real service.
        settings = Settings.model_construct(database=f"sqlite:///{directory}/trial.db")
        cloud_settings = OpenStackSettings.model_construct(openstack_cloud="trial")
        with closing(Service.open(settings, cloud_settings)) as service:
            report = sync_cloud(service, full=True, cloud=cloud)
            sync_cloud(service, cloud=cloud)
            with service.store.open_view() as cache:
                server_ids = list(islice(cache.vms, 1))
    # Sync makes these requests only for a server that has changed.
    since_ms = cloud.read_clock_lower_bound_ms()
    for server_id in server_ids:
        if not queries.read_server(cloud, server_id).is_deleted:
            queries.read_migrations(cloud, server_id)
            queries.read_actions(cloud, server_id, since_ms)
    return report

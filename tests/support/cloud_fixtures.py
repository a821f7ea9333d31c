"""The real cloud, with the service beside it.

site    Keystone, Placement and Nova, started once. COREPAIR_TEST_SITE names one that runs already
lab     that cloud emptied, and a new service that answers its filter and has synced with it
simulated   a cloud held in memory, which a `service` made after it syncs with
"""

import os

import pytest


@pytest.fixture(scope="session")
def cloud_deployment(tmp_path_factory):
    from support.cloud import CloudDeployment, deploy_cloud

    if directory := os.environ.get("COREPAIR_TEST_SITE"):
        yield CloudDeployment(directory)
    else:
        with deploy_cloud(tmp_path_factory.mktemp("site")) as running:
            yield running


@pytest.fixture
def lab(cloud_deployment, postgres_url, monkeypatch):
    from support.cloud_lab import Lab

    monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(cloud_deployment.clouds_file))
    with Lab(cloud_deployment, postgres_url) as lab:
        yield lab


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    from support.simulated_cloud import SimulatedCloud

    with SimulatedCloud() as cloud:
        monkeypatch.setenv(
            "OS_CLIENT_CONFIG_FILE", cloud.write_clouds_file(tmp_path / "clouds.yaml")
        )
        monkeypatch.setenv("COREPAIR_OPENSTACK_CLOUD", "simulated")
        yield cloud

"""`hypervisor`: see support.hypervisor. `guest_results`: the outcome of the kernel suite."""

import os

import pytest


@pytest.fixture
def hypervisor(tmp_path):
    from corepair.agents.node.cookies import CoreScheduler
    from support.hypervisor import FakeKernel, Hypervisor

    kernel = CoreScheduler() if os.environ.get("COREPAIR_IN_GUEST") else FakeKernel()
    hypervisor = Hypervisor(tmp_path / "host", kernel)
    yield hypervisor
    hypervisor.close()


@pytest.fixture
def node(hypervisor):
    from corepair.agents.node.enforcer import Enforcer

    return Enforcer(hypervisor.root, hypervisor.kernel)


@pytest.fixture(scope="session")
def guest_results(tmp_path_factory):
    """`.failures` maps each check to None or its error; `.directory` holds their output files."""
    from support.guest import run_checks

    return run_checks(tmp_path_factory.mktemp("guest"))

"""Adds invented counted resource classes to hosts, VMs and fleets."""

import random
from dataclasses import replace
from decimal import Decimal

from corepair.placement.model import Host
from corepair.placement.resources import Inventory, freeze_resources

RESOURCE_CLASSES = ("CUSTOM_FPGA", "CUSTOM_LICENSE")


def with_random_resources(rng, host_or_vm):
    if isinstance(host_or_vm, Host):
        resources = {
            name: Inventory(
                total=rng.randint(1, 5),
                reserved=rng.choice([0, 0, 1]),
                allocation_ratio=Decimal(rng.choice(["1", "1", "1.5"])),
                max_unit=rng.choice([None, None, 2]),
            )
            for name in RESOURCE_CLASSES
            if rng.random() < 0.8
        }
    else:
        resources = {name: rng.randint(1, 3) for name in RESOURCE_CLASSES if rng.random() < 0.35}
    return replace(host_or_vm, resources=freeze_resources(resources))


def add_random_resources(fleet, seed):
    """The VMs keep their hosts, so the result may have violations in the added classes."""
    rng = random.Random(seed)
    return replace(
        fleet,
        hosts={name: with_random_resources(rng, host) for name, host in fleet.hosts.items()},
        vms={name: with_random_resources(rng, vm) for name, vm in fleet.vms.items()},
    )

import random
from dataclasses import fields, replace

import pytest

from corepair.placement.capacity import HostCapacity, HostLoad, get_host_capacity
from corepair.placement.constraints import get_ineligibility_cause
from corepair.placement.equivalence import VM_KEY_FIELDS, get_host_key, get_vm_key
from corepair.placement.model import VM, Host
from support.counted_resources import with_random_resources
from support.fleets import generate_host, generate_vm, make_host, make_vm

# Before you list a new field here, check that no constraint reads it. If one does, add the field
# to the key in placement/equivalence.py.
VM_FIELDS_OUTSIDE_KEY = {
    *("name", "utilization"),  # No constraint reads them.
    *("tenant", "groups", "host", "migrating_to"),  # Callers add them to the key.
    *("movable", "state", "live_migratable", "evacuable"),  # Read by `mobility` only.
}
HOST_FIELDS_OUTSIDE_KEY = {
    *("name", "rack", "migration_domain"),  # Compared between hosts, never with a VM.
    *("memory_mb", "reserved_memory_mb", "memory_ratio", "cpu_ratio"),  # Compared per host.
}
CAPACITY_FIELDS_OUTSIDE_KEY = {"shared", "memory_mb", "physical_memory_mb"}


class AttributeRecorder:
    def __init__(self, target):
        self.target, self.names = target, set()

    def __getattr__(self, name):
        self.names.add(name)
        return getattr(self.target, name)


def list_field_names(dataclass_type):
    return {field.name for field in fields(dataclass_type)}


def test_vm_key_accounts_for_every_field():
    vm = AttributeRecorder(make_vm())
    get_vm_key(vm)
    assert list_field_names(VM) - vm.names == VM_FIELDS_OUTSIDE_KEY


def test_host_key_accounts_for_every_field():
    host = AttributeRecorder(make_host())
    capacity = AttributeRecorder(get_host_capacity(host))
    get_host_key(host, capacity)
    assert list_field_names(Host) - host.names <= HOST_FIELDS_OUTSIDE_KEY
    assert list_field_names(HostCapacity) - capacity.names == CAPACITY_FIELDS_OUTSIDE_KEY


def test_constraints_read_only_fields_of_keys():
    rng, key_fields = random.Random(0), AttributeRecorder(make_host())
    get_host_key(key_fields, get_host_capacity(make_host()))
    for _ in range(200):
        host = with_random_resources(rng, generate_host(rng, "h"))
        host = replace(host, awaits_measurement=rng.random() < 0.1)
        capacity, host = get_host_capacity(host), AttributeRecorder(host)
        vm = AttributeRecorder(with_random_resources(rng, generate_vm(rng, "v")))
        get_ineligibility_cause(host, vm, capacity)
        HostLoad(capacity).find_shortage(vm)
        assert vm.names <= {*VM_KEY_FIELDS, "tenant"}
        assert host.names <= key_fields.names


@pytest.mark.parametrize("changes", [{"name": "x", "rack": "r"}, {"memory_mb": 65535}])
def test_host_key_ignores_location_and_memory(changes):
    assert get_host_key(make_host(**changes)) == get_host_key(make_host())

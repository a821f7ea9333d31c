import pickle
from dataclasses import FrozenInstanceError, asdict, astuple, replace

import pytest

from corepair.placement.model import VM, build_vm, replace_vm


def test_build_vm_equals_constructor():
    required = {"name": "a", "tenant": "t", "vcpus": 2, "memory_mb": 1024, "boundary": "vm"}
    for attributes in (required, required | {"host": "h1", "promised": False}):
        vm, expected = build_vm(attributes), VM(**attributes)
        assert type(vm) is VM
        assert (astuple(vm), hash(vm)) == (astuple(expected), hash(expected))
        assert pickle.loads(pickle.dumps(vm)) == expected
        with pytest.raises(FrozenInstanceError):
            vm.host = "h2"


def test_replace_vm_equals_dataclass_replace():
    vm = VM("a", "t", 2, 1024, "vm", host="h1", groups=("web",), promised=False)
    copy = replace_vm(vm, host="h2", vcpus=4)
    assert type(copy) is VM
    assert asdict(copy) == asdict(replace(vm, host="h2", vcpus=4))
    assert (vm.host, vm.vcpus) == ("h1", 2)
    with pytest.raises(AttributeError, match="hostname"):
        replace_vm(vm, hostname="h2")

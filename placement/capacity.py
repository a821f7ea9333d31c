"""The capacity of one host, its usage, and the scalar form of "does this VM fit"."""

from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from corepair.placement.cpu_cost import compute_core_cost, count_threads, get_shared_domain
from corepair.placement.model import BOUNDARIES, VM, Boundary, Host, HostBoundary, Scheduler
from corepair.placement.rejections import Cause, InsufficientResource
from corepair.placement.resources import (
    BUILT_IN_CLASSES,
    Inventories,
    Inventory,
    ResourceClass,
    apply_ratio,
)

_EMPTY_INVENTORY = Inventory(0)


@dataclass(frozen=True, slots=True)
class CorePool:
    cores: int
    threads: int
    single_cores: int
    """Cores without an SMT sibling. They are included in `cores`."""

    def apply_ratio(self, ratio: Decimal) -> "CorePool":
        amounts = self.cores, self.threads, self.single_cores
        return CorePool(*(apply_ratio(amount, ratio) for amount in amounts))


@dataclass(frozen=True, slots=True)
class HostCapacity:
    """What the capacity rule derives from a host's hardware and scheduler."""

    width: int
    """The vCPUs of one trust domain that a core can run."""
    shared: CorePool
    """The cores for VMs that are not dedicated, after `cpu_ratio`."""
    physical: CorePool
    """The same cores at ratio 1."""
    dedicated: CorePool
    memory_mb: int
    physical_memory_mb: int
    supports_shared_domains: bool
    """False for ESXi, Hyper-V and Xen, which isolate every VM from every other."""
    boundaries: frozenset[Boundary]
    """The boundaries that the host can enforce."""
    resources: Inventories = ()

    def get_inventory(self, resource_class: ResourceClass) -> Inventory:
        """The inventory of a counted class. It is empty if the host does not list the class."""
        return dict(self.resources).get(resource_class, _EMPTY_INVENTORY)

    def get_limit(self, resource_class: ResourceClass) -> int:
        """The amount of `resource_class` that all VMs may use together."""
        if resource_class not in BUILT_IN_CLASSES:
            return self.get_inventory(resource_class).capacity
        amounts = _list_built_in_amounts(self.shared, self.memory_mb, self.dedicated)
        return amounts[BUILT_IN_CLASSES.index(resource_class)]


def get_host_capacity(host: Host) -> HostCapacity:
    return _compute_capacity(
        host.cores,
        host.threads_per_core,
        host.single_cores,
        host.reserved_cores,
        host.dedicated_cores,
        max(host.memory_mb - host.reserved_memory_mb, 0),
        host.cpu_ratio,
        host.memory_ratio,
        host.boundary,
        host.scheduler,
        host.smt_leaks,
        host.mitigated,
        host.resources,
    )


@lru_cache(maxsize=8192)
def _compute_capacity(
    cores: int,
    threads_per_core: int,
    single_cores: int,
    reserved_cores: int,
    dedicated_cores: int,
    memory_mb: int,
    cpu_ratio: Decimal,
    memory_ratio: Decimal,
    boundary: HostBoundary,
    scheduler: Scheduler,
    smt_leaks: bool,
    mitigated: bool,
    resources: Inventories,
) -> HostCapacity:
    has_siblings = boundary != "process" and threads_per_core > 1 and single_cores < cores
    # Core and thread counts describe a mix of widths exactly only if the widths are 1 and 2.
    width = threads_per_core if has_siblings and (threads_per_core == 2 or not single_cores) else 1

    def build_pool(start: int, stop: int) -> CorePool:
        """The cores with indexes in `range(start, stop)`, sorted by descending width."""
        count = max(min(stop, cores) - start, 0)
        singles = 0 if width == 1 else min(count, max(min(stop, cores) - cores + single_cores, 0))
        return CorePool(count, (count - singles) * width + singles, singles)

    boundaries: tuple[Boundary, ...]
    if not mitigated or (has_siblings and boundary == "host"):
        boundaries = ("host",)
    elif has_siblings and (smt_leaks or scheduler != "linux"):
        boundaries = ("host", "tenant", "vm")
    else:
        boundaries = BOUNDARIES
    physical = build_pool(reserved_cores + dedicated_cores, cores)
    return HostCapacity(
        width=width,
        shared=physical.apply_ratio(cpu_ratio),
        physical=physical,
        dedicated=build_pool(reserved_cores, reserved_cores + dedicated_cores),
        memory_mb=apply_ratio(memory_mb, memory_ratio),
        physical_memory_mb=memory_mb,
        supports_shared_domains=scheduler == "linux" or boundary != "vm",
        boundaries=frozenset(boundaries),
        resources=resources,
    )


def uses_resource(vm: VM, resource_class: ResourceClass) -> bool:
    """Whether `vm` counts against a host's limit for `resource_class`."""
    if resource_class in ("cores", "threads"):
        return not vm.dedicated
    if resource_class in ("dedicated_cores", "dedicated_threads"):
        return vm.dedicated
    return resource_class == "memory" or bool(dict(vm.resources).get(resource_class))


@dataclass(slots=True)
class PoolLoad:
    cores: int = 0
    threads: int = 0
    idle_threads: int = 0
    """The threads that trust domains leave unused, assuming that every core has the full width."""

    def count_stranded_threads(self, pool: CorePool) -> int:
        # A single thread strands nothing on a core without a sibling.
        return max(self.idle_threads - pool.single_cores, 0)


def _list_built_in_amounts(
    shared: CorePool | PoolLoad, memory_mb: int, dedicated: CorePool | PoolLoad
) -> tuple[int, ...]:
    """One amount for each of `BUILT_IN_CLASSES`."""
    return shared.cores, shared.threads, memory_mb, dedicated.cores, dedicated.threads


class HostLoad:
    """The usage of one host. Adding and removing a VM take constant time."""

    __slots__ = ("capacity", "dedicated", "domains", "memory_mb", "resources", "shared")

    def __init__(self, capacity: HostCapacity) -> None:
        self.capacity = capacity
        self.shared = PoolLoad()
        self.dedicated = PoolLoad()
        self.memory_mb = 0
        self.resources: dict[ResourceClass, int] = {}
        """The usage of each counted class that is in use."""
        self.domains: dict[str, int] = {}
        """The vCPUs of each shared trust domain."""

    def copy(self) -> "HostLoad":
        load = HostLoad(self.capacity)
        for source, target in ((self.shared, load.shared), (self.dedicated, load.dedicated)):
            target.cores, target.threads = source.cores, source.threads
            target.idle_threads = source.idle_threads
        load.memory_mb = self.memory_mb
        load.resources, load.domains = self.resources.copy(), self.domains.copy()
        return load

    def get_usage(self, resource_class: ResourceClass) -> int:
        if resource_class not in BUILT_IN_CLASSES:
            return self.resources.get(resource_class, 0)
        amounts = _list_built_in_amounts(self.shared, self.memory_mb, self.dedicated)
        return amounts[BUILT_IN_CLASSES.index(resource_class)]

    @property
    def stranded_threads(self) -> int:
        shared = self.shared.count_stranded_threads(self.capacity.shared)
        return shared + self.dedicated.count_stranded_threads(self.capacity.dedicated)

    def compute_added_cost(self, vm: VM) -> tuple[int, int]:
        """The cores and idle threads that `vm` adds. The latter are negative if it fills some."""
        width = self.capacity.width
        domain = get_shared_domain(vm) if self.capacity.supports_shared_domains else None
        if domain is None:
            return compute_core_cost(vm, width)
        idle_threads = -self.domains.get(domain, 0) % width
        cores = -((idle_threads - vm.vcpus) // width)
        return cores, cores * width - vm.vcpus

    def add_vm(self, vm: VM) -> None:
        self.add_copies(vm, 1)

    def remove_vm(self, vm: VM) -> None:
        self.add_copies(vm, -1)

    def add_copies(self, vm: VM, count: int) -> None:
        """Add `count` copies of `vm` in constant time. A negative `count` removes copies."""
        capacity, threads = self.capacity, count * (vm.vcpus + vm.emulator_thread)
        pool, width = self.dedicated if vm.dedicated else self.shared, capacity.width
        if capacity.supports_shared_domains and (domain := get_shared_domain(vm)) is not None:
            previous_threads = self.domains.get(domain, 0)
            if domain_threads := previous_threads + threads:
                self.domains[domain] = domain_threads
            else:
                self.domains.pop(domain, None)
            idle_threads = (-domain_threads % width) - (-previous_threads % width)
            pool.cores += (threads + idle_threads) // width
            pool.idle_threads += idle_threads
        else:
            cores, idle_threads = compute_core_cost(vm, width)
            pool.cores += count * cores
            pool.idle_threads += count * idle_threads
        pool.threads += threads
        self.memory_mb += count * vm.memory_mb
        for resource_class, amount in vm.resources:
            if used := self.resources.pop(resource_class, 0) + count * amount:
                self.resources[resource_class] = used

    def list_exceeded_limits(self) -> list[InsufficientResource]:
        """One record for each resource class whose usage is above its limit."""
        capacity = self.capacity
        usages = _list_built_in_amounts(self.shared, self.memory_mb, self.dedicated)
        limits = _list_built_in_amounts(capacity.shared, capacity.memory_mb, capacity.dedicated)
        rows = list(zip(BUILT_IN_CLASSES, usages, limits, strict=True))
        for resource_class, used in sorted(self.resources.items()):
            rows.append((resource_class, used, capacity.get_limit(resource_class)))
        return [
            InsufficientResource(resource_class, 0, used, limit)
            for resource_class, used, limit in rows
            if used > limit
        ]

    def find_shortage(self, vm: VM) -> InsufficientResource | None:
        """The first limit that is exceeded once `vm` is added. An overfull host accepts no VM."""
        # The built-in classes are unrolled: this runs for every VM of a fleet.
        capacity, shared, dedicated = self.capacity, self.shared, self.dedicated
        cores, threads = self.compute_added_cost(vm)[0], vm.vcpus + vm.emulator_thread
        pinned_cores = pinned_threads = 0
        if vm.dedicated:
            pinned_cores, pinned_threads, cores, threads = cores, threads, 0, 0
        if shared.cores + cores > (limit := capacity.shared.cores):
            return InsufficientResource("cores", cores, shared.cores, limit)
        if shared.threads + threads > (limit := capacity.shared.threads):
            return InsufficientResource("threads", threads, shared.threads, limit)
        if self.memory_mb + vm.memory_mb > (limit := capacity.memory_mb):
            return InsufficientResource("memory", vm.memory_mb, self.memory_mb, limit)
        if dedicated.cores + pinned_cores > (limit := capacity.dedicated.cores):
            return InsufficientResource("dedicated_cores", pinned_cores, dedicated.cores, limit)
        if dedicated.threads + pinned_threads > (limit := capacity.dedicated.threads):
            used = dedicated.threads
            return InsufficientResource("dedicated_threads", pinned_threads, used, limit)
        if vm.resources or self.resources:
            requests = dict(vm.resources)
            for resource_class in sorted(requests.keys() | self.resources.keys()):
                requested, used = requests.get(resource_class, 0), self.get_usage(resource_class)
                if used + requested > (limit := capacity.get_limit(resource_class)):
                    return InsufficientResource(resource_class, requested, used, limit)
        return None

    def get_fit_failure_cause(self, vm: VM) -> Cause | None:
        shortage = self.find_shortage(vm)
        return None if shortage is None else shortage.resource_class

    def count_fitting_copies(self, vm: VM) -> int:
        """How many copies of `vm` can be added before `find_shortage` rejects one."""
        if self.find_shortage(vm) is not None:
            return 0
        capacity = self.capacity
        pool = capacity.dedicated if vm.dedicated else capacity.shared
        used = self.dedicated if vm.dedicated else self.shared
        free_cores = pool.cores - used.cores
        if capacity.supports_shared_domains and (domain := get_shared_domain(vm)) is not None:
            idle_threads = -self.domains.get(domain, 0) % capacity.width
            count = (free_cores * capacity.width + idle_threads) // vm.vcpus
        else:
            count = free_cores // compute_core_cost(vm, capacity.width)[0]
        count = min(
            count,
            (pool.threads - used.threads) // count_threads(vm),
            (capacity.memory_mb - self.memory_mb) // vm.memory_mb,
        )
        for resource_class, amount in vm.resources:
            if amount:
                free = capacity.get_limit(resource_class) - self.get_usage(resource_class)
                count = min(count, free // amount)
        return count

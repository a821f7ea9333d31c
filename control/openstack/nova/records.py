"""The fields of Nova's and Placement's responses that corepair reads."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct, field

from corepair.agents.nova.protocol import GroupPolicy

_TERMINAL_STATUSES = frozenset(
    {"completed", "done", "confirmed", "reverted", "error", "failed", "cancelled"}
)


def assume_utc(timestamp: datetime | None) -> datetime | None:
    """Nova's timestamps are UTC, with or without an offset."""
    return timestamp if timestamp is None or timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


class Flavor(Struct, gc=False):
    """A server's embedded flavor. Has default values if Nova's record of it is missing."""

    vcpus: int = 0
    ram: int = 0
    original_name: str | None = None
    extra_specs: dict[str, str] | None = None
    """None if Nova's policy hides them."""


class FlavorRecord(Struct):
    name: str
    extra_specs: dict[str, str] = {}
    id: str = ""
    vcpus: int = 0
    ram: int = 0


class Image(Struct, gc=False):
    properties: dict[str, Any] = {}
    """Listed from API 2.98."""


class Server(Struct, gc=False):
    """A server of a cell that is down has only its id, project and the status UNKNOWN."""

    id: str
    status: str
    tenant_id: str = ""
    flavor: Flavor | None = None
    updated: datetime | None = None
    created: datetime | None = None
    host: str | None = field(default=None, name="OS-EXT-SRV-ATTR:host")
    vm_state: str | None = field(default=None, name="OS-EXT-STS:vm_state")
    task_state: str | None = field(default=None, name="OS-EXT-STS:task_state")
    power_state: int | None = field(default=None, name="OS-EXT-STS:power_state")
    zone: str | None = field(default=None, name="OS-EXT-AZ:availability_zone")
    pinned_availability_zone: str | None = ""
    """None if the server is not pinned to a zone, and empty if the microversion omits the field."""
    launched_at: datetime | None = field(default=None, name="OS-SRV-USG:launched_at")
    terminated_at: datetime | None = field(default=None, name="OS-SRV-USG:terminated_at")
    scheduler_hints: dict[str, list[str]] | None = None
    image: Image | str | None = None
    """An empty string for a server that boots from a volume."""

    def __post_init__(self) -> None:
        if self.flavor is not None and not self.flavor.vcpus:
            self.flavor = None

    @property
    def is_known(self) -> bool:
        return self.vm_state is not None and self.flavor is not None

    @property
    def is_deleted(self) -> bool:
        return self.status == "DELETED" or self.vm_state == "deleted"

    @property
    def may_be_moving(self) -> bool:
        task = self.task_state or ""
        return self.vm_state == "resized" or task.startswith(("migrating", "resize", "rebuild"))


class Migration(Struct):
    id: int
    uuid: str
    status: str
    created_at: datetime
    updated_at: datetime | None = None
    migration_type: str | None = None
    source_compute: str | None = None
    dest_compute: str | None = None
    dest_node: str | None = None
    """Set only after Nova's scheduler and both hosts have accepted the migration."""
    instance_uuid: str = ""
    old_instance_type_id: int | None = None
    new_instance_type_id: int | None = None
    """A flavor's database key, which the flavors API does not show."""

    @property
    def is_terminal(self) -> bool:
        return self.status in _TERMINAL_STATUSES

    @property
    def succeeded(self) -> bool:
        return self.status in ("completed", "done", "confirmed")


class Action(Struct):
    action: str
    request_id: str
    start_time: datetime
    updated_at: datetime | None = None
    """The end time of the action's last event."""
    message: str | None = None
    """Set if the action failed."""


class ActionEvent(Struct):
    details: str | None = None
    """The error message of a failed event."""
    event: str = ""
    host: str | None = None
    finish_time: datetime | None = None


class ActionDetail(Struct):
    events: list[ActionEvent] = []


class ComputeService(Struct):
    host: str
    status: str
    """enabled, disabled or, in a cell that is down, UNKNOWN."""
    id: str = ""
    state: str = ""
    zone: str | None = None
    disabled_reason: str | None = None


class Heartbeat(Struct):
    state: str = ""
    updated_at: datetime | None = None


class _HypervisorService(Struct):
    host: str


class Hypervisor(Struct):
    id: str
    hypervisor_hostname: str
    hypervisor_type: str
    service: _HypervisorService
    cpu_info: dict[str, Any] = {}


class Inventory(Struct):
    total: int = 0
    reserved: int = 0
    allocation_ratio: Decimal = Decimal(1)


class Allocation(Struct):
    resources: dict[str, int]


class Aggregate(Struct):
    name: str
    hosts: list[str] | None = None
    metadata: dict[str, str] = {}


class ServerGroupRecord(Struct):
    id: str
    policy: GroupPolicy
    members: list[str]
    rules: dict[str, int] = {}


class ServerUsage(Struct):
    vm: str = field(name="instance_id")
    tenant: str = field(name="tenant_id")
    vcpus: int
    memory_mb: int
    flavor: str
    hours: float


class TenantUsage(Struct):
    server_usages: list[ServerUsage] = []

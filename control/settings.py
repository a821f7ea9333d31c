"""The service's settings. Each is read from the environment as COREPAIR_ and its name."""

from typing import Literal, TypeVar

from pydantic import Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from corepair.placement.errors import InputError

ENV_PREFIX = "COREPAIR_"
Role = Literal["admin", "reader", "scheduler", "agent", "tenant"]


class SettingsSection(BaseSettings):
    """The base of every settings class. `Service.get_settings` returns the instance in use."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)


class Settings(SettingsSection):
    database: str = Field("sqlite:///corepair.db", repr=False)
    migrate: bool = True
    database_connections: int = Field(10, ge=2, le=1000)
    lock_timeout_seconds: float = Field(30, gt=0, le=3600)

    bind: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int = Field(1, ge=1, le=256)
    tls_certificate: str | None = None
    tls_key: str | None = None
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    default_tier: str = "vm"
    strategy: Literal["balanced", "pack", "spread"] = "balanced"
    hold_seconds: float = Field(600, gt=0, le=86_400)

    admin_token: SecretStr | None = None
    token_cache_seconds: float = Field(1, ge=0, le=60)
    public_metrics: bool | None = None
    keystone_url: str | None = None
    keystone_ca_file: str | None = None
    keystone_cache_seconds: float = Field(60, ge=0, le=3600)
    keystone_admin_projects: list[str] = []
    keystone_roles: dict[str, Literal["admin", "reader", "scheduler"]] = {
        "admin": "admin",
        "service": "scheduler",
        "reader": "reader",
    }
    keystone_tenant_roles: list[str] = ["member"]

    max_body_mb: float = Field(8, gt=0)
    max_fleet_mb: float = Field(256, gt=0)
    requests_per_second: float = Field(5000, gt=0)
    tenant_requests_per_second: float = Field(100, gt=0)
    failed_logins_per_second: float = Field(20, gt=0)
    tenant_quota_vcpus: int = Field(256, ge=0)
    tenant_quota_memory_mb: int = Field(1_048_576, ge=0)
    tenant_quota_group_members: int = Field(10, ge=0)


class OpenStackSettings(SettingsSection):
    openstack_cloud: str | None = None
    """A name in clouds.yaml. If unset, nothing is synced and no plan is executed."""
    openstack_sync_seconds: float = Field(15, gt=0)
    openstack_full_sync_seconds: float = Field(600, gt=0)
    openstack_poll_seconds: float = Field(2, gt=0)
    openstack_max_migrations: int = Field(8, ge=1)
    openstack_max_migrations_per_host: int = Field(1, ge=1)
    openstack_max_failures: int = Field(3, ge=1)
    openstack_migration_timeout_seconds: float = Field(3600, gt=0)
    openstack_refusal_hours: float = Field(168, gt=0, le=100_000)


SectionT = TypeVar("SectionT", bound=SettingsSection)


def read_settings(section_type: type[SectionT]) -> SectionT:
    """Raises InputError with the name of the invalid variable, and never with its value."""
    try:
        return section_type()
    except ValidationError as error:
        first_error = error.errors()[0]
        variable = (
            ENV_PREFIX + str(first_error["loc"][0]).upper() if first_error["loc"] else "settings"
        )
        raise InputError(f"{variable}: {first_error['msg']}") from None
    except ValueError as error:
        raise InputError(f"{error}: lists and maps are written as JSON") from None

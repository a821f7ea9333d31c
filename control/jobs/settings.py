"""The settings of jobs, periodic tasks and plans."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import NoDecode

from corepair.control.settings import SettingsSection
from corepair.placement.plan import Goal


def _split_list(value: Any) -> Any:
    """Accepts both `repair,pair` and the JSON `["repair", "pair"]`."""
    if not isinstance(value, str):
        return value
    return value.translate(str.maketrans('[]",', "    ")).split()


Goals = Annotated[tuple[Goal, ...], NoDecode, BeforeValidator(_split_list)]


class JobSettings(SettingsSection):
    broker: SecretStr | None = None
    embedded_workers: int = Field(2, ge=0, le=256)
    embedded_scheduler: bool = True
    job_lease_seconds: float = Field(60, ge=1, le=3600)
    scheduler_lease_seconds: float = Field(15, ge=1, le=3600)
    max_queued_jobs: int = Field(1000, ge=1)
    keep_jobs_days: float = Field(7, gt=0, le=36_500)
    keep_plans_days: float = Field(90, gt=0, le=36_500)

    plan_split_hosts: int = Field(10_000, ge=1)
    audit_seconds: float = Field(3600, ge=0, le=366 * 86_400)
    audit_goals: Goals = ("repair", "pair")
    audit_max_moves: int = Field(200, ge=1)
    auto_approve_goals: Goals = ()

    @field_validator("broker")
    @classmethod
    def _is_redis(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not url.get_secret_value().startswith(("redis://", "rediss://")):
            raise ValueError("write redis://:password@host:6379/0, or rediss:// for TLS")
        return url

    @field_validator("audit_goals", "auto_approve_goals")
    @classmethod
    def _needs_no_hosts(cls, goals: tuple[Goal, ...]) -> tuple[Goal, ...]:
        if "drain" in goals:
            raise ValueError("drain needs named hosts; repair empties those in maintenance")
        return goals

"""The service's settings for node agents."""

from typing import Self

from pydantic import Field, model_validator

from corepair.agents.protocol import REPORT_INTERVAL_S, SAMPLE_INTERVAL_S
from corepair.control.settings import SettingsSection


class AgentSettings(SettingsSection):
    agent_report_seconds: float = Field(REPORT_INTERVAL_S, ge=1, le=3600)
    agent_sample_seconds: float = Field(SAMPLE_INTERVAL_S, ge=1, le=3600)
    agent_silent_seconds: float = Field(90, gt=0, le=86_400)
    agent_grace_seconds: float = Field(900, ge=0, le=86_400)
    """How long hosts keep their agent state when most agents time out together."""
    agent_token_overlap_seconds: float = Field(300, ge=0, le=86_400)

    @model_validator(mode="after")
    def _validate_heartbeat_timeout(self) -> Self:
        if self.agent_silent_seconds < 3 * self.agent_report_seconds:
            raise ValueError(
                "COREPAIR_AGENT_SILENT_SECONDS must be at least 3 x COREPAIR_AGENT_REPORT_SECONDS"
            )
        return self

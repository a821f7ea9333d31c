"""The [corepair] section of nova.conf."""

from typing import Any

from oslo_config import cfg

from corepair.agents.nova.scheduling_client import PluginOptions

GROUP = "corepair"
OPTIONS = [
    cfg.StrOpt("url", default="", help="The corepair service."),
    cfg.StrOpt("token", secret=True, help="A token with the scheduler role."),
    cfg.StrOpt("token_file", help="A file that holds the token, and may change while Nova runs."),
    cfg.StrOpt("ca_file", help="The CA bundle for the service. Default: the system's."),
    cfg.FloatOpt(
        "timeout_seconds", default=2, min=0.01, help="The timeout of each of two attempts."
    ),
    cfg.FloatOpt(
        "retry_seconds", default=5, min=0, help="The backoff after the service was unreachable."
    ),
    cfg.StrOpt(
        "cache_file",
        default="$state_path/corepair/policy.json",
        help="The policy cache for outages. It should persist across restarts.",
    ),
    cfg.FloatOpt(
        "cache_refresh_seconds", default=15, min=0.1, help="How often the policy is fetched."
    ),
    cfg.FloatOpt(
        "cache_max_age_seconds", default=72 * 3600, min=0, help="An older policy is not used."
    ),
    cfg.StrOpt(
        "break_glass_file",
        default="$state_path/corepair/break-glass",
        help="While this file exists every host passes, and nothing is isolated.",
    ),
]


def read_options(conf: Any) -> PluginOptions:
    conf.register_opts(OPTIONS, group=GROUP)
    return PluginOptions(**{option.dest: conf[GROUP][option.dest] for option in OPTIONS})

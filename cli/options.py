"""Options and value types that several commands share."""

import os
import re
from typing import Any

import click

SERVER_HELP = "the service (default: $COREPAIR_SERVER), with a token in $COREPAIR_TOKEN"
"""The token has no option, because every user of the machine can read a command line."""
JSON_HELP = "print one JSON object"

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

json_option = click.option("--json", "json_output", is_flag=True, help=JSON_HELP)
database_option = click.option("--database", metavar="URL", help="default: $COREPAIR_DATABASE")


def parse_comma_list(text: str) -> list[str]:
    """An empty `text` is an empty list."""
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_duration_seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text.strip().lower())):
        raise ValueError(f"{text!r} is not a time such as 45s, 30m, 12h or 90d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def export_settings(**options: object) -> None:
    """Override COREPAIR_* variables, from which this process and its children read settings."""
    for name, value in drop_unset_options(**options).items():
        os.environ[f"COREPAIR_{name.upper()}"] = str(value)


def drop_unset_options(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

"""ETag handling for optimistic concurrency control."""

from typing import Annotated

from fastapi import Header, Response

from corepair.control.errors import Problem

IfMatch = Annotated[str | None, Header(description="Apply the change only if this ETag matches.")]


def set_etag(response: Response, version: int) -> None:
    response.headers["ETag"] = f'"{version}"'


def require_etag_match(if_match: str | None, version: int | None) -> None:
    """Raise `stale_etag` unless `if_match` is None or matches `version`.

    Call it inside the transaction. `version` is None if the record does not exist.
    """
    if if_match is None:
        return
    # Proxies that compress responses mark their ETags as weak.
    tags = {tag.strip().removeprefix("W/") for tag in if_match.split(",")}
    if version is None or not tags & {"*", f'"{version}"'}:
        raise Problem(
            "stale_etag", "If-Match does not match the current ETag; read the record again"
        )

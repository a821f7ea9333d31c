"""Limits on the rate and the size of requests."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import Request
from starlette.concurrency import run_in_threadpool
from starlette.types import Message

from corepair.control.errors import Problem

BURST_SECONDS = 10
MAX_CALLERS = 100_000


class RateLimiter:
    """One token bucket per caller, local to this process."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._refill_times: dict[str, float] = {}
        """The monotonic time at which each caller's bucket is full again."""

    def check_limit(self, caller: str) -> None:
        if self._refill_times.get(caller, 0) > time.monotonic() + BURST_SECONDS:
            raise Problem("rate_limited", f"the limit is {self._per_second:g} requests a second")

    def record_requests(self, caller: str, request_count: int = 1) -> None:
        if len(self._refill_times) >= MAX_CALLERS:
            self._refill_times.clear()
        start = max(self._refill_times.get(caller, 0), time.monotonic())
        self._refill_times[caller] = start + request_count / self._per_second


@dataclass(frozen=True, slots=True)
class DelimiterLimit:
    """Limits how often the `delimiters` occur in a body, which bounds what parsing it allocates.

    Delimiters inside strings count too, so that no parsing is needed.
    """

    description: str
    delimiters: bytes
    max_count: int
    file_bytes_per_delimiter: int
    """On a route that accepts a file, `max_count` grows by one per this many bytes."""


JSON_LIMITS = (
    DelimiterLimit("values", b",[{", 300_000, 4),
    DelimiterLimit("arrays and objects", b"[{", 60_000, 16),
)
FORM_LIMITS = (DelimiterLimit("form fields", b"&", 10_000, 1),)


LARGE_JSON_BYTES = 2**20
THREADED_JSON_BYTES = 8 * 2**20
MAX_DIGITS = 500
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def _parse_large_json(body: bytes) -> Any:
    """About twice as fast as `json.loads` on distinct keys, and raises the same exception types."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding).encode()
    if b"0" * (MAX_DIGITS + 1) in body.translate(_DIGITS_TO_ZERO):
        raise ValueError(f"over {MAX_DIGITS} digits")  # Converting them takes quadratic time.
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError as error:
        body.decode()  # Raises UnicodeDecodeError if that is the cause.
        message, _, offset = str(error).partition(" (byte ")
        raise json.JSONDecodeError(message, "", int(offset[:-1] or len(body))) from None


class _LimitedRequest(Request):
    async def json(self) -> Any:
        body = await self.body()
        if len(body) > THREADED_JSON_BYTES:
            # Each call of `object_hook` lets the C parser release the GIL.
            return await run_in_threadpool(json.loads, body, object_hook=lambda mapping: mapping)
        return _parse_large_json(body) if len(body) > LARGE_JSON_BYTES else json.loads(body)


def limit_request_body(
    request: Request,
    max_mb: float,
    delimiter_limits: Sequence[DelimiterLimit],
    *,
    is_file: bool = False,
) -> Request:
    """Wrap `request` so that reading its body raises `too_large` once it exceeds a limit.

    A Content-Length above `max_mb` is rejected before any of the body is read.
    """
    max_bytes = max_mb * 2**20
    received_bytes = 0
    delimiter_counts = dict.fromkeys(delimiter_limits, 0)

    def check_length(length: int) -> None:
        if length > max_bytes:
            raise Problem("too_large", f"this route takes a body of at most {max_mb:g} MB")

    def check_delimiter_counts(chunk: bytes) -> None:
        for limit in delimiter_limits:
            delimiter_counts[limit] += sum(map(chunk.count, limit.delimiters))
            max_count = limit.max_count
            if is_file:
                max_count += received_bytes // limit.file_bytes_per_delimiter
            if delimiter_counts[limit] > max_count:
                raise Problem(
                    "too_large",
                    f"the body has more than {max_count:,} {limit.description}; "
                    "split it into several requests",
                )

    async def receive() -> Message:
        nonlocal received_bytes
        message = await request.receive()
        chunk = message.get("body", b"")
        received_bytes += len(chunk)
        check_length(received_bytes)
        check_delimiter_counts(chunk)
        return message

    check_length(int(request.headers.get("content-length", 0)))
    return _LimitedRequest(request.scope, receive)

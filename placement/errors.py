"""The exception for invalid input, and its messages."""

from bisect import bisect
from collections.abc import Iterable
from difflib import get_close_matches

MAX_SUGGESTION_CANDIDATES = 200
"""How many neighbors in sort order an unknown name is compared with. Each costs up to 1 ms."""


class InputError(ValueError):
    """Malformed or contradictory input. The message says what is wrong, where, and what to do.

    The command exits with status 2, and the API responds with a 4xx status.
    """


def format_unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The error message for an unknown `name`, with the closest match in `known`."""
    prefix, candidates = name[:100].lower(), sorted(known, key=str.lower)
    end = bisect(candidates, prefix, key=str.lower) + MAX_SUGGESTION_CANDIDATES // 2
    start = max(0, min(end, len(candidates)) - MAX_SUGGESTION_CANDIDATES)
    nearest = get_close_matches(prefix, candidates[start : start + MAX_SUGGESTION_CANDIDATES], n=1)
    return f'unknown {kind} "{name[:100]}"' + (f'; did you mean "{nearest[0]}"?' if nearest else "")

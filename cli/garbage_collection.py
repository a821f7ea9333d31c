"""Keeps the garbage collector from scanning objects that live until the command exits."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc() -> Iterator[None]:
    """For imports and for loading a fleet. No later collection scans the objects that remain."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()

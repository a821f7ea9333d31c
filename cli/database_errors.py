"""Translates database failures for the commands that open the database themselves."""

from collections.abc import Iterator
from contextlib import contextmanager

from corepair.placement.errors import InputError


@contextmanager
def translate_database_errors() -> Iterator[None]:
    """Raise `InputError` with the driver's own message if the database is unusable."""
    from sqlalchemy import exc

    from corepair.control.errors import Problem

    try:
        yield
    except (Problem, exc.DatabaseError) as error:
        cause = error.__cause__ or error
        raise InputError(f"cannot use the database: {getattr(cause, 'orig', cause)}") from None

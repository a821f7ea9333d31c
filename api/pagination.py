"""Keyset pagination: a response has `items` and `next`, and `?after=NEXT` returns the next page.

A page starts after a key, not at an offset, so concurrent changes skip and repeat no item.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from fastapi import Depends, Query
from pydantic import BaseModel
from sqlalchemy import ColumnElement, Connection, Row, Select

from corepair.placement.errors import InputError

T = TypeVar("T")
MAX_PAGE_SIZE = 1000


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None
    """The value of `after` for the next page. Null on the last page."""


@dataclass(frozen=True, slots=True)
class PageRequest:
    limit: int
    after: str | None

    def paginate_names(self, names: Iterable[str], build_item: Callable[[str], T]) -> Page[T]:
        after = self.after or ""
        first_names = heapq.nsmallest(self.limit + 1, (name for name in names if name > after))
        has_next_page = len(first_names) > self.limit
        return Page(
            items=list(map(build_item, first_names[: self.limit])),
            next=first_names[-2] if has_next_page else None,
        )

    def paginate_rows(
        self,
        connection: Connection,
        query: Select[Any] | Any,
        key: ColumnElement[Any],
        build_item: Callable[[Row[Any]], T],
        *,
        descending: bool = False,
    ) -> Page[T]:
        """`key` must be a selected string or integer column that is unique within `query`."""
        if self.after is not None:
            after: str | int = self.after
            if key.type.python_type is int:
                if not (self.after.isdecimal() and len(self.after) < 19):
                    raise InputError("after: send the `next` of the previous page")
                after = int(self.after)
            query = query.where(key < after if descending else key > after)
        query = query.order_by(key.desc() if descending else key).limit(self.limit + 1)
        rows = connection.execute(query).all()
        cursor = str(rows[-2]._mapping[key]) if len(rows) > self.limit else None
        return Page(items=list(map(build_item, rows[: self.limit])), next=cursor)


async def _parse_page_request(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = 100,
    after: Annotated[str | None, Query(max_length=2000, pattern=r"^[^\x00]*$")] = None,
) -> PageRequest:
    return PageRequest(limit, after)


Pagination = Annotated[PageRequest, Depends(_parse_page_request)]


def apply_filters(query: Select[Any] | Any, **values: Any) -> Any:
    """Add an equality filter to a single-table `query` for each value that is not None."""
    return query.filter_by(**{name: value for name, value in values.items() if value is not None})

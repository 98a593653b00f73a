"""Sorts a table by the column that a query names."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from kernelcache.server.page.query import Query
from kernelcache.workflows.queries import Order

T = TypeVar("T")


class Heading(NamedTuple):
    """The head of a column."""

    text: str
    is_number: bool
    # Sorts by this column, or the other way if it does already.
    link: str
    # "ascending" or "descending" for the column that is sorted by, and "" for the others.
    direction: str


def sort(
    items: Iterable[T], columns: Mapping[str, Order[T]], default: str, query: Query
) -> tuple[list[T], list[Heading]]:
    """Returns the items in the order that a query asks for, and the table's headings. Equals keep their order."""
    chosen = name if (name := query.get("sort").lower()) in columns else default
    is_reversed = query.get("reverse") == "1"
    descends = columns[chosen].is_number != is_reversed
    headings = [
        Heading(
            column.heading,
            column.is_number,
            query.link(sort=name, reverse=int(name == chosen and not is_reversed)),
            ("descending" if descends else "ascending") if name == chosen else "",
        )
        for name, column in columns.items()
    ]
    return columns[chosen].of(items, reverse=is_reversed), headings

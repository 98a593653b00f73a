"""Query: what a visitor asked for, and the links that lead on from it. All of the page's state is in its URL."""

import re
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import urlencode

from kernelcache.errors import ArgumentError
from kernelcache.support.units import tidy

T = TypeVar("T")

_MAX_LENGTH = 1000
_MAX_VALUES = 50
# In any other parameter a comma is text, as it is in the name of a C++ template.
_LISTS = ("target", "origin", "label")


class Query:
    """The parameters of a URL. An empty one, as a form sends for a blank field, counts as absent."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.pairs = [(name, text) for name, text in pairs if text.strip()]

    def check(self) -> None:
        """Raises ArgumentError if it is past the limits, which bound the work of one search."""
        values = [each for name, text in self.pairs for each in (re.split("[,;]", text) if name in _LISTS else [text])]
        if len(values) > _MAX_VALUES or sum(map(len, values)) > _MAX_LENGTH:
            raise ArgumentError(f"a search takes at most {_MAX_LENGTH:,} characters and {_MAX_VALUES} values")

    def all(self, name: str) -> tuple[str, ...]:
        """Returns every value of a parameter."""
        return tuple(filter(None, map(tidy, self.as_typed(name))))

    def as_typed(self, name: str) -> tuple[str, ...]:
        """Returns every value with the quotes and spaces around it, which may be part of a name."""
        return tuple(text for each, text in self.pairs if each == name)

    def spellings(self, name: str) -> tuple[str, ...]:
        """Returns every value, both with and without what is around it."""
        return tuple(dict.fromkeys((*self.all(name), *self.as_typed(name))))

    def get(self, name: str) -> str:
        """Returns the last value of a parameter, or ""."""
        return next(reversed(self.all(name)), "")

    def link(self, **changes: object) -> str:
        """Returns this URL with other values for some parameters, on its first page unless `page` is among them."""
        kept = [(name, text) for name, text in self.pairs if name not in changes and name != "page"]
        return "?" + urlencode([*kept, *((name, value) for name, value in changes.items() if value)], errors="replace")


def link(**parameters: object) -> str:
    """Returns the URL with just these parameters. It is relative, so it works behind a proxy's path."""
    return Query([]).link(**parameters)


class Paged(NamedTuple, Generic[T]):
    """One page of a list."""

    shown: Sequence[T]
    total: int
    number: int
    pages: int


def paged(items: Sequence[T], query: Query, length: int) -> Paged[T]:
    """Cuts out the page that a query asks for, or else the nearest that there is."""
    pages, text = max(-(-len(items) // length), 1), query.get("page")
    number = min(max(int(text), 1), pages) if re.fullmatch("[0-9]{1,9}", text) else 1
    return Paged(items[(number - 1) * length : number * length], len(items), number, pages)

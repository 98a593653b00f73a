"""The write-once table in front of every slower tier."""

from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Table(Generic[K, V]):
    """A bounded map that takes no lock: the first insert wins and a loser adopts the winner.

    It rests on `dict.setdefault`. A full table is swapped for an empty one, so a value can vanish
    but is never changed or half written.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self._values.get(key)

    def insert(self, key: K, value: V) -> V:
        values = self._values
        if len(values) >= self._capacity and key not in values:
            values = self._values = {}
        return values.setdefault(key, value)

    def discard(self, key: K) -> None:
        self._values.pop(key, None)

    def __iter__(self) -> Iterator[K]:
        return iter(list(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def clear(self) -> None:
        self._values = {}

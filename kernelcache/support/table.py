"""The write-once table in front of every slower tier."""

import math
from collections.abc import Iterator
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Table(Generic[K, V]):
    """A bounded map that takes no lock: the first insert wins and a loser adopts the winner.

    It rests on `dict.setdefault`. A full table is swapped for an empty one, so a value can vanish
    but is never changed or half written.
    """

    def __init__(self, capacity: int, max_bytes: float = math.inf) -> None:
        self._capacity = capacity
        self._max_bytes = max_bytes
        self._values: dict[K, V] = {}
        self._bytes = 0

    def get(self, key: K) -> V | None:
        """Returns the key's value, or None."""
        return self._values.get(key)

    def insert(self, key: K, value: V, size: int = 0) -> V:
        """Returns the key's value: this one, unless it had one. A value larger than the whole table is not kept."""
        values = self._values
        if key not in values:
            if size > self._max_bytes:
                return value
            if len(values) >= self._capacity or self._bytes + size > self._max_bytes:
                values = self._values = {}
                self._bytes = 0
            self._bytes += size
        return values.setdefault(key, value)

    def discard(self, key: K) -> None:
        """Removes a key, if it is there."""
        self._values.pop(key, None)

    def __iter__(self) -> Iterator[K]:
        return iter(list(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def clear(self) -> None:
        """Removes every key."""
        self._values = {}
        self._bytes = 0

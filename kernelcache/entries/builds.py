"""Build: one compile's result, as far as a revocation needs to know it."""

from typing import NamedTuple

import msgpack


class Build(NamedTuple):
    """An id and a time, which tell it from every other, and what filters go by."""

    id: str
    created: float
    name: str = ""
    target: str = ""
    toolchain: str = ""
    origin: str = ""

    @property
    def stamp(self) -> str:
        """All of it as one word."""
        packed: bytes = msgpack.packb([bytes.fromhex(self.id), float(self.created), *self[2:]])
        return packed.hex()


def build_in(stamp: str) -> Build | None:
    """Reads a stamp, or returns None if it is none."""
    try:
        raw_id, created, name, target, toolchain, origin = msgpack.unpackb(bytes.fromhex(stamp))
        return Build(raw_id.hex(), float(created), *map(str, (name, target, toolchain, origin)))
    except (ValueError, TypeError, AttributeError):
        return None

"""The pins of a remote, or of a store that is seen as one."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol, runtime_checkable

from kernelcache.entries import pin_parts
from kernelcache.entries.key import SIBLING_PREFIX
from kernelcache.entries.pin_parts import Part
from kernelcache.entries.record import decode, encode
from kernelcache.entries.run_entries import PIN_PREFIX
from kernelcache.errors import DamagedRecord
from kernelcache.storage.remote.backend import REQUESTS_AT_ONCE, Listed, Remote
from kernelcache.support.blob import Blob
from kernelcache.support.threads import side_by_side


@runtime_checkable
class Evicting(Protocol):
    """A remote whose server evicts by itself and reads no pin, so that it must be told what to keep."""

    def holding(self, part_id: str, entry_ids: Collection[str]) -> AbstractContextManager[None]:
        """Goes round the upload of a pin's part. The server keeps these entries until a sweep finds the part gone."""

    def why_pins_may_go(self) -> str:
        """Says what in the server's settings lets it evict pinned entries, or "" if nothing does."""


class Pin(NamedTuple):
    """A named set of entries."""

    # The earliest first.
    parts: list[Part]

    @property
    def name(self) -> str:
        """Its name, as it was first typed."""
        return min(self.parts, key=lambda part: bool(part.damage)).name

    @property
    def ids(self) -> frozenset[str]:
        """The ids in all of its parts that can be read."""
        return frozenset[str]().union(*(part.ids for part in self.parts))

    @property
    def damage(self) -> str:
        """Why a part cannot be read, or ""."""
        return next((part.damage for part in self.parts if part.damage), "")

    def fault(self, place: str) -> pin_parts.UnreadablePin | None:
        """Makes the error for a pin that is damaged."""
        return pin_parts.UnreadablePin(self.name, place, self.damage) if self.damage else None


class Pins:
    """Reads and changes the pins of one place. Any method may raise RemoteFault."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self.place = str(remote.address)
        # A part's ids never change, so a sound one is read once.
        self._sound: dict[str, Part] = {}
        self._union = frozenset[str](), frozenset[str]()

    def all(self) -> list[Pin]:
        """Lists the pins by name, the damaged ones too."""
        by_pin: dict[str, list[Part]] = {}
        for part in self._parts(PIN_PREFIX):
            by_pin.setdefault(part.id[:SIBLING_PREFIX], []).append(part)
        return sorted(map(Pin, by_pin.values()), key=lambda pin: pin.name.casefold())

    def named(self, name: str) -> Pin | None:
        """Returns the pin with a name, if there is one."""
        if parts := self._parts(pin_parts.prefix_of(name)):
            return Pin(parts)
        return next((pin for pin in self.all() if pin.name == name.lower()), None)

    def ids(self) -> frozenset[str]:
        """Returns the ids in all pins, as they are now. Raises UnreadablePin."""
        parts = self._parts(PIN_PREFIX)
        for part in parts:
            if fault := Pin([part]).fault(self.place):
                raise fault
        if (part_ids := frozenset(part.id for part in parts)) != self._union[0]:
            self._union = part_ids, Pin(parts).ids
        return self._union[1]

    def add(self, name: str, ids: Collection[str], *, by: str, source: str, replace: bool = False) -> None:
        """Adds ids to a pin. To `replace` its earlier ones, it drops them only once the new ones are safe."""
        entry, remote = pin_parts.entry_for(name, ids, by, source), self._remote
        earlier = {part.id: part for part in self._parts(pin_parts.prefix_of(name))}
        same = earlier.pop(entry.id, None)
        with remote.holding(entry.id, ids) if isinstance(remote, Evicting) else nullcontext():
            if same is None or same.damage:
                remote.upload(encode(entry), None, replace=same is not None)
        if replace and earlier:
            self.remove(Pin([*earlier.values()]))

    def remove(self, pin: Pin) -> None:
        """Removes the parts of a pin that were read, and none that has been added since. Its entries stay."""
        self._remote.remove([part.id for part in pin.parts])
        if isinstance(self._remote, Evicting):
            self._remote.sweep()

    def why_they_may_go(self) -> str:
        """Says what lets the server evict pinned entries, as far as it tells, or ""."""
        return self._remote.why_pins_may_go() if isinstance(self._remote, Evicting) else ""

    def _parts(self, prefix: str) -> list[Part]:
        listed = self._remote.list(prefix)
        read = side_by_side(self._read, [each for each in listed if each.id not in self._sound], REQUESTS_AT_ONCE)
        if None in read:
            # Whatever has replaced a part that is gone was written before that went.
            return self._parts(prefix)
        known = {part.id: part for part in read if part}
        self._sound |= {part.id: part for part in known.values() if not part.damage}
        return sorted((known.get(each.id) or self._sound[each.id] for each in listed), key=lambda part: part.created)

    def _read(self, listed: Listed) -> Part | None:
        """Returns None if the part has just been removed."""
        try:
            # Not `get`, for which the service takes a damaged record to be missing.
            data = self._remote.read_part(listed.id, 0, pin_parts.MAX_BYTES)
            if not data and not self._remote.list(listed.id):
                return None
            return pin_parts.part_in(decode(Blob(data), listed.id).entry)
        except DamagedRecord as damage:
            name = self._remote.row(listed).name or pin_parts.stand_in_name(listed.id)
            return Part(listed.id, name, created=listed.time, damage=str(damage))

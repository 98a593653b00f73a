"""Writes what a run recorded to its bundle."""

from kernelcache.entries.entry import MEMO
from kernelcache.entries.record import Record
from kernelcache.entries.signing import Keys
from kernelcache.errors import BundleError, RefusedRecord
from kernelcache.storage.bundle import Bundle, write_bundle
from kernelcache.support.log import printable
from kernelcache.support.units import counted


def save(path: str, records: list[Record], signing_key: Keys | None, *, complete: bool) -> str:
    """Writes a recording. It takes a GPU to make again, so a run that fails or uses no kernel takes nothing from it."""
    if all(each.entry.role == MEMO for each in records):
        return "nothing recorded"
    by_id = {each.entry.id: each for each in records}
    if not complete:
        try:
            by_id = {each.entry.id: each for each in Bundle(path, signing_key).records()} | by_id
        except BundleError as error:
            if isinstance(error.__cause__, RefusedRecord):
                return printable(f"nothing recorded, as the run failed and {error}")
    count = write_bundle(path, [by_id[entry_id] for entry_id in sorted(by_id)], signing_key)
    return f"{counted(count, 'entry')} recorded" + ("" if complete else " (the run failed, so some may be missing)")

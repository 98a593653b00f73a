"""Remembers slow results, such as a compiler's version, so a warm start need not ask. Any can be deleted."""

import os
from collections.abc import Callable
from contextlib import suppress

import xxhash

from kernelcache.settings.folder import Folder
from kernelcache.support.files import Stamp, read_file, stamp_of

# The folders that hold them.
TOOLCHAINS, PLANS, MISSES = "toolchains", "plans", "misses"
_MAX_MEMO_BYTES = 16 << 20
_memos: dict[str, str] = {}


def stamps(*files: str) -> dict[str, Stamp]:
    """Returns each file's stamp, for `remembered`."""
    return {file: stamp_of(os.stat(file)) for file in files}


def remembered(folder: Folder | None, facts: object, ask: Callable[[], str]) -> str:
    """Returns the result of `ask`, which is called again only for other `facts`."""
    name = _name_of(facts)
    stored = read(folder, TOOLCHAINS, name) if folder else None
    memo = (_memos.get(name) or ask()) if stored is None else stored.decode(errors="replace")
    if folder and stored is None:
        write(folder, TOOLCHAINS, name, memo.encode())
    _memos[name] = memo
    return memo


def recall(folder: Folder | None, facts: object) -> str | None:
    """Returns what `remembered` has stored in a folder for these facts, if anything."""
    stored = read(folder, TOOLCHAINS, _name_of(facts)) if folder else None
    return None if stored is None else stored.decode(errors="replace")


def read(folder: Folder, kind: str, name: str) -> bytes | None:
    """Returns a memo, or None if it is missing or damaged."""
    try:
        folder.check_owner()
        data = read_file(f"{folder.root}/{kind}/{name}", _MAX_MEMO_BYTES)
    except OSError:
        return None
    memo = data.partition(b"\n")[2]
    return memo if data == _checksummed(memo) else None


def write(folder: Folder, kind: str, name: str, memo: bytes) -> None:
    """Stores a memo, if it can. That needs no rename, as a partial or mixed file fails its checksum."""
    with suppress(OSError), folder.open(os.path.join(folder.make(kind), name)) as file:
        file.write(_checksummed(memo))
        file.truncate()


def _name_of(facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def _checksummed(memo: bytes) -> bytes:
    return xxhash.xxh3_64_hexdigest(memo).encode() + b"\n" + memo

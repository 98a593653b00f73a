"""Packs: groups of headers that are stored once, by content, for all the recipes that have them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgpack
import xxhash

from kernelcache.entries.entry import MEMO, NEEDS, Entry, Recipe
from kernelcache.entries.key import Key, digest
from kernelcache.errors import KernelCacheError

# Less than this stays in the recipe, where it costs less than another entry would.
MIN_PACK_BYTES = 16 << 10
# A folder is cut into packs of about this size, so that an edit stores little again.
_USUAL_PACK_BYTES = 512 << 10

FindEntry = Callable[[Key], Entry | None]


class MissingPack(KernelCacheError):
    """Raised when the headers that a recipe names are not in the cache."""


class Packed(NamedTuple):
    """Headers, divided between a recipe and packs."""

    # The recipe's `headers` and `packs`.
    fields: dict[str, Any]
    packs: list[Entry]


def pack(headers: Mapping[str, bytes], paths: Mapping[str, str]) -> Packed:
    """Puts all but small groups of headers in packs. `paths` says where each header was read from."""
    inline, listed, packs = dict(headers), [], []
    for names in _groups(headers, paths):
        if sum(len(headers[name]) for name in names) >= MIN_PACK_BYTES:
            data = msgpack.packb([inline.pop(name) for name in names])
            listed.append([digest(data), names])
            packs.append(Entry(_key(digest(data)), data, name="headers", origin="cuda", role=MEMO))
    return Packed({"headers": inline, "packs": listed}, packs)


def unpack(data: Mapping[str, Any], find: FindEntry) -> dict[str, bytes]:
    """Returns all of a recipe's headers. Raises MissingPack, or for malformed data TypeError or ValueError."""
    headers = dict(data["headers"])
    for content, names in data.get("packs", ()):
        entry = find(_key(content))
        if entry is None or digest(entry.binary) != content:
            raise MissingPack("its headers are stored apart from it, and are not here; record the job again")
        headers.update(zip(names, msgpack.unpackb(entry.binary), strict=True))
    return headers


def keys_needed(recipe: Recipe | None) -> list[Key]:
    """Lists the keys of a recipe's packs."""
    return [_key(content) for content, _ in recipe.data.get("packs", ())] if recipe else []


def labels_for(recipe: Recipe | None) -> dict[str, str]:
    """Returns the label that makes a recipe's packs travel with its entry."""
    ids = sorted({key.id for key in keys_needed(recipe)})
    return {NEEDS: " ".join(ids)} if ids else {}


def _key(content: str) -> Key:
    return Key({"header pack": content})


def _groups(headers: Mapping[str, bytes], paths: Mapping[str, str]) -> Iterator[list[str]]:
    """Yields groups of names. Each lies in one folder, as kernels that share a library mostly share whole folders."""
    folders: dict[str, list[tuple[str, str]]] = {}
    for name, path in paths.items():
        folder, _, file = path.rpartition("/")
        folders.setdefault(folder, []).append((file, name))
    for files in folders.values():
        group = []
        for file, name in sorted(files):
            group.append(name)
            # A file's own name and size decide if a group ends with it, so that other files do not move the cut.
            if xxhash.xxh3_64_intdigest(ascii(file).encode()) % _USUAL_PACK_BYTES < len(headers[name]):
                yield group
                group = []
        yield group

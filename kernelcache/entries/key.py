"""Key: everything that can change a binary, as named parts that a person can read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import MappingProxyType

import xxhash

from kernelcache.errors import ArgumentError

ID = re.compile(r"[0-9a-f]{64}")
# Hex digits in each half of an id.
HALF_ID = 32
# Hex digits that the ids of siblings share.
SIBLING_PREFIX = 48


def digest(data: bytes) -> str:
    """Hashes content that is too long to read, to stand for it in a key part."""
    return f"xxh3:{bare_digest(data)}"


def bare_digest(data: bytes) -> str:
    """Returns only the hex digits of a digest, as for a file's name."""
    return xxhash.xxh3_128_hexdigest(data)


def as_lines(values: Mapping[str, object]) -> str:
    """Writes a key part with a line for each name, so that a miss can say which of them changed."""
    return "\n".join(f"{name}: {value}" for name, value in values.items())


def versions_in(toolchain: str) -> dict[str, str]:
    """Reads the versions in a toolchain such as "gcc 12.2.0, glibc 2.36"."""
    return dict(re.findall(r"(?<![\w.-])([a-z][\w.-]*) (\d[^\s,]*)", toolchain))


def _hash_texts(texts: Iterable[str]) -> str:
    # The length keeps ("ab", "c") apart from ("a", "bc").
    return xxhash.xxh3_128_hexdigest(
        b"".join([len(data).to_bytes(8, "little") + data for data in map(str.encode, texts)])
    )


@dataclass(frozen=True)
class Key:
    """Names a binary by its inputs (`parts`), what it runs on, and what built it.

    The order of the parts does not matter. The first half of `id` hashes the target and the parts, the
    second half the toolchain. `sibling` is set by `Claim.publish`, where one key has several entries.
    """

    parts: Mapping[str, str]
    target: str = ""
    toolchain: str = ""
    sibling: str = field(default="", kw_only=True, repr=False)
    id: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.parts, Mapping):
            raise ArgumentError(f"a key's parts map names to text, such as {{'source': ...}}: {self.parts!r}")
        for text in (self.target, self.toolchain, self.sibling, *self.parts, *self.parts.values()):
            if not isinstance(text, str):
                where = "".join(f" in its part {name!r}" for name, part in self.parts.items() if part is text)
                raise ArgumentError(f"a key is made of text, not {type(text).__name__}: {text!r:.80}{where}")
        texts = [self.target, *chain.from_iterable(sorted(self.parts.items()))]
        try:
            entry_id = _hash_texts(texts) + _hash_texts([self.toolchain])
            if self.sibling:
                entry_id = entry_id[:SIBLING_PREFIX] + _hash_texts([self.sibling])[: 2 * HALF_ID - SIBLING_PREFIX]
        except UnicodeEncodeError as error:
            raise ArgumentError(f"a key's text must be valid Unicode: {error}") from None
        object.__setattr__(self, "parts", MappingProxyType(dict(self.parts)))
        object.__setattr__(self, "id", entry_id)

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[object, ...]:
        return partial(Key, sibling=self.sibling), (dict(self.parts), self.target, self.toolchain)


def checked_key(key: object) -> Key:
    """Returns what a caller has given as a key, or raises ArgumentError if it is no Key."""
    if not isinstance(key, Key):
        raise ArgumentError(f"a key is a kernelcache.Key, such as Key({{'source': text}}), not {key!r:.80}")
    return key

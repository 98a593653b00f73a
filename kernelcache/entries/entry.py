"""Entry: one compiled artifact, with all that is needed to explain it and to build it again."""

import time
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from kernelcache.entries.key import Key
from kernelcache.errors import ArgumentError

# The name under which a record holds `Entry.binary` among its files.
BINARY = "binary"
# The label of an entry that replaced a bad one under the same key. It holds what was wrong.
REBUILT = "(rebuilt)"


class Recipe(NamedTuple):
    """How to build a kernel again, free of any target, path or machine. The cache does not read `data`."""

    kind: str
    version: int
    data: Mapping[str, Any]


@dataclass(frozen=True)
class Entry:
    """An immutable binary under its key. Only the key says which entry it is; the name is a label."""

    key: Key
    binary: bytes = field(repr=False)
    _: KW_ONLY
    name: str = ""
    # The target, where the key is another library's digest and so cannot show it.
    built_for: str = field(default="", repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    recipe: Recipe | None = field(default=None, repr=False, compare=False)
    lowered_names: Mapping[str, str] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    log: str = field(default="", repr=False)
    compile_seconds: float = field(default=0.0, compare=False)
    created: float = field(default_factory=time.time, repr=False, compare=False)

    def __post_init__(self) -> None:
        require("key", self.key, Key)
        require("binary", self.binary, bytes)
        for name in ("name", "built_for", "log"):
            text = require(name, getattr(self, name), str)
            # File names can bring lone surrogates, which UTF-8 cannot hold.
            object.__setattr__(self, name, text.encode(errors="backslashreplace").decode())
        for name in ("compile_seconds", "created"):
            if not 0 <= require(name, getattr(self, name), int, float) < 1e11:
                raise ArgumentError(f"an entry's {name} must be a time in seconds, not {getattr(self, name)}")
        for name, kind in (("files", bytes), ("lowered_names", str), ("labels", str)):
            mapping = dict(require(name, getattr(self, name), Mapping))
            for label, value in mapping.items():
                require(f"{name}[{require(f'{name} key', label, str)!r}]", value, kind)
            object.__setattr__(self, name, MappingProxyType(mapping))
        for name in self.files:
            if name in ("", ".", "..", BINARY) or any(mark in name for mark in "/\\\0"):
                raise ArgumentError(f"an entry cannot hold a file named {name!r}")
        if self.recipe is not None:
            for name, value, wanted in zip(Recipe._fields, require("recipe", self.recipe, Recipe), (str, int, Mapping)):
                require(f"recipe {name}", value, wanted)

    @property
    def id(self) -> str:
        return self.key.id

    @property
    def target(self) -> str:
        return self.key.target or self.built_for

    @property
    def toolchain(self) -> str:
        return self.key.toolchain

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[object, ...]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values |= {name: dict(value) for name, value in values.items() if isinstance(value, MappingProxyType)}
        return partial(Entry, **values), ()


def require(name: str, value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds):
        raise ArgumentError(f"an entry's {name} must be {kinds[-1].__name__}, not {type(value).__name__}")
    return value

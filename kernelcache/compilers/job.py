"""One frozen record gives both a kernel's key and its compiler's arguments, so the two cannot drift apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from kernelcache.entries.entry import Entry, Recipe
from kernelcache.entries.key import Key
from kernelcache.errors import CompileError

# The toolchain in a key made where there is no compiler. No entry is ever stored under it.
NO_TOOLCHAIN = "none"


class Built(NamedTuple):
    """What a compiler returns."""

    binary: bytes
    log: str
    lowered_names: Mapping[str, str] = {}
    # More files for its entry.
    files: Mapping[str, bytes] = {}


class Toolchain(Protocol):
    """A compiler that has been found."""

    @property
    def identity(self) -> str:
        """The compiler and its version to the patch level, with no path or time."""

    def compile(self, source: bytes, options: tuple[str, ...], target: str) -> Built:
        """Compiles source for a target, or raises CompileError."""


class Job(NamedTuple):
    """One kernel's key, and the compile that makes its binary."""

    key: Key
    recipe: Recipe
    # An error where there is no compiler. It is raised only if the kernel has to be built.
    toolchain: Toolchain | CompileError
    compile: Callable[[Any], Built]
    files: Callable[[], Mapping[str, bytes]] = dict
    # Of a traced kernel.
    symbol: str = ""

    @property
    def can_build(self) -> bool:
        """Whether there is a compiler."""
        return not isinstance(self.toolchain, CompileError)

    def build(self, name: str, labels: Mapping[str, str]) -> Entry:
        """Compiles the kernel, or raises CompileError."""
        if not self.can_build:
            raise CompileError(f"{name} is not cached for {self.key.target}, and {self.toolchain}")
        binary, log, lowered_names, files = self.compile(self.toolchain)
        return Entry(
            self.key,
            binary,
            name=name,
            files={**self.files(), **files},
            recipe=self.recipe,
            lowered_names=lowered_names,
            labels=labels,
            log=log,
        )


def key_for(parts: dict[str, str], target: str, toolchain: Toolchain | CompileError) -> Key:
    """Makes a job's key, also where there is no compiler."""
    return Key(parts, target, NO_TOOLCHAIN if isinstance(toolchain, CompileError) else toolchain.identity)

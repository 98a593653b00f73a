"""One frozen record gives both a kernel's key and its compiler's arguments, so the two cannot drift apart."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import xxhash

from kernelcache.backends.base import Built, Toolchain
from kernelcache.backends.cpu import toolchain as cpu_toolchain
from kernelcache.backends.cpu.dialect import C
from kernelcache.backends.cuda import toolchain as cuda_toolchain
from kernelcache.backends.cuda.dialect import CUDA
from kernelcache.backends.render import render
from kernelcache.backends.targets import is_cuda
from kernelcache.cache.entry import Entry, Recipe
from kernelcache.cache.folder import Folder
from kernelcache.cache.key import Key, digest
from kernelcache.errors import CompileError
from kernelcache.graph.kernel import Kernel

RECIPE_KIND = "graph"
RECIPE_VERSION = 1
# The toolchain in a key made where there is no compiler. No entry is ever stored under it.
NO_TOOLCHAIN = "none"
_OPS_IN_SYMBOL = 4


class Job(NamedTuple):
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
        return not isinstance(self.toolchain, CompileError)

    def build(self, name: str, labels: Mapping[str, str]) -> Entry:
        if not self.can_build:
            raise CompileError(f"{name} is not cached for {self.key.target}, and {self.toolchain}")
        binary, log, lowered_names = self.compile(self.toolchain)
        return Entry(
            self.key,
            binary,
            name=name,
            files=self.files(),
            recipe=self.recipe,
            lowered_names=lowered_names,
            labels=labels,
            log=log,
        )


def find_toolchain(target: str, folder: Folder | None) -> Toolchain | CompileError:
    """Identifies the compiler without running it, but for once per `folder` where files do not tell."""
    try:
        return cuda_toolchain.find(folder) if is_cuda(target) else cpu_toolchain.find(folder)
    except CompileError as missing:
        return missing


def make_job(kernel: Kernel, target: str, toolchain: Toolchain | CompileError, source_digest: str = "") -> Job:
    """Given the digest that its source is known to have, it renders only if it comes to build."""
    parts = kernel.signature()
    ops = "_".join(list(dict.fromkeys(kernel.ops))[:_OPS_IN_SYMBOL])
    symbol = f"kc_{ops}_{xxhash.xxh3_64_hexdigest(' '.join(parts.values()).encode())[:6]}"
    dialect, name, options = (
        (CUDA, "kernel.cu", cuda_toolchain.OPTIONS) if is_cuda(target) else (C, "kernel.c", cpu_toolchain.OPTIONS)
    )
    rendered: list[bytes] = []

    def source() -> bytes:
        if not rendered:
            text = render(kernel, dialect, symbol).encode()
            if source_digest not in ("", digest(text)):
                raise CompileError(
                    "a remembered plan does not fit the source that is generated; run `kernelcache clear`"
                )
            rendered.append(text)
        return rendered[0]

    return Job(
        key_for(
            parts | {"source": source_digest or digest(source()), "options": "\n".join(options)}, target, toolchain
        ),
        Recipe(RECIPE_KIND, RECIPE_VERSION, kernel._asdict()),
        toolchain,
        lambda compiler: compiler.compile(source(), options, target),
        lambda: {name: source()},
        symbol,
    )


def key_for(parts: dict[str, str], target: str, toolchain: Toolchain | CompileError) -> Key:
    return Key(parts, target, NO_TOOLCHAIN if isinstance(toolchain, CompileError) else toolchain.identity)

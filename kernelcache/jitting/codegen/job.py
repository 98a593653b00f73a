"""The job that builds a traced kernel."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from kernelcache.compilers.cc import toolchain as cpu_toolchain
from kernelcache.compilers.job import Job, Toolchain, key_for
from kernelcache.compilers.nvrtc import toolchain as cuda_toolchain
from kernelcache.compilers.targets import is_cuda
from kernelcache.entries.entry import Recipe
from kernelcache.entries.key import digest
from kernelcache.errors import CompileError
from kernelcache.jitting.codegen.cuda_dialect import CUDA
from kernelcache.jitting.codegen.render import render
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.jitting.codegen import c_dialect
else:
    c_dialect = late("kernelcache.jitting.codegen.c_dialect")

RECIPE_KIND = "graph"
RECIPE_VERSION = 1
_OPS_IN_SYMBOL = 4


class Naming(NamedTuple):
    """What a kernel is known by on every target of one dialect: its key's parts, and its function's name."""

    parts: Mapping[str, str]
    symbol: str


def make_job(kernel: Kernel, target: str, toolchain: Toolchain | CompileError, naming: Naming | None = None) -> Job:
    """Makes the job that compiles a kernel. Given an earlier job's naming, it renders only if it comes to build."""
    parts, symbol = naming or _naming_of(kernel)
    name, options = ("kernel.cu", cuda_toolchain.OPTIONS) if is_cuda(target) else ("kernel.c", cpu_toolchain.OPTIONS)
    rendered: list[bytes] = []

    def source() -> bytes:
        if not rendered:
            text = render(kernel, CUDA if is_cuda(target) else c_dialect.C, symbol).encode()
            if naming and parts["source"] != digest(text):
                raise CompileError(
                    "a remembered plan does not fit the source that is generated; run `kernelcache clear`"
                )
            rendered.append(text)
        return rendered[0]

    return Job(
        key_for(
            {**parts, "source": parts.get("source") or digest(source()), "options": "\n".join(options)},
            target,
            toolchain,
        ),
        Recipe(RECIPE_KIND, RECIPE_VERSION, kernel._asdict()),
        toolchain,
        lambda compiler: compiler.compile(source(), options, target),
        lambda: {name: source()},
        symbol,
    )


def _naming_of(kernel: Kernel) -> Naming:
    """Returns a kernel's naming, but for the parts that its source and the options give."""
    parts = kernel.signature()
    ops = "_".join(list(dict.fromkeys(kernel.ops))[:_OPS_IN_SYMBOL])
    return Naming(parts, f"kc_{ops}_{xxhash.xxh3_64_hexdigest(' '.join(parts.values()).encode())[:6]}")

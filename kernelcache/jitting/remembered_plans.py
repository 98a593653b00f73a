"""Remembers a traced graph's plan and its kernels' keys, so that a warm start need not fuse or render.

As in ccache's direct mode, this only finds the keys sooner: the function is still traced, and each entry still
looked up and checked. A memo's digest covers all the code that plans and renders, so no other version's
memo fits.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgpack
import xxhash

from kernelcache.jitting.codegen.job import Naming
from kernelcache.jitting.planning.kernel import Kernel
from kernelcache.jitting.planning.packing import pack_plan, planning_inputs, unpack_plan
from kernelcache.jitting.planning.plan import Plan
from kernelcache.jitting.tracing.nodes import Graph, Shape
from kernelcache.settings.folder import Folder
from kernelcache.storage.local import memo_files

# A memo picks one of these files, and takes it over. They never need evicting, and stay within 1/50 of the limit.
_SLOTS, _SHARE = 512, 50
# A process that goes through more shapes than this is unlikely to start with the later ones next time.
_writes, _MAX_WRITES = itertools.count(), 128


class Recalled(NamedTuple):
    """A remembered plan, with the naming of each kernel."""

    plan: Plan
    namings: dict[Kernel, Naming]


class PlanMemo:
    """The place where one graph's plan is remembered."""

    def __init__(self, folder: Folder, limit: int, graph: Graph, strides: Sequence[Shape | None], dialect: str) -> None:
        self._folder = folder
        self._max_bytes = limit // (_SLOTS * _SHARE)
        self._graph = graph
        inputs = msgpack.packb((CODE_DIGEST, dialect, planning_inputs(graph, strides)), default=repr)
        self._digest = xxhash.xxh3_128_digest(inputs)
        self._slot = f"{int.from_bytes(self._digest) % _SLOTS:03x}"

    def recall(self) -> Recalled | None:
        """Returns the plan, if it was remembered for this very graph and code."""
        data = memo_files.read(self._folder, memo_files.PLANS, self._slot) or b""
        if not data.startswith(self._digest):
            return None
        packed, namings = msgpack.unpackb(data[len(self._digest) :], use_list=False)
        plan = unpack_plan(packed, self._graph)
        return Recalled(plan, dict(zip(_kernels_of(plan), map(Naming._make, namings))))

    def remember(self, plan: Plan, naming_of: Callable[[Kernel], Naming]) -> None:
        """Remembers a plan, unless it is too large or this process has remembered many."""
        if next(_writes) < _MAX_WRITES:
            # A slice bound may be too large for MessagePack.
            with suppress(OverflowError, TypeError):
                data = self._digest + msgpack.packb((pack_plan(plan), list(map(naming_of, _kernels_of(plan)))))
                if len(data) <= self._max_bytes:
                    memo_files.write(self._folder, memo_files.PLANS, self._slot, data)


def _kernels_of(plan: Plan) -> Iterable[Kernel]:
    return dict.fromkeys([launch.kernel for launch in plan.launches])


def _code_digest() -> bytes | None:
    """Hashes every source file of `kc.jit`, at any depth. None where there are no source files to read.

    It is taken on import, so that it is of the code that runs.
    """
    hasher = xxhash.xxh3_128()
    try:
        for path in _source_files(os.path.dirname(__file__)):
            with open(path, "rb", buffering=0) as file:
                hasher.update(file.readall())
    except OSError:
        return None
    return hasher.digest() if __file__.endswith(".py") else None


def _source_files(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        if name.endswith(".py"):
            yield f"{folder}/{name}"
        elif name.isidentifier() and name != "__pycache__" and os.path.isdir(f"{folder}/{name}"):
            yield from _source_files(f"{folder}/{name}")


CODE_DIGEST = _code_digest()

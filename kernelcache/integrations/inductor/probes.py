"""Remembers Inductor's probes of instruction sets. Each builds a library, and loads it in a new Python."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from kernelcache.cache.query import Query
from kernelcache.compilers.cc import toolchain
from kernelcache.entries.entry import MEMO
from kernelcache.entries.key import Key
from kernelcache.integrations.inductor import torch_state
from kernelcache.integrations.inductor.torch_state import ADAPTER, TOOLCHAIN


def check_build(original: Callable[..., bool], self: Any, code: str) -> bool:
    """Whether code for an instruction set builds and loads. A failure may be this node's alone, so it is not kept."""
    claim = None
    compiler = None if torch_state.is_caching_disabled() else _compiler()
    with ADAPTER.guard():
        if compiler:
            parts = {
                "probe": code,
                "options": f"{self} {self.build_arch_flags()}",
                "cpu": torch_state.cpu_features(),
                # Parts, so that KERNELCACHE_TOOLCHAIN=any cannot take one compiler's word for another's.
                "compiler": toolchain.identity_of((compiler,), ADAPTER.cache.folder),
                "torch": TOOLCHAIN,
            }
            claim = ADAPTER.find(Query(Key(parts), f"{self} probe", role=MEMO)).acquire(lock=False)
    if claim is None:
        return original(self, code)
    with claim:
        if claim.entry is None and original(self, code):
            claim.publish(b"works")
        return claim.entry is not None


def _compiler() -> str | None:
    """Returns the path of torch's C++ compiler. If it has none, torch raises here as it would in the probe."""
    found = shutil.which(torch._inductor.cpp_builder.get_cpp_compiler())
    return os.path.abspath(found) if found else None

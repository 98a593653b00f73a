"""Remembers Inductor's probes of instruction sets. Each builds a library, and loads it in a new Python."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from kernelcache.compilers.cc import toolchain
from kernelcache.entries.entry import MEMO
from kernelcache.entries.key import Key
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.inductor import torch_state
from kernelcache.integrations.inductor.torch_state import ADAPTER, TOOLCHAIN


def check_build(original: Callable[..., bool], self: Any, code: str) -> bool:
    """Whether code for an instruction set builds and loads. A failure may be this node's alone, so it is not kept."""
    return ADAPTER.run(
        f"{self} probe",
        key=lambda: _key_of(self, code),
        build=lambda: original(self, code),
        save=_saved,
        load=lambda entry: True,
        lock=False,
        role=MEMO,
    )


def _key_of(instruction_set: Any, code: str) -> Key:
    compiler = shutil.which(torch._inductor.cpp_builder.get_cpp_compiler())
    if torch_state.is_caching_disabled() or not compiler:
        raise Uncacheable("torch's caches are turned off, or it has no compiler")
    parts = {
        "probe": code,
        "options": f"{instruction_set} {instruction_set.build_arch_flags()}",
        "cpu": torch_state.cpu_features(),
        # Parts, so that KERNELCACHE_TOOLCHAIN=any cannot take one compiler's word for another's.
        "compiler": toolchain.identity_of((os.path.abspath(compiler),), ADAPTER.cache.folder),
        "torch": TOOLCHAIN,
    }
    return Key(parts)


def _saved(works: bool) -> bytes:
    if not works:
        raise Uncacheable("it failed", Cause.NOT_STORABLE)
    return b"works"

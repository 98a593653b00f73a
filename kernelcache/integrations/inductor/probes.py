"""Remembers Inductor's probes of instruction sets. Each builds a library, and loads it in a new Python."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch

from kernelcache.cache.client import client_of
from kernelcache.cache.request import Request
from kernelcache.compilers.cc import toolchain
from kernelcache.entries.entry import MEMO
from kernelcache.entries.key import Key
from kernelcache.integrations.common import faults_reported
from kernelcache.integrations.inductor import torch_state
from kernelcache.integrations.inductor.torch_state import ORIGIN, TOOLCHAIN


def check_build(original: Callable[..., bool], self: Any, code: str) -> bool:
    """Whether code for an instruction set builds and loads. A failure may be this node's alone, so it is not kept."""
    claim = None
    compiler = None if torch_state.is_caching_disabled() else _compiler()
    with faults_reported(ORIGIN):
        if compiler:
            client = client_of(None)
            parts = {
                "probe": code,
                "options": f"{self} {self.build_arch_flags()}",
                "cpu": torch_state.cpu_features(),
                # Parts, so that KERNELCACHE_TOOLCHAIN=any cannot take one compiler's word for another's.
                "compiler": toolchain.identity_of((compiler,), client.folder),
                "torch": TOOLCHAIN,
            }
            claim = client.claim(Request(Key(parts), f"{self} probe", ORIGIN, role=MEMO))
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

"""Targets, as people type them and as keys hold them."""

import re

from kernelcache.backends.cpu.levels import CPU_OPTIONS, host_target
from kernelcache.backends.cuda.device import current_gpu
from kernelcache.cache.values import tidy
from kernelcache.errors import ArgumentError


def is_cuda(target: str) -> bool:
    return target.startswith("sm_")


def resolve_target(value: object) -> str:
    """`cpu` and `cuda` mean this machine's; `90`, `9.0` and `SM_90` all mean `sm_90`."""
    text = tidy(value).lower()
    if text == "cpu":
        return host_target()
    if text in ("cuda", "gpu"):
        return current_gpu().target
    if (level := text.replace("_", "-")) in CPU_OPTIONS:
        return level
    if match := re.fullmatch(r"(?:sm[ _-]?)?([12]\d|[3-9])\.?(\d)([af]?)", text, re.ASCII):
        return "sm_" + "".join(match.groups())
    raise ArgumentError(
        f"{value!r} is not a target; write cpu, cuda, a GPU such as sm_90 or 9.0, or a CPU level such as x86-64-v3"
    )

"""Parses the names of targets."""

import os
import re
from collections.abc import Iterable
from enum import StrEnum

from kernelcache.compilers.cc.levels import CPU_OPTIONS, host_target
from kernelcache.compilers.gpu import current_gpu
from kernelcache.errors import ArgumentError, DeviceError
from kernelcache.support.units import tidy

# Set by `prewarm` for its command: what "cuda" means if there is no GPU.
PREWARM_VARIABLE = "_KERNELCACHE_PREWARM_TARGET"
# Set by `prewarm` for its command: a file in which Triton's stand-in driver writes a line for each StandInUse.
STAND_IN_VARIABLE = "_KERNELCACHE_STAND_IN_USES"
_GPU = re.compile(r"(?:sm[ _-]?)?([12][0-9]|[3-9])\.?([0-9])([af]?)")
# The names that TORCH_CUDA_ARCH_LIST allows.
_GENERATIONS = {"turing": "75", "ampere": "80 86", "ada": "89", "hopper": "90", "blackwell": "100 103 120"}


class StandInUse(StrEnum):
    """What a command did with Triton's stand-in driver. It is the first word of a line."""

    # It asked for the target.
    TARGET = "target"
    # It autotuned the function that the line names.
    TUNING = "tuning"
    # It read the guessed number of multiprocessors that the line gives.
    MULTIPROCESSORS = "multiprocessors"


def is_cuda(target: str) -> bool:
    """Whether a resolved target is a GPU's."""
    return target.startswith("sm_")


def capability_of(target: str) -> int:
    """Returns a GPU target's compute capability, such as 90 for sm_90 and sm_90a."""
    return int(target.removeprefix("sm_").rstrip("af"))


def distinct_gpus(targets: Iterable[str]) -> list[str]:
    """Returns the first target of each compute capability. Triton builds the same for sm_90 and sm_90a."""
    first: dict[int, str] = {}
    for target in filter(is_cuda, targets):
        first.setdefault(capability_of(target), target)
    return list(first.values())


def fits(built_for: str, target: str) -> bool:
    """Whether another library's entry serves a target. Such a library asks only for the exact GPU's build."""
    return built_for == target or (is_cuda(target) and built_for.rstrip("af") == target.rstrip("af"))


def resolve_target(value: object) -> str:
    """Returns a target's canonical name, or raises ArgumentError.

    `cpu` and `cuda` mean this machine's; `90`, `9.0` and `SM_90` all mean `sm_90`.
    """
    text = tidy(value).lower()
    if text == "cpu":
        return host_target()
    if text in ("cuda", "gpu"):
        try:
            return current_gpu().target
        except DeviceError:
            if PREWARM_VARIABLE not in os.environ:
                raise
            return os.environ[PREWARM_VARIABLE]
    if (level := text.replace("_", "-")) in CPU_OPTIONS:
        return level
    if match := _GPU.fullmatch(text):
        return "sm_" + "".join(match.groups())
    raise ArgumentError(
        f"{value!r} is not a target; write cpu, cuda, a GPU such as sm_90 or 9.0, or a CPU level such as x86-64-v3"
    )


def stand_ins(asked: object, target: str) -> tuple[str, ...]:
    """Returns the other targets whose builds may serve for `target`, as sm_90a may for sm_90.

    There are some only if `target` was taken from a GPU, and not `asked` for by name.
    """
    from_device = asked is None or tidy(asked).lower() in ("cuda", "gpu")
    return (f"{target}a", f"{target}f") if from_device and is_cuda(target) and target[-1].isdigit() else ()


def resolve_targets(given: object) -> list[str]:
    """Resolves a list of targets, or a string of them, and drops duplicates.

    It also takes TORCH_CUDA_ARCH_LIST's spelling, whose +PTX is dropped, since only cubins are built.
    """
    texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    words = [word for text in texts for word in re.split(r"[\s,;]+", re.sub(r"(?i)\+ptx", "", tidy(text))) if word]
    if not words:
        raise ArgumentError("no target is named; write them like sm_80,sm_90")
    names = [name for word in words for name in _GENERATIONS.get(word.lower(), word).split()]
    return list(dict.fromkeys(map(resolve_target, names)))

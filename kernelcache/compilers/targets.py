"""Parses the names of targets."""

import os
import re
from collections.abc import Iterable

from kernelcache.compilers.cc.levels import CPU_OPTIONS, host_target
from kernelcache.compilers.gpu import current_gpu
from kernelcache.errors import ArgumentError, DeviceError
from kernelcache.support import rehearsal
from kernelcache.support.units import tidy

# Set by `prewarm` for its command: what "cuda" means if there is no GPU.
PREWARM_VARIABLE = rehearsal.TARGET_VARIABLE
_GPU = re.compile(r"(?:sm[ _-]?)?([12][0-9]|[3-9])\.?([0-9])([af]?)")
# The names that TORCH_CUDA_ARCH_LIST allows.
_GENERATIONS = {"turing": "75", "ampere": "80 86", "ada": "89", "hopper": "90", "blackwell": "100 103 120"}
# The models of each compute capability.
_MODELS = {
    "70": r"v100s?",
    "75": r"t4g?|rtx20\d\d",
    "80": r"a100|a800|a30",
    "86": r"a10g?|a40|a16|a2|(?:rtx)?a[2-6][05]00|rtx30\d\d",
    "89": r"l4|l20|l40s?|rtx40\d\d|rtx[2-6]\d00ada",
    "90": r"g?h[128]00|h20",
    "100": r"g?b[12]00",
    "103": r"g?b300",
    "120": r"rtx50\d\d|rtxpro\d000",
    "121": r"gb10",
}
# What nvidia-smi and cloud catalogues write around a model, as in "NVIDIA A100-SXM4-80GB".
_AROUND_A_MODEL = r"\b(?:nvidia|tesla|geforce|sxm\d?|pcie|nvl|hbm\de?|\d+gb|ti|super)\b|[ _-]"
# A cubin runs on the later GPUs of its major version, but for Jetson's.
_OLDER_COMPATIBLE = {"sm_86": ("sm_80",), "sm_89": ("sm_86", "sm_80"), "sm_103": ("sm_100",), "sm_121": ("sm_120",)}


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

    `cpu` and `cuda` mean this machine's; `90`, `9.0`, `SM_90` and `H100` all mean `sm_90`.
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
    if capability := _capability_of_model(text):
        return f"sm_{capability}"
    raise ArgumentError(
        f"{value!r} is not a target; write cpu, cuda, a GPU such as sm_90, 9.0 or H100, "
        "or a CPU level such as x86-64-v3"
    )


def _capability_of_model(name: str) -> str | None:
    model = re.sub(_AROUND_A_MODEL, "", name.lower().replace("_", " "))
    return next((capability for capability, models in _MODELS.items() if re.fullmatch(models, model)), None)


def stand_ins(asked: object, target: str) -> tuple[str, ...]:
    """Returns the other targets whose builds may serve for `target`, as sm_90a may for sm_90.

    There are some only if `target` was taken from a GPU, and not `asked` for by name.
    """
    from_device = asked is None or tidy(asked).lower() in ("cuda", "gpu")
    return (f"{target}a", f"{target}f") if from_device and is_cuda(target) and target[-1].isdigit() else ()


def older_compatible(target: str) -> tuple[str, ...]:
    """Returns the earlier targets whose cubins a GPU also runs, the latest first."""
    return _OLDER_COMPATIBLE.get(target, ())


def resolve_targets(given: object) -> list[str]:
    """Resolves a list of targets, or a string of them, and drops duplicates.

    It also takes TORCH_CUDA_ARCH_LIST's spelling, whose +PTX is dropped, since only cubins are built.
    """
    if not (words := target_words(given)):
        raise ArgumentError("no target is named; write them like sm_80,sm_90")
    names = [
        name
        for word in words
        for name in (_GENERATIONS[word.lower()].split() if word.lower() in _GENERATIONS else [word])
    ]
    return list(dict.fromkeys(map(resolve_target, names)))


def target_words(given: object) -> list[str]:
    """Splits a list of targets, or a string of them, into their names."""
    texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    items = [item for text in texts for item in re.split(r"[,;]", re.sub(r"(?i)\+ptx", "", tidy(text)))]
    # Spaces part targets too, but for those in a model's name.
    return [word for item in items for word in ([item] if is_a_model(item) else item.split())]


def is_a_model(name: str) -> bool:
    """Whether a target is named as a model of GPU, such as H100, and not as an architecture."""
    return _capability_of_model(name) is not None


def target_patterns(text: str) -> list[str]:
    """Turns a filter's targets into the patterns that match stored ones, or raises ArgumentError.

    `cuda` means every GPU here, and not this machine's. A model's name means every build that only it runs.
    """
    patterns = []
    for item in [item for item in re.split(r"[,;]", tidy(text)) if item.strip()] or [text]:
        if tidy(item).lower() in ("cuda", "gpu"):
            patterns.append("sm_*")
        elif capability := _capability_of_model(item):
            patterns += [f"sm_{capability}{ending}" for ending in ("", "a", "f")]
        else:
            patterns += resolve_targets(item)
    return patterns

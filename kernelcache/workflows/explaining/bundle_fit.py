"""Checks, for `doctor`, which of a bundle's kernels a job on this node could hit."""

import re
import subprocess
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

from kernelcache.compilers.cc import toolchain as cc_toolchain
from kernelcache.compilers.cc.levels import CPU_OPTIONS, host_runs
from kernelcache.compilers.machine_kind import gpu_targets
from kernelcache.compilers.nvrtc import toolchain as nvrtc_toolchain
from kernelcache.compilers.targets import fits, is_cuda, older_compatible
from kernelcache.entries.entry import KERNEL, REHEARSED
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import versions_in
from kernelcache.errors import DeviceError, RefusedRecord
from kernelcache.integrations.checking import Checked
from kernelcache.settings.settings import Settings
from kernelcache.storage.bundle import Bundle
from kernelcache.support.gpu_profile import read_profile

# Their keys are kernelcache's own, so KERNELCACHE_TOOLCHAIN=any reaches them.
_OWN_ORIGINS = ("jit", "cuda", "cupy")
# By the library's name in a toolchain.
_ADAPTER_OF = {"torch": "inductor", "triton": "triton"}
_NVCC_SECONDS = 20


class Node(NamedTuple):
    """What this node has."""

    gpus: list[str]
    # The versions of its compilers and libraries, by their names in a toolchain. Only those that were looked for are
    # there, with None for one that is not installed.
    versions: Mapping[str, str | None]
    takes_any_toolchain: bool
    # The name of its first GPU, or "".
    card: str = ""


class Fit(NamedTuple):
    """How a bundle fits a node."""

    kernels: int
    usable: int
    # How many kernels cannot hit, by the cause.
    obstacles: dict[str, int]


def this_node(settings: Settings, adapters: Mapping[str, Checked]) -> Node:
    """Finds this node's GPUs and compilers. The versions of torch and Triton are those that their adapters met."""
    versions: dict[str, str | None] = {"nvrtc": None, "jaxlib": None}
    with suppress(metadata.PackageNotFoundError):
        versions["jaxlib"] = metadata.version("jaxlib")
    versions |= {name: adapters[adapter].version for name, adapter in _ADAPTER_OF.items() if adapter in adapters}
    # A broken install can raise anything at its import.
    for find in (nvrtc_toolchain.find, cc_toolchain.find):
        with suppress(Exception):
            versions |= versions_in(find(None).identity)
    with suppress(OSError, subprocess.SubprocessError):
        answer = subprocess.check_output(["nvcc", "--version"], text=True, errors="replace", timeout=_NVCC_SECONDS)
        if number := re.search(r", V(\S+)", answer):
            versions["nvcc"] = number[1]
    gpus = gpu_targets()
    card = ""
    with suppress(DeviceError):
        profile = read_profile(0)
        card, gpus = profile.name, gpus or [profile.target]
    return Node(gpus, versions, settings.toolchain == "any", card)


def fit_of(bundle: Bundle, node: Node) -> Fit:
    """Checks each kernel's target and toolchain, and one signature. It cannot know what a job will ask for."""
    rows = [row for row in bundle.rows() if row.role == KERNEL]
    try:
        for row in rows[:1]:
            bundle.get(row.id)
    except RefusedRecord as refusal:
        return Fit(len(rows), 0, {f"refused: {refusal}": len(rows)})
    causes = Counter(_other_target(row, node) or _other_card(row, node) or _other_toolchain(row, node) for row in rows)
    usable = causes.pop("", 0)
    return Fit(len(rows), usable, dict(causes.most_common()))


def _other_target(row: IndexRow, node: Node) -> str:
    # A node that only builds has no GPU, and asks nvcc for whichever it names.
    if is_cuda(row.target) and (node.gpus or row.origin != "cc"):
        older = [target for gpu in node.gpus for target in older_compatible(gpu)] if row.origin == "jit" else []
        if row.target in older or any(fits(row.target, gpu) for gpu in node.gpus):
            return ""
        return f"built for {row.target}, and this node has {', '.join(node.gpus) or 'no GPU'}"
    with suppress(DeviceError):
        if row.target in CPU_OPTIONS and not host_runs(row.target):
            return f"built for {row.target}, which this CPU does not run"
    return ""


def _other_card(row: IndexRow, node: Node) -> str:
    # A graph has no target, and is for one model of GPU.
    card = row.labels.get(REHEARSED, node.card) if row.origin == "inductor" and not row.target else node.card
    return "" if card == node.card else f"rehearsed for {card}, and this node has {node.card or 'no GPU'}"


def _other_toolchain(row: IndexRow, node: Node) -> str:
    is_own = row.origin in _OWN_ORIGINS
    if is_own and node.takes_any_toolchain:
        return ""
    for name, version in versions_in(row.toolchain).items():
        ours = node.versions.get(name, version)
        # With no compiler of its own, a node takes any build of kernelcache's.
        if ours != version and (ours or not is_own):
            return f"built with {name} {version}, and this node has {ours or 'none'}"
    return ""

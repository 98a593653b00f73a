"""Shares Inductor's autotuning results, for each model of GPU or CPU. Each function here wraps one of torch's.

Only what is measured under the adapter is published. What torch's own folder holds is measured again, unless the job
has loaded it: nothing says how it was taken, and a rank that skipped a benchmark might leave another in it.
"""

import copy
import json
import math
import os
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kernelcache.cache.query import Query
from kernelcache.entries.entry import TUNING, Entry
from kernelcache.entries.key import Key, digest
from kernelcache.integrations import worker_notes
from kernelcache.integrations.inductor import contents, own_folder, rehearsal, torch_state
from kernelcache.integrations.inductor.proof import ranks
from kernelcache.integrations.inductor.torch_state import ADAPTER, TOOLCHAIN
from kernelcache.support.rehearsal import card

Original = Callable[..., Any]

# Inductor's own kernels have other grids, or are templates, and reach no other rank.
_GRIDS_OF_USERS_KERNELS = ("FixedGrid", "PrecomputedGrid")
# The kernel's file has every function that it calls. To wait, it must read memory again and again, or leave Triton.
_WAYS_TO_WAIT = re.compile(r"\bwhile\b|atomic_|volatile|cache_modifier|inline_asm|extern_|shmem|barrier")
# A kernel's source names its device's index, though its cubins and their timings are the same on each.
_DEVICE_INDEX = re.compile(r"(DeviceProperties\(type='\w+', index=)\d+")
# The digests of the kernels that have come with a graph, by their files' names. Those files are not written.
_loaded_sources: dict[str, str] = {}


def note_kernel(original: Original, inductor_meta: Any, filename: str, *rest: Any, **more: Any) -> Any:
    """Notes which kernel some results are for, and whether it cannot wait for another rank. No others are shared."""
    cache = original(inductor_meta, filename, *rest, **more)
    with ADAPTER.guard(), suppress(OSError):
        if cache is not None:
            cache.source_file = os.path.basename(filename)
            cache.source_digest = _loaded_sources.get(os.path.basename(filename)) or _digest_of_source(filename)
            is_users = inductor_meta.get("grid_type") in _GRIDS_OF_USERS_KERNELS
            cache.cannot_wait = not is_users or not _WAYS_TO_WAIT.search(Path(filename).read_text())
    return cache


def note_loaded_kernel(filename: str, results: Any) -> None:
    """Takes note of a kernel that has come with a graph. Torch is about to look for its best config."""
    _loaded_sources[os.path.basename(filename)] = getattr(results, "source_digest", "")


def read_best_config(original: Original, self: Any) -> Any:
    """Returns the launch configuration that was fastest for a Triton kernel."""
    with ADAPTER.guard():
        if _is_in_charge() and (key := _best_config_key(self)):
            files, path = self.local_cache
            if (shared := _find(key, self)) is not None:
                files.put(path, shared)
            # The file may be the copy of a result that has been revoked.
            elif not own_folder.has_job_loaded_any() or ADAPTER.revocations_digest:
                return None
    return original(self)


def save_best_config(original: Original, self: Any, *rest: Any, **more: Any) -> None:
    """Publishes the launch configuration that has just won."""
    original(self, *rest, **more)
    with ADAPTER.guard():
        if getattr(self, "cannot_wait", False) and (key := _best_config_key(self)):
            files, path = self.local_cache
            _publish(key, "best launch configuration", files.get(path), self)


def look_up_timings(
    original: Original, self: Any, choices: Any, op: str, inputs: str, benchmark: Any, *rest: Any, **more: Any
) -> Any:
    """Returns the time of each of max-autotune's choices for an op. `benchmark` is None if none may be measured."""
    with ADAPTER.guard():
        if _is_in_charge():
            self = copy.copy(self)
            self.get_local_cache, self.update_local_cache = dict, bool
        if card():
            # It may be taken in another process, or be remembered.
            rehearsal.note_timing(f"the choice of kernel for {op}")
        elif _is_shared() and torch_state.setting("_inductor.config.autotune_local_cache"):
            hints = [hint for hint in (*rest, *more.values()) if hint is not None]
            parts = {"op": op, "inputs": inputs, "precision": _precision(), "hints": str(hints)}
            benchmark = _with_shared_timings(_key(parts, is_cpu="'cpu'" in inputs), choices, benchmark)
    return original(self, choices, op, inputs, benchmark, *rest, **more)


def look_up_value(original: Original, self: Any, *keys: str) -> Any:
    """Returns a lone result, such as whether padding a matrix product pays."""
    with ADAPTER.guard():
        if card():
            rehearsal.note_timing()
        if _is_in_charge():
            return _find(_value_key(keys)) if _is_shared() else None
    return original(self, *keys)


def set_value(original: Original, self: Any, *keys: str, **more: Any) -> None:
    """Publishes a lone result."""
    original(self, *keys, **more)
    with ADAPTER.guard():
        if _is_shared():
            _publish(_value_key(keys), "benchmark result", more["value"])


def _precision() -> str:
    """Names the precision of float32 products, as torch does for its own timings."""
    by_back_end = torch_state.setting("_inductor.utils.fp32_matmul_precision_key")
    return str((by_back_end or torch.get_float32_matmul_precision)())


def _with_shared_timings(key: Key, choices: Any, benchmark: Any) -> Any:
    """Returns a `benchmark` that gives the shared timings if they cover every choice, and else measures and shares."""
    shared = _find(key) or {}
    known = {choice: shared.get(_name_of(choice)) for choice in choices}
    if None not in known.values() and any(each != math.inf for each in known.values()):
        return lambda choices: {choice: known[choice] for choice in choices}

    def measure(choices: Any) -> Any:
        timings = benchmark(choices)
        with ADAPTER.guard():
            measured = {_name_of(choice): seconds for choice, seconds in timings.items()}
            # Torch gives a choice that fails an infinite time. If all fail, the fault may be this node's.
            if any(map(math.isfinite, measured.values())):
                _publish(key, f"{key.parts['op']} timings", shared | measured)
        return timings

    return benchmark and measure


def _name_of(choice: Any) -> str:
    """Names one of max-autotune's choices alike on every device. Torch names a template by a hash of its source."""
    name, request = str(choice.hash_key()), getattr(choice, "bmreq", None)
    with suppress(AttributeError, OSError):
        return name.replace(request.module_cache_key, _digest_of_source(request.module_path))  # type: ignore[union-attr]
    return name


def _digest_of_source(path: str) -> str:
    return digest(_DEVICE_INDEX.sub(r"\1", Path(path).read_text()).encode())


def _best_config_key(cache: Any) -> Key | None:
    if not cache.local_cache or not torch_state.gpu_model():
        return None
    # The source holds the device's properties, but not its name. The file is named after the source, index and all.
    kernel = getattr(cache, "source_digest", "") or os.path.basename(cache.local_cache[1])
    parts = {"kernel": kernel, "configs": cache.configs_hash, "waits for": "no rank"}
    if tag := torch_state.setting("compiler.config.cache_key_tag"):
        parts["tag"] = tag
    return _key(parts, is_cpu=False)


def _value_key(keys: tuple[str, ...]) -> Key:
    return _key({"benchmark": "\n".join(keys)}, is_cpu=not torch_state.gpu_model())


def _key(parts: dict[str, str], *, is_cpu: bool) -> Key:
    device = f"{_cpu_model()}, {torch.get_num_threads()} threads" if is_cpu else torch_state.gpu_model()
    if not is_cpu and (variables := _triton_variables()):
        parts = parts | {"environment": variables}
    return Key(parts | {"device": device}, toolchain=TOOLCHAIN)


def _triton_variables() -> str:
    """Lists those that change a kernel's registers and shared memory. Under others, a winner may not launch at all."""
    library = sys.modules.get("triton._C.libtriton")
    tritons = library.get_cache_invalidating_env_vars() if library else {}
    # Torch sets some paths only where it compiles.
    variables = {name: value for name, value in tritons.items() if "/" not in value}
    variables["PTXAS_OPTIONS"] = os.environ.get("PTXAS_OPTIONS")
    return "\n".join(sorted(f"{name}={value}" for name, value in variables.items() if value))


def _is_in_charge() -> bool:
    return not (torch_state.is_caching_disabled() or ADAPTER.is_closed)


def _is_shared() -> bool:
    return _is_in_charge() and not card() and not ranks.reason_to_compile_together()


def _find(key: Key, kernel: Any = None) -> Any:
    # With a result, a rehearsal would compile only the winner.
    entry = None if card() else ADAPTER.find(Query(key, role=TUNING)).entry
    return json.loads(_used(entry, kernel).binary) if entry else None


def _publish(key: Key, name: str, result: object, kernel: Any = None) -> None:
    entry = Entry(key, json.dumps(result).encode(), name=name, origin=ADAPTER.origin, role=TUNING)
    _used(ADAPTER.cache.insert(entry, replace=True), kernel)


def _used(entry: Entry, kernel: Any) -> Entry:
    """Notes that a result goes into a graph. `kernel` is the AutotuneCache that it is for, if it is a best config."""
    if kernel is None:
        contents.timings.append(entry.stamp)
    elif source_file := getattr(kernel, "source_file", ""):
        worker_notes.note_build(source_file, entry)
    return entry


@cache
def _cpu_model() -> str:
    with open("/proc/cpuinfo") as lines:
        named = (line.partition(":")[2].strip() for line in lines if line.startswith(("model name", "CPU part")))
        return f"{next(named, platform.machine())} {torch.backends.cpu.get_cpu_capability()}"

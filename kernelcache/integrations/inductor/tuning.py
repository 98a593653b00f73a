"""Shares Inductor's autotuning results, for each model of GPU or CPU. Each function here wraps one of torch's.

A node's own results come first. Only what is measured under the adapter is published.
"""

import json
import math
import os
import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kernelcache.cache.client import client_of
from kernelcache.cache.request import Request
from kernelcache.entries.entry import TUNING, Entry
from kernelcache.entries.key import Key
from kernelcache.events import recording
from kernelcache.integrations.common import faults_reported
from kernelcache.integrations.inductor import torch_state
from kernelcache.integrations.inductor.torch_state import ORIGIN, TOOLCHAIN

Original = Callable[..., Any]


def read_best_config(original: Original, self: Any) -> Any:
    """Returns the launch configuration that was fastest for a Triton kernel."""
    with faults_reported(ORIGIN):
        _move_into_own_folder(self)
        if key := _best_config_key(self):
            files, path = self.local_cache
            shared = _find(key)
            if shared is not None and not os.path.exists(path):
                files.put(path, shared)
            elif shared is None and recording.is_under_way():
                # A recording must hold every result, so there torch's own copy does not do.
                return None
    return original(self)


def save_best_config(original: Original, self: Any, *rest: Any, **more: Any) -> None:
    """Publishes the launch configuration that has just won."""
    original(self, *rest, **more)
    with faults_reported(ORIGIN):
        if key := _best_config_key(self):
            files, path = self.local_cache
            _publish(key, "best launch configuration", files.get(path))


def look_up_timings(
    original: Original, self: Any, choices: Any, op: str, inputs: str, benchmark: Any, *rest: Any, **more: Any
) -> Any:
    """Returns the time of each of max-autotune's choices for an op. `benchmark` is None if none may be measured."""
    with faults_reported(ORIGIN):
        if _is_shared() and torch_state.setting("_inductor.config.autotune_local_cache"):
            hints = [hint for hint in (*rest, *more.values()) if hint is not None]
            parts = {"op": op, "inputs": inputs, "precision": torch.get_float32_matmul_precision(), "hints": str(hints)}
            benchmark = _with_shared_timings(_key(parts, is_cpu="'cpu'" in inputs), choices, benchmark)
    return original(self, choices, op, inputs, benchmark, *rest, **more)


def look_up_value(original: Original, self: Any, *keys: str) -> Any:
    """Returns a lone result, such as whether padding a matrix product pays."""
    value = original(self, *keys)
    with faults_reported(ORIGIN):
        if _is_shared() and (value is None or recording.is_under_way()):
            return _find(_value_key(keys))
    return value


def set_value(original: Original, self: Any, *keys: str, **more: Any) -> None:
    """Publishes a lone result."""
    original(self, *keys, **more)
    with faults_reported(ORIGIN):
        if _is_shared():
            _publish(_value_key(keys), "benchmark result", more["value"])


def _with_shared_timings(key: Key, choices: Any, benchmark: Any) -> Any:
    """Returns a `benchmark` that gives the shared timings if they cover every choice, and else measures and shares."""
    shared = _find(key) or {}
    known = [shared.get(choice.hash_key()) for choice in choices]
    if None not in known and any(each != math.inf for each in known):
        return lambda choices: {choice: shared[choice.hash_key()] for choice in choices}

    def measure(choices: Any) -> Any:
        timings = benchmark(choices)
        with faults_reported(ORIGIN):
            measured = {choice.hash_key(): seconds for choice, seconds in timings.items()}
            # Torch gives a choice that fails an infinite time. If all fail, the fault may be this node's.
            if any(map(math.isfinite, measured.values())):
                _publish(key, f"{key.parts['op']} timings", shared | measured)
        return timings

    return benchmark and measure


def _move_into_own_folder(cache: Any) -> None:
    """A kernel from another node's graph names that node's folder, which may be closed to this user."""
    if cache.local_cache:
        files, path = cache.local_cache
        if not os.access(os.path.dirname(path), os.W_OK):
            folder = torch._inductor.runtime.cache_dir_utils.cache_dir()
            cache.local_cache = files, os.path.join(folder, *Path(path).parts[-2:])


def _best_config_key(cache: Any) -> Key | None:
    if not cache.local_cache or not torch_state.gpu_model():
        return None
    # The file's name is a hash of the kernel's source, which holds the device's properties but not its name.
    return _key({"kernel": os.path.basename(cache.local_cache[1]), "configs": cache.configs_hash}, is_cpu=False)


def _value_key(keys: tuple[str, ...]) -> Key:
    return _key({"benchmark": "\n".join(keys)}, is_cpu=not torch_state.gpu_model())


def _key(parts: dict[str, str], *, is_cpu: bool) -> Key:
    device = f"{_cpu_model()}, {torch.get_num_threads()} threads" if is_cpu else torch_state.gpu_model()
    return Key(parts | {"device": device}, toolchain=TOOLCHAIN)


def _is_shared() -> bool:
    return not (torch_state.is_caching_disabled() or torch_state.collective_reason())


def _find(key: Key) -> Any:
    entry = client_of(None).begin(Request(key, origin=ORIGIN, role=TUNING)).entry
    return json.loads(entry.binary) if entry else None


def _publish(key: Key, name: str, result: object) -> None:
    entry = Entry(key, json.dumps(result).encode(), name=name, origin=ORIGIN, role=TUNING)
    client_of(None).keep(entry, replace=True)


@cache
def _cpu_model() -> str:
    with open("/proc/cpuinfo") as lines:
        named = (line.partition(":")[2].strip() for line in lines if line.startswith(("model name", "CPU part")))
        return f"{next(named, platform.machine())} {torch.backends.cpu.get_cpu_capability()}"

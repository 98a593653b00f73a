"""The key of an XLA executable: the ingredients of JAX's own key as readable parts, and those that it forgets."""

import copy
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax._src import cache_key, lib

from kernelcache.compilers.cc.levels import cpu_flags, host_target
from kernelcache.entries.key import Key, digest
from kernelcache.integrations.common import Uncacheable

# The functions of `cache_key` that are used, with their numbers of parameters. Another parameter may be another input.
_HELPERS = {
    "_hash_computation": 3,
    "_hash_serialized_compile_options": 3,
    "_hash_accelerator_config": 2,
    "custom_hook": 0,
    "get_flag_prefixes": 0,
}
# Custom calls that hold the address of a Python function, which the compiler calls.
_COMPILE_TIME_CALLBACKS = (b"CustomSPMDPartitioning", b"InspectSharding")
# Paths that do not change what the executable computes: XLA's own caches, and the toolkit, whose assembler is a part.
_PLACES = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file", "xla_gpu_cuda_data_dir")
_NAMES_A_PATH = re.compile(r"_(file|filename|path|dir|from)(_|$)")
_WRITES_FILES = re.compile(r"_dump_(\w+_)?to$|^xla_dump_hlo_as_")
# XLA also reads these while it compiles for a GPU.
_GPU_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TF_CUDNN_", "TF_DETERMINISTIC_OPS")
# Instruction sets of x86 and Arm. The kernel's other flags change with its version, the microcode and the hypervisor.
_INSTRUCTIONS = re.compile(
    r"abm|adx|aes|amx|apx|avx|bmi|f16c|fma|gfni|movbe|pclmul|popcnt|sha|sse|ssse|tbm|vaes|vpclmul|xop"
    r"|asimd|atomics|bf16|crc32|fcma|flagm|fphp|fp8|frint|i8mm|i?lrcpc|sme(?!p)|sve"
)


def missing_helpers() -> list[str]:
    """Names the functions of JAX that a key is made with, and that are not as expected."""
    return [
        f"cache_key.{name}"
        for name, count in _HELPERS.items()
        if not hasattr(cache_key, name) or len(inspect.signature(getattr(cache_key, name)).parameters) != count
    ]


def key_of(name: str, backend: Any, module: Any, device_list: Iterable[Any], options: Any) -> Key:
    """Makes the key of one compile. Raises Uncacheable."""
    devices = np.array(list(device_list), dtype=object)
    # Up to 0.10 this is an enum, and later a flag.
    keep_callbacks = cache_key.IgnoreCallbacks.NO if hasattr(cache_key, "IgnoreCallbacks") else False
    computation = _hashed_by(cache_key._hash_computation, module, keep_callbacks)
    if any(call in computation for call in _COMPILE_TIME_CALLBACKS):
        raise Uncacheable("the compiler calls back into Python for it")
    parts = {
        "function": name,
        "arguments": _arguments(module),
        "computation": digest(computation),
        "flags": _settings(_flags()),
        "options": _options(options, backend.platform),
        "devices": _lines(
            count=devices.size,
            # The topology has this too, but as a digest, which tells `why` nothing.
            visible=backend.device_count(),
            kind=", ".join(sorted({device.device_kind for device in devices})),
            topology=_short(_hashed_by(cache_key._hash_accelerator_config, devices)),
        ),
        # A part as well as the toolchain, since no other jaxlib can load it, whatever KERNELCACHE_TOOLCHAIN allows.
        "versions": _lines(jaxlib=lib.version_str, platform=" ".join(backend.platform_version.split())),
    }
    if hook := cache_key.custom_hook():
        parts["custom hook"] = hook
    if backend.platform == "cpu":
        # XLA splits a loop into as many tasks as the compiling process has cores.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        limits = {name: os.environ[name] for name in ("NPROC", "PJRT_NPROC") if name in os.environ}
        parts["cpu"] = f"{_lines(cores=cores, **limits)}\n{_cpu_features()}"
    elif backend.platform == "gpu":
        variables = {name: os.environ[name] for name in sorted(os.environ) if name.startswith(_GPU_VARIABLES)}
        parts["cuda"] = _lines(**_cuda_libraries(), **variables)
    return Key(parts, _target(backend.platform, devices[0]), f"jaxlib {lib.version_str}")


def _hashed_by(function: Callable[..., object], *arguments: Any) -> bytes:
    """Returns the bytes that one of JAX's functions would feed to its hash."""
    pieces: list[bytes] = []
    function(SimpleNamespace(update=pieces.append), *arguments)
    return b"".join(pieces)


def _short(data: bytes) -> str:
    return digest(data).partition(":")[2]


def _lines(**values: object) -> str:
    return "\n".join(f"{name}: {value}" for name, value in values.items())


def _arguments(module: Any) -> str:
    """Lists the arguments as JAX prints them, such as `arg0: f32[8,128]`."""
    functions = (each for each in module.body.operations if each.operation.name == "func.func")
    main = next(each for each in functions if each.attributes["sym_name"].value == "main")
    lines = []
    for number, kind in enumerate(map(str, main.attributes["function_type"].value.inputs)):
        if tensor := re.fullmatch(r"tensor<((?:[\d?]+x)*)(.*)>", kind):
            kind = f"{tensor[2]}[{tensor[1].rstrip('x').replace('x', ',')}]"
        lines.append(f"arg{number}: {kind}")
    return "\n".join(lines)


def _flags() -> list[tuple[str, object]]:
    """Lists the name and value of each flag that XLA or libtpu is given."""
    text = os.environ.get("XLA_FLAGS", "").strip()
    if text and not text.startswith("-"):
        # XLA takes this for the name of a file of flags.
        text = Path(text).read_text(errors="replace")
    prefixes = ("--xla", *cache_key.get_flag_prefixes())
    words = re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", f"{text} {os.environ.get('LIBTPU_INIT_ARGS', '')}")
    words += [word for word in sys.argv if word.startswith(prefixes)]
    split = (word.lstrip("-").partition("=") for word in words)
    return [(name, value.strip("\"'") if equals else "true") for name, equals, value in split]


def _settings(settings: Iterable[tuple[str, object]]) -> str:
    """Lists the flags or options that matter, by name. One that names a file stands for its content."""
    lines = []
    # The sort is stable, so a repeated flag keeps its order, in which the last wins.
    for name, value in sorted(settings, key=lambda each: each[0]):
        if _WRITES_FILES.search(name) and str(value).lower() not in ("", "false"):
            raise Uncacheable(f"{name} asks for files that only a compile writes")
        if name in _PLACES or f"--{name}" in cache_key.xla_flags_to_exclude_from_cache_key:
            continue
        if _NAMES_A_PATH.search(name) and isinstance(value, str):
            value = ",".join(_content_of(name, path) for path in value.split(","))
        lines.append(f"{name}: {value}")
    return "\n".join(lines)


def _content_of(name: str, path: str) -> str:
    if os.path.isfile(path):
        return digest(Path(path).read_bytes())
    if os.path.isdir(path) or "://" in path:
        raise Uncacheable(f"{name} names a folder or a URL, whose content is not known")
    return path


def _options(options: Any, platform: str) -> str:
    """Lists the options that people set, and then a digest of them all."""
    options = copy.deepcopy(options)
    build, overrides = options.executable_build_options, _settings(options.env_option_overrides)
    # The flags and the overrides have the content of the autotuning results, so their path is not needed either.
    paths = (*_PLACES, "xla_gpu_load_autotune_results_from")
    for name in paths:
        setattr(build.debug_options, name, "")
    options.env_option_overrides = [each for each in options.env_option_overrides if each[0] not in paths]
    # As in JAX's own key, an executable for one GPU serves another.
    everything = _hashed_by(cache_key._hash_serialized_compile_options, options, platform == "gpu")
    usual = _lines(replicas=build.num_replicas, partitions=build.num_partitions, all=_short(everything))
    return f"{overrides}\n{usual}".lstrip()


@cache
def _cpu_features() -> str:
    return "\n".join(sorted(filter(_INSTRUCTIONS.match, cpu_flags())))


@cache
def _cuda_libraries() -> dict[str, object]:
    """Identifies the libraries whose algorithms an executable names by number, and the assembler."""
    found: dict[str, object] = {}
    if lib.cuda_versions is not None:
        found = {name: getattr(lib.cuda_versions, f"{name}_get_version")() for name in ("cublas", "cudnn")}
    if lib.cuda_path and (assembler := Path(lib.cuda_path, "bin/ptxas")).is_file():
        found["ptxas"] = _short(assembler.read_bytes())
    return found


def _target(platform: str, device: Any) -> str:
    if platform == "cpu":
        return host_target()
    capability = re.fullmatch(r"(\d+)\.(\d)\w?", str(getattr(device, "compute_capability", "")))
    return f"sm_{capability[1]}{capability[2]}" if capability else platform

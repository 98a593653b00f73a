"""The key of an XLA executable: the ingredients of JAX's own key as readable parts, and those that it forgets."""

import copy
import inspect
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from jax._src import cache_key, lib

from kernelcache.compilers.cc.levels import cpu_flags, host_target
from kernelcache.entries.key import Key, as_lines, bare_digest, digest
from kernelcache.errors import Cause, NotRecognised, Uncacheable
from kernelcache.integrations.jax import registrations

# Custom calls that hold the address of a Python function, which the compiler calls.
_COMPILE_TIME_CALLBACKS = (b"CustomSPMDPartitioning", b"InspectSharding")
# Paths that do not change what the executable computes: XLA's own caches, and the toolkit, whose assembler is a part.
_PLACES = ("xla_gpu_per_fusion_autotune_cache_dir", "xla_gpu_kernel_cache_file", "xla_gpu_cuda_data_dir")
_NAMES_A_PATH = re.compile(r"_(file|filename|path|dir|from)(_|$)")
_WRITES_FILES = re.compile(r"_dump_(\w+_)?to$|^xla_dump_hlo_as_")
# The variables of XLA and of the libraries that it asks while it compiles for a GPU, and those that are harmless.
_GPU_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TF_", "XLA_", "CUBLAS", "CUDNN_")
_HARMLESS_VARIABLES = re.compile(
    r"XLA_(FLAGS|(PYTHON_)?CLIENT_\w+|DISTRIBUTED_\w+)|TF_(CPP_\w+|CONFIG|FORCE_\w+|GPU_\w+|GCS_\w+|\w*PROFIL\w+)"
    r"|TF_(ENABLE_ONEDNN_OPTS|USE_LEGACY_KERAS|NUM_\w+)|\w+_(VERSION|PATH|HOME|ROOT|DIR|LIBRARY|LOG\w+)"
)
# Instruction sets of x86 and Arm. The kernel's other flags change with its version, the microcode and the hypervisor.
_INSTRUCTIONS = re.compile(
    r"abm|adx|aes|amx|apx|avx|bmi|f16c|fma|gfni|movbe|pclmul|popcnt|sha|sse|ssse|tbm|vaes|vpclmul|xop"
    r"|asimd|atomics|bf16|crc32|fcma|flagm|fphp|fp8|frint|i8mm|i?lrcpc|sme(?!p)|sve"
)
# The flags and the GPU's variables when a back end first started. XLA reads some of them only then.
_at_start: dict[str, str] = {}


def note_start() -> None:
    """Notes the settings with which a back end is about to start."""
    with suppress(Uncacheable, OSError):
        _at_start.setdefault("flags", _settings(_flags()))
    with suppress(Uncacheable, OSError):
        _at_start.setdefault("variables", _lines(**_gpu_variables()))


def key_of(name: str, backend: Any, module: Any, device_list: Iterable[Any], options: Any) -> Key:
    """Makes the key of one compile. Raises Uncacheable."""
    devices = np.array(list(device_list), dtype=object)
    parts = {
        "function": name,
        "arguments": _arguments(module),
        "computation": digest_of(module),
        "flags": _settings(_flags()),
        "options": _options(options, backend.platform),
        "devices": _lines(
            count=devices.size,
            # The topology has this too, but as a digest, which tells `why` nothing.
            visible=backend.device_count(),
            kind=", ".join(sorted({device.device_kind for device in devices})),
            topology=bare_digest(_hashed_by(cache_key._hash_accelerator_config, devices)),
        ),
        # A part as well as the toolchain, since no other jaxlib can load it, whatever KERNELCACHE_TOOLCHAIN allows.
        "versions": _lines(jaxlib=lib.version_str, platform=" ".join(backend.platform_version.split())),
    }
    if _at_start.get("flags", parts["flags"]) != parts["flags"]:
        parts["flags at the start"] = _at_start["flags"]
    if options.executable_build_options.num_partitions > 1 and (calls := registrations.partitioned_calls(module)):
        parts["custom calls"] = calls
    if hook := cache_key.custom_hook():
        parts["custom hook"] = hook
    if backend.platform == "cpu":
        # XLA splits a loop into as many tasks as the compiling process has cores.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        limits = {name: os.environ[name] for name in ("NPROC", "PJRT_NPROC") if name in os.environ}
        parts["cpu"] = f"{_lines(cores=cores, **limits)}\n{_cpu_features()}"
    elif backend.platform == "gpu":
        variables = _gpu_variables()
        parts["cuda"] = _lines(
            **_cuda_libraries(), **_other_toolkit(option(options, "xla_gpu_cuda_data_dir")), **variables
        )
        if _at_start.get("variables", _lines(**variables)) != _lines(**variables):
            parts["variables at the start"] = _at_start["variables"]
    return Key(parts, _target(backend.platform, devices[0]), f"jaxlib {lib.version_str}")


def digest_of(module: Any) -> str:
    """Hashes a module's bytecode, without what JAX leaves out of its own key. Raises Uncacheable."""
    # Up to 0.10 this is an enum, and later a flag.
    keep_callbacks = cache_key.IgnoreCallbacks.NO if hasattr(cache_key, "IgnoreCallbacks") else False
    computation = _hashed_by(cache_key._hash_computation, module, keep_callbacks)
    if any(call in computation for call in _COMPILE_TIME_CALLBACKS):
        raise Uncacheable("the compiler calls back into Python for it")
    return digest(computation)


def option(options: Any, name: str) -> str:
    """Returns one of XLA's options, as a compile would see it."""
    overrides = dict(options.env_option_overrides)
    return str(overrides.get(name, getattr(options.executable_build_options.debug_options, name)))


def _gpu_variables() -> dict[str, str]:
    names = (name for name in sorted(os.environ) if name.startswith(_GPU_VARIABLES))
    return {name: _content_of(name, os.environ[name]) for name in names if not _HARMLESS_VARIABLES.fullmatch(name)}


def _hashed_by(function: Callable[..., object], *arguments: Any) -> bytes:
    """Returns the bytes that one of JAX's functions would feed to its hash."""
    # Another parameter may be another input.
    if len(inspect.signature(function).parameters) != 1 + len(arguments):
        raise NotRecognised(f"cache_key.{function.__name__} of this JAX is not recognised")
    pieces: list[bytes] = []
    function(SimpleNamespace(update=pieces.append), *arguments)
    return b"".join(pieces)


def _lines(**values: object) -> str:
    return as_lines(values)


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
            raise Uncacheable(f"{name} asks for files that only a compile writes", Cause.UNSUPPORTED)
        if name in _PLACES or f"--{name}" in cache_key.xla_flags_to_exclude_from_cache_key:
            continue
        if isinstance(value, str) and (_NAMES_A_PATH.search(name) or "/" in value or _is_a_file(value)):
            value = ",".join(_content_of(name, path) for path in value.split(","))
        lines.append(f"{name}: {value}")
    return "\n".join(lines)


def _is_a_file(value: str) -> bool:
    return not re.fullmatch(r"[\d.]*|true|false", value, re.IGNORECASE) and os.path.isfile(value)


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
    usual = _lines(replicas=build.num_replicas, partitions=build.num_partitions, all=bare_digest(everything))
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
        found["ptxas"] = bare_digest(assembler.read_bytes())
    return found


@cache
def _other_toolkit(folder: str) -> dict[str, object]:
    """Identifies the assembler and the math library that XLA uses, where they are not those that came with JAX."""
    found: dict[str, object] = {}
    if folder and folder != lib.cuda_path:
        files = (Path(folder, name) for name in ("bin/ptxas", "nvvm/libdevice/libdevice.10.bc"))
        found = {f"{file.name} of the toolkit": bare_digest(file.read_bytes()) for file in files if file.is_file()}
    if "ptxas" not in _cuda_libraries() and (assembler := shutil.which("ptxas")):
        found["ptxas on PATH"] = bare_digest(Path(assembler).read_bytes())
    return found


def _target(platform: str, device: Any) -> str:
    if platform == "cpu":
        return host_target()
    capability = re.fullmatch(r"(\d+)\.(\d)\w?", str(getattr(device, "compute_capability", "")))
    return f"sm_{capability[1]}{capability[2]}" if capability else platform

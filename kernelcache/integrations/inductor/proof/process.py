"""The switches, settings, variables, versions and devices of the process."""

import os
import platform
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelcache.integrations.inductor.proof.captured import PLAIN
from kernelcache.integrations.inductor.proof.values import Values
from kernelcache.integrations.inductor.torch_state import setting

_BACK_ENDS = ("", ".cpu", ".cuda", ".cudnn", ".miopen", ".mha", ".mkl", ".mkldnn", ".nnpack", ".opt_einsum", ".xnnpack")
# Functions of no argument. A name that this torch lacks is passed over.
_SWITCH_IN_A_BACK_END = re.compile(r"\w+_(enabled|allowed)|is_available|preferred_\w+_library")
_OTHER_SWITCHES = (
    *("get_float32_matmul_precision", "get_default_dtype", "is_anomaly_enabled", "is_autocast_cache_enabled"),
    *("_C._get_default_device", "_C._get_sdp_priority_order", "_C._get_overrideable_sdp_enabled"),
    *("_C._get_fa3_sdp_enabled", "_C._get_nnpack_enabled", "_C._get_qengine", "_C._get_sm_carveout_experimental"),
    *("_C._get_fa4_sdp_enabled", "_C._get_cpu_allow_fp16_reduced_precision_reduction"),
    "_C._get_autograd_fallback_mode",
    *("_C._get_dtensor_allow_implicit_replication", "_C._is_grad_layout_enforcement_enabled"),
)
_VARIABLE = re.compile(
    r"(PY)?TORCH_\w+|TORCH(INDUCTOR|DYNAMO)_\w+|INDUCTOR_\w+|AOTI?_\w+|(ONEDNN|DNNL)_(MAX_CPU_ISA|DEFAULT_\w+)"
    r"|CUTEDSL_ENABLE_AUTOTUNING|TRITON_(INTERPRET|USE_META_WS)|FX_PATCH_GETITEM|_SPLITTER_\w+"
)
# These say where files go, what is logged or how the job is run. So does any whose value is a path.
_HARMLESS_VARIABLE = re.compile(
    r".*(_DIR|_HOME|_PATH|_VERSION|_ALLOC_CONF|(?<!AUTOTUNE_LOCAL)(?<!AUTOTUNE_REMOTE)_CACHE|_JOB_\w+|_BUILD_\w+|_VERBOSE|_LOG|_LOGS|_LOG_?LEVEL|_LOGS?_\w+)"
    r"|TORCH_(NCCL|GLOO|FR|DIST|DISTRIBUTED|SHOW|SYMM_?MEM|FORCE|CUDA_ARCH|COMPILE_STICKY|ALLOW_UNSAFE)\w*"
    r"|TORCH_(D?TRACE|WARM_POOL|COMPILE_WORKER_MODE|CUSTOM_PYTHONPATH|DISABLE_ADDR2LINE|SYMBOLIZE_MODE|DEVICE_BACKEND_AUTOLOAD)"
    r"|PYTORCH_(TEST|TUNABLEOP|NVML|NO_CUDA_MEMORY|ENABLE_MPS|TRANSFORMERS|PRETRAINED|LIGHTNING)\w*"
    r"|TORCHINDUCTOR_(COMPILE_THREADS|\w*WORKER\w*|REDIS_\w+|WRITE_INDUCTOR_CONFIG)|TORCHDYNAMO_(EXTENDED|SUPPRESS|REPRO)\w+"
)
# These say what is logged, when Dynamo gives up or how it guards, and which caches are used.
_HARMLESS_SETTING = re.compile(
    r"(log|repro|skip|error_on|fail_on|extended_debug|report)_\w+|\w*(_limit|_limit_hit|_pgo|profile|profiler|_dir)"
    r"|verbose|suppress_errors|debug_dir_root|pt2_compile_id_prefix|run_gc_after_compile|job_id|pgo_extra_\w+"
    r"|\w*(logging_functions|logger_methods|traceable_tensor_subclasses|_module_\w+list)|_save_config_ignore"
    r"|(enable|strict)_(remote_)?autograd_cache"
)
# Of the settings that Inductor leaves out of its key, these act only on a finished graph, a log or its workers.
_HARMLESS_IN_INDUCTOR = re.compile(
    r"cudagraph_policy|trace\..*|.*_dir|compile_threads|(compile_)?worker_\w+|fx_graph_\w*cache"
)
# They tell one card from another of the same model.
_IDENTIFIERS = re.compile(r"_\w+|l?u?uid|pci_\w+|is_multi_gpu_board")


def switches() -> list[str]:
    """Lists the switches of torch.backends, with those of attention, and torch's other global modes."""
    with warnings.catch_warnings():
        # Some are deprecated, and warn when they are read.
        warnings.simplefilter("ignore")
        found = dict(item for path in _BACK_ENDS for item in _switches_of(f"backends{path}"))
        found |= {name.rpartition(".")[2]: _answer(ask) for name in _OTHER_SWITCHES if (ask := setting(name))}
        # An autocast inside a graph takes this dtype if it names none. Torch's key may lack it while autocast is off.
        for device in getattr(torch._C, "_autocast_supported_devices", lambda: ("cpu", "cuda"))():
            found[f"autocast dtype on {device}"] = str(torch.get_autocast_dtype(device))
    return [f"{name.removeprefix('backends.')}: {value}" for name, value in found.items()]


def modes(values: Values) -> Iterator[str]:
    """Yields the modes that the job has entered, which see every op that is traced."""
    dispatch = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    for mode in (*torch.overrides._get_current_function_mode_stack(), *dispatch):
        if not getattr(mode, "is_infra_mode", bool)():
            yield f"mode: {values.text_of(mode, f'the mode {type(mode).__name__}')}"


def settings(values: Values) -> Iterator[str]:
    """Yields the settings that are not at their defaults. Torch's key has most of Inductor's, but not code."""
    config_class = torch.utils._config_module.ConfigModule
    configs = {name: each for name, each in list(sys.modules.items()) if issubclass(type(each), config_class)}
    for module, config in sorted(item for item in configs.items() if item[0].startswith("torch.")):
        is_inductors = module == "torch._inductor.config"
        harmless = _HARMLESS_IN_INDUCTOR if is_inductors else _HARMLESS_SETTING
        for name, entry in config._config.items():
            if entry.hide or entry.alias or config._is_default(name) or harmless.fullmatch(name):
                continue
            value = getattr(config, name)
            is_in_the_key = is_inductors and not name.startswith(tuple(config._cache_config_ignore_prefix))
            if value != entry.default and not (is_in_the_key and type(value) in PLAIN):
                yield f"{module}.{name}: {values.text_of(value, f'{module}.{name}')}"


def variables() -> list[str]:
    """Lists the variables that are meant for torch."""
    named = (item for item in os.environ.items() if _VARIABLE.fullmatch(item[0]) and os.sep not in item[1])
    return sorted(f"{name}: {value!a}" for name, value in named if not _HARMLESS_VARIABLE.fullmatch(name))


def versions() -> list[str]:
    """Lists the versions that torch's key lacks. It has a digest of torch's Python files, and Triton's build."""
    python = ".".join(platform.python_version_tuple()[:2])
    return [f"python: {python}", f"commit: {torch.version.git_version}", f"sympy: {sys.modules['sympy'].__version__}"]


def devices(used: set[Any]) -> Iterator[str]:
    """Yields the properties of each accelerator that a graph uses."""
    for device in sorted((each for each in used if each.type not in ("cpu", "meta")), key=str):
        ask = getattr(getattr(torch, device.type, None), "get_device_properties", None)
        properties = ask(device) if ask else None
        for name in dir(properties) if properties else ():
            if not _IDENTIFIERS.fullmatch(name) and type(value := getattr(properties, name)) in PLAIN:
                # The driver keeps a few megabytes for itself, and not the same in each of its versions.
                yield f"{device}.{name}: {round(value / 2**30) if name == 'total_memory' else value}"
        if device.type == "cuda":
            yield f"cudnn: {_answer(torch.backends.cudnn.version)}"


def _switches_of(path: str) -> Iterator[tuple[str, str]]:
    """Yields the switches of a back end's module, or of an object in it such as `cuda.matmul`."""
    owner = setting(path)
    # Torch puts a stand-in, whose class has the switches, in the place of some of these modules.
    names = vars(getattr(owner, "m", owner)) if isinstance(owner, type(sys)) else {}
    for name in (name for name in (*vars(type(owner)), *names) if not name.startswith("_")):
        found = names.get(name, vars(type(owner)).get(name))
        if type(found).__name__ == "ContextProp" or (_SWITCH_IN_A_BACK_END.fullmatch(name) and callable(found)):
            yield f"{path}.{name}", _answer(found if callable(found) else lambda name=name: getattr(owner, name))  # type: ignore[misc]
        elif type(found).__name__ == "_FP32Precision":
            yield f"{path}.{name}.fp32_precision", _answer(lambda found=found: found.fp32_precision)  # type: ignore[misc]
    if path == "backends.cuda":
        # That object answers by __getattr__, so its names cannot be listed.
        for name in (name for name in dir(torch._C) if name.startswith("_get_cublas_allow_")):
            yield f"{path}.matmul.{name.removeprefix('_get_cublas_')}", _answer(getattr(torch._C, name))
        yield f"{path}.matmul.fp32_precision", _answer(lambda: owner.matmul.fp32_precision)


def _answer(ask: Callable[[], object]) -> str:
    try:
        return str(ask())
    # Such as where the old and the new switches of precision have been mixed. The new ones are read too.
    except (RuntimeError, AttributeError, TypeError):
        return "(no answer)"

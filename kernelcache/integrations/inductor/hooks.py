"""Where the adapter hooks into torch. Every seam is private to torch, so each is checked first."""

import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kernelcache.cache.adapter import Wrapped
from kernelcache.errors import NotRecognised
from kernelcache.integrations import own_copies, torch_precompile, worker_notes
from kernelcache.integrations.inductor import (
    after_passes,
    cpp,
    cutlass_import,
    first_node,
    graphs,
    own_folder,
    probes,
    rehearsal,
    timing,
    tuning,
    workers,
)
from kernelcache.integrations.inductor.proof import compiles, dispatcher
from kernelcache.integrations.inductor.torch_state import ADAPTER, TOOLCHAIN
from kernelcache.integrations.startup.sitecustomize import after_import
from kernelcache.support.imports import import_now
from kernelcache.support.rehearsal import card

_OLDEST = (2, 8)
_OLDEST_AFTER_PASSES = (2, 11)


def install(module: ModuleType) -> None:
    """Hooks into one of the modules that the registry lists for this adapter."""
    if torch.__version__ < _OLDEST:
        raise NotRecognised(f"{TOOLCHAIN} is older than {'.'.join(map(str, _OLDEST))}")
    # One module's hooks are of no use without the others'.
    if not ADAPTER.is_closed:
        ADAPTER.wrap(*_SEAMS[module.__name__.rpartition(".")[2]](module), library=TOOLCHAIN)
        torch_precompile.give_way(ADAPTER)


def _in_codecache(module: Any) -> list[Wrapped]:
    # No compile worker can have started yet.
    worker_notes.start()
    # These have been imported by that module.
    builder = sys.modules["torch._inductor.cpp_builder"].CppBuilder
    vector_isa = sys.modules["torch._inductor.cpu_vec_isa"].VecISA
    best_configs = sys.modules["torch._inductor.runtime.autotune_cache"].AutotuneCache
    seams: list[Wrapped] = [
        (module.FxGraphCache, "prepare_key", graphs.prepare_graph_key),
        (module.FxGraphCache, "load_with_key", graphs.load_graph),
        (module.FxGraphCache, "_save_graph", graphs.save_graph),
        *_of_guarded_cache(module.FxGraphCache),
        (module.FxGraphCachePickler, "__init__", after_passes.make_pickler),
        (torch.library.Library, "impl", dispatcher.note_registration),
        (torch.library.Library, "fallback", dispatcher.note_registration),
        (module.CppCodeCache, "load_async", cpp.load_library),
        (builder, "__init__", cpp.note_context),
        (module, "_precompile_header", cpp.put_off_header),
        (module, "_worker_compile_cpp", cpp.build_library),
        (vector_isa, "check_build", probes.check_build),
        (module.TritonBundler, "load_autotuners", first_node.load_kernels),
        (best_configs, "create", tuning.note_kernel),
        (best_configs, "_read", tuning.read_best_config),
        (best_configs, "save", tuning.save_best_config),
        (module.PersistentCache, "lookup", tuning.look_up_timings),
        (module.LocalCache, "lookup", tuning.look_up_value),
        (module.LocalCache, "set_value", tuning.set_value),
    ]
    if torch.__version__.startswith(cutlass_import.TORCH_VERSIONS):
        seams.append((module, "init_backend_registration", cutlass_import.register_generators))
    return seams


def _in_autograd_cache(module: Any) -> list[Wrapped]:
    seams: list[Wrapped] = [
        (module, "autograd_cache_key", graphs.prepare_autograd_key),
        (module.AOTAutogradCache, "save", graphs.save_autograd),
        *_of_guarded_cache(module.AOTAutogradCache),
    ]
    if hasattr(module.AOTAutogradCache, "try_load"):
        seams.append((module.AOTAutogradCache, "try_load", graphs.load_autograd))
    # Until it had this function, torch returned the lines with the key.
    if hasattr(module, "_get_debug_lines_for_cache_key"):
        seams.append((module, "_get_debug_lines_for_cache_key", graphs.note_autograd_lines))
    return seams


def _of_guarded_cache(cache: type) -> list[Wrapped]:
    return [
        (cache, "find_guarded_entry", graphs.find_entry),
        (cache, "iterate_over_candidates", own_folder.candidates),
        (cache, "_write_to_local_cache", own_folder.write_entry),
    ]


def _in_compile_fx(module: Any) -> list[Wrapped]:
    benchmarking = vars(sys.modules["torch._inductor.runtime.benchmarking"]).values()
    classes = [each for each in benchmarking if isinstance(each, type) and each.__name__.endswith("Benchmarker")]
    timers = [(each, name) for each in classes for name in ("benchmark_cpu", "benchmark_gpu") if name in vars(each)]
    return [
        (module, "compile_fx", compiles.compile_whole),
        (module, "_compile_fx_inner", compiles.compile_one),
        *((owner, name, timing.benchmark) for owner, name in timers),
        (
            import_now("torch._inductor.codegen.wrapper").PythonWrapperCodegen,
            "generate_and_run_autotune_block",
            timing.tune_kernels,
        ),
        *(_after_passes(module) if torch.__version__ >= _OLDEST_AFTER_PASSES else ()),
        *(_in_a_rehearsal() if card() else ()),
        *_of_the_workers(sys.modules["torch._inductor.async_compile"].AsyncCompile),
    ]


def _of_the_workers(compiler: type) -> list[Wrapped]:
    seams: list[Wrapped] = [
        (compiler, "wakeup", workers.wake_up),
        (compiler, "use_process_pool", workers.are_ready),
    ]
    # Until it had this function, torch started them at its import.
    return seams if hasattr(compiler, "wakeup") else []


def _after_passes(module: Any) -> list[Wrapped]:
    observer = import_now("torch.fx.passes.graph_transform_observer").GraphTransformObserver
    return [
        (module, "fx_codegen_and_compile", after_passes.generate_code),
        (module, "_recursive_post_grad_passes", after_passes.run_passes),
        (module.FxGraphCache, "cache_hit_post_compile", after_passes.load_hit),
        (module.CompiledFxGraph, "set_triton_bundle", after_passes.set_bundle),
        (observer, "apply_graph_pass", after_passes.run_pass),
    ]


def _in_a_rehearsal() -> list[Wrapped]:
    folder = sys.modules["torch._inductor.fx_passes.joint_graph"].UniformValueConstantFolder
    kernel = import_now("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    folding = import_now("kernelcache.integrations.inductor.folding")
    # A module that was imported before a compile must be imported by each node that loads its graph.
    after_import("torch._inductor.fx_passes.pad_mm", "rehearsal", _watch_padding)
    return [
        *((folder, name, folding.on_the_cpu) for name in folding.METHODS),
        (torch._tensor_str._Formatter, "__init__", rehearsal.format_on_the_cpu),
        (kernel, "autotune_to_one_config", rehearsal.take_the_first),
        (kernel, "coordinate_descent_tuning", rehearsal.stay_put),
    ]


def _watch_padding(module: ModuleType) -> None:
    with ADAPTER.guard():
        ADAPTER.wrap((module, "get_cached_should_pad", rehearsal.should_pad), library=TOOLCHAIN)


def _in_dynamo(module: Any) -> list[Wrapped]:
    # Torch imports that module only where it is needed.
    after_import("torch._dynamo.package", "revocations", _watch_precompiled)
    return [(module.CatchErrorsWrapper, "__call__", _compile_frame)]


def _watch_precompiled(module: ModuleType) -> None:
    if hasattr(packages := getattr(module, "DiskDynamoCache", None), "path_prefix"):
        with ADAPTER.guard():
            ADAPTER.wrap((packages, "path_prefix", _folder_of_precompiled), library=TOOLCHAIN)


def _folder_of_precompiled(original: Callable[..., str], self: Any) -> str:
    """Names the folder of `caching_precompile`, whose files hold whole graphs."""
    return own_copies.renamed(ADAPTER, original(self))


def _compile_frame(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Times Dynamo, and lets a strict miss out. AOTAutogradCache would swallow it, as would `suppress_errors`."""
    started = time.perf_counter()
    with ADAPTER.strict_misses_raised():
        compiled = original(*arguments, **options)
    ADAPTER.traced(time.perf_counter() - started)
    return compiled


_SEAMS = {
    "codecache": _in_codecache,
    "autograd_cache": _in_autograd_cache,
    "compile_fx": _in_compile_fx,
    "convert_frame": _in_dynamo,
}

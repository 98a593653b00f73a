"""Caches TileLang's lowering: its passes from a traced kernel to the module from which source is generated.

That can take longer than nvcc. A large kernel's result also varies from call to call, and so its cubin would miss.
"""

import json
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelcache.cache.adapter import Adapter, Wrapped
from kernelcache.entries.entry import Entry
from kernelcache.entries.key import Key, digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.tilelang import passes
from kernelcache.support.imports import import_now

ADAPTER = Adapter("tilelang")
# Options of the passes that only change their result. Others print, write files or run the program's own code.
_KNOWN_OPTIONS = re.compile(
    r"""(tl|tirx)\.(disable_\w+|Simplify)|arith\.z3_rlimit|tir\.enable_equiv_terms_in_cse_tir
    |tirx\.(use_async_copy|merge_static_smem|noalias)
    |tl\.enable_(fast_math|async_copy|lower_ldgstg(_predicated)?|aggressive_shared_memory_merge|fp32x2_reduction
        |auto_schedule|auto_warp_specialization)
    |tl\.(config_index_bitwidth|force_let_inline|storage_rewrite_detect_inplace|layout_cost_model|reducer_force_baseline
        |loop_unswitching_allow_non_trivial_else|if_stmt_binding_inline_replayable_binds)""",
    re.VERBOSE,
)
# They are read after the lowering, and may hold paths.
_OPTIONS_OF_NVCC = ("tl.device_compile_flags", "tl.ptxas_register_usage_level", "cuda.kernels_output_dir")
# Where in the Python source a statement came from, for error messages.
_PLACES = ("ir.Span", "ir.SourceName")
# Of the variables that TileLang and TVM read, those that no pass does.
_OTHER_VARIABLES = re.compile(
    r"""\w+_(DIRS?|PATH)|TVM_FFI_\w+|TILELANG_(AUTO_TUNING_\w+|DEFAULT_TARGET|EXECUTION_BACKEND|VERBOSE|DISABLE_CACHE
    |PRINT_ON_COMPILATION|CLEANUP_TEMP_FILES|JIT_DIAGNOSTICS|COMPILE_TIMEOUT_SECONDS|KERNEL_CACHE_\w+)""",
    re.VERBOSE,
)
_TRACING_VARIABLES = ("TILELANG_PASS_DIFF", "TILELANG_PASS_PROFILE", "TL_LOWER_TRACE")


def seams() -> list[Wrapped]:
    """Lists what to wrap."""
    pipeline = import_now("tilelang.backend.pass_pipeline.pipeline").PassPipeline
    return [(pipeline, "lower", _lower), *passes.seams()]


def _lower(original: Callable[..., Any], self: Any, mod: Any, target: Any) -> Any:
    build, key = partial(original, self, mod, target), None
    with ADAPTER.guard():
        if not (ADAPTER.is_closed or ADAPTER.cache.settings.disable):
            name = ", ".join(sorted(each.name_hint for each in mod.functions))
            try:
                key = _key(self, mod, target)
            except Uncacheable as reason:
                ADAPTER.retrace(name, reason)
    if key is None:
        return build()
    built: list[bytes] = []

    def save(result: Any) -> bytes:
        built.append(_saved(result))
        return built[0]

    def comparable(entry: Entry) -> dict[str, bytes] | None:
        # Two lowerings of one kernel may differ, and both be right. Only their being equal tells anything.
        return {"module": built[0]} if built and _digest_of(entry.binary) == _digest_of(built[0]) else None

    load_json = import_now("tvm").ir.load_json
    return ADAPTER.run(
        name,
        key=key,
        build=build,
        save=save,
        load=lambda entry: load_json(entry.binary.decode()),
        comparable=comparable,
    )


def _key(pipeline: Any, mod: Any, target: Any) -> Key:
    tvm = import_now("tvm")
    if target.kind.name != "cuda" or "arch" not in target.attrs:
        raise Uncacheable("only the lowering for a named CUDA architecture is cached", Cause.UNSUPPORTED)
    identity = passes.identity(pipeline)
    context = tvm.transform.PassContext.current()
    options = {str(name): value for name, value in context.config.items() if name not in _OPTIONS_OF_NVCC}
    if unknown := [name for name in options if not _KNOWN_OPTIONS.fullmatch(name)]:
        raise Uncacheable(f"the pass option {unknown[0]} is not known to change only the result")
    if len(context.instruments) or any(os.environ.get(name, "0") != "0" for name in _TRACING_VARIABLES):
        raise Uncacheable("its passes are being traced", Cause.TURNED_OFF)
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("TILELANG_", "TL_", "TVM_")) and not _OTHER_VARIABLES.fullmatch(name)
    }
    chosen = [
        pipeline.name,
        context.opt_level,
        *(sorted(map(str, each)) for each in (context.required_pass, context.disabled_pass)),
    ]
    parts = {
        "kernel": _digest_of(_json_of(mod)),
        "options": "\n".join(f"{name}: {value}" for name, value in sorted(options.items())),
        "passes": json.dumps(chosen),
        "targets": f"{target}\n{tvm.target.Target.current(allow_none=True)}",
        "environment": "\n".join(f"{name}: {value}" for name, value in sorted(variables.items())),
        **identity,
    }
    return Key(parts, target=str(target.attrs["arch"]), toolchain=f"tilelang {import_now('tilelang').__version__}")


def _json_of(mod: Any) -> bytes:
    """Returns every field of every node."""
    try:
        text: str = import_now("tvm").ir.save_json(mod)
    except Exception as error:
        raise Uncacheable(f"TVM cannot write the kernel out: {error}") from None
    return text.encode()


def _digest_of(text: bytes) -> str:
    graph = json.loads(text)
    nodes = [each["type"] if each["type"] in _PLACES else each for each in graph["nodes"]]
    return digest(json.dumps([graph["root_index"], nodes]).encode())


def _saved(result: Any) -> bytes:
    ir, text = import_now("tvm").ir, _json_of(result)
    try:
        is_whole = ir.load_json(text.decode()).script(show_meta=True) == result.script(show_meta=True)
    except Exception:
        is_whole = False
    if not is_whole:
        raise Uncacheable("TVM does not read it back as it was", Cause.NOT_STORABLE)
    return text

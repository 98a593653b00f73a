"""The last level at which a graph is shared: it is looked up once its passes have run, by what they have left.

So a pass need not be proven. Every node runs it, and a hit spares the lowering, the benchmarks and the kernels that
follow. It serves a graph whose custom passes cannot be described, and any under `bundled_autograd_cache`, for which
torch makes no lookup. vLLM's are of both kinds.
"""

import copy
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kernelcache.errors import Uncacheable
from kernelcache.integrations.inductor import first_node, graphs
from kernelcache.integrations.inductor.graph_lookup import FxLookup
from kernelcache.integrations.inductor.proof import arguments, compiles, modules, nodes, ranks
from kernelcache.integrations.inductor.torch_state import ADAPTER, is_caching_disabled, is_compiled_here, setting
from kernelcache.support.job_signals import passed_on

Original = Callable[..., Any]


@dataclass
class _Graph:
    """One graph, from the start of its passes until torch has bundled its kernels."""

    module: Any
    inputs: Any
    inputs_to_check: Any
    options: dict[str, Any]
    # The rest are set from its lookup on.
    guards_before: int | None = None
    key: str = ""
    counters: Any = None
    started_ns: int = 0
    # The CompiledFxGraph, and whether the cache gave it.
    result: Any = None
    is_hit: bool = False


class _Thread(threading.local):
    compiling: _Graph | None = None
    finished: _Graph | None = None


class _Hit(BaseException):
    """Leaves torch's compile, past its handlers of errors."""


_thread = _Thread()


def generate_code(
    original: Original, gm: Any, example_inputs: Any, inputs_to_check: Any, *rest: Any, **more: Any
) -> Any:
    """Wraps `fx_codegen_and_compile`, which runs a graph's last passes and then lowers it."""
    graph = None
    with ADAPTER.guard():
        if _is_ours(gm):
            graph = _Graph(gm, example_inputs, inputs_to_check, more)
    if not graph:
        return original(gm, example_inputs, inputs_to_check, *rest, **more)
    outer, _thread.compiling = _thread.compiling, graph
    try:
        graph.result = original(gm, example_inputs, inputs_to_check, *rest, **more)
    except _Hit:
        pass
    finally:
        _thread.compiling = outer
    with ADAPTER.guard():
        if graph.guards_before is not None:
            arguments.note_lowerings_guards(_cache()._get_shape_env(), graph.guards_before)
    _thread.finished = graph
    return graph.result


def run_pass(original: Original, self: Any, *rest: Any, **more: Any) -> Any:
    """Wraps one pass. If it is in no key, what it changes in torch's tables must count as the job's doing."""
    is_in_a_key = not _thread.compiling if self.passname.startswith("post_grad") else graphs.is_tracing_proven()
    if is_in_a_key or self.passname not in compiles.CUSTOM_PASSES:
        return original(self, *rest, **more)
    with ADAPTER.guard():
        compiles.look_again()
    result = original(self, *rest, **more)
    with ADAPTER.guard():
        modules.refresh(by_torch=False)
    return result


def run_passes(original: Original, gm: Any, *rest: Any, **more: Any) -> None:
    """Wraps the last passes over a graph or over one inside it. After those of the whole, it makes the lookup."""
    original(gm, *rest, **more)
    if (graph := _thread.compiling) and graph.module is gm:
        with ADAPTER.guard():
            _look_up(graph)
        if graph.is_hit:
            raise _Hit


def make_pickler(original: Original, self: Any, *rest: Any, **more: Any) -> None:
    """Wraps the making of a key's pickler. A key that torch alone also makes is left as it is, for Mega-Cache."""
    ranks.pickle_meshes_alike(original, self, *rest, **more)
    if compiles.is_after_its_passes():
        # Its own pickle names the first module that has imported torch, which may be the script.
        self.dispatch_table[torch.memory_format] = lambda each: (str, (str(each),))


def load_hit(original: Original, graph: Any, *rest: Any, **more: Any) -> Any:
    """Wraps the loading of a CompiledFxGraph. That binds its kernels to this process, and the job may yet save them."""
    unbound = bundle = graph._triton_bundle
    with ADAPTER.guard():
        if _thread.compiling and bundle:
            first_node.move_here(bundle.static_autotuners)
            unbound = copy.deepcopy(bundle)
    loaded = original(graph, *rest, **more)
    graph._triton_bundle = unbound
    return loaded


def set_bundle(original: Original, self: Any, triton_bundle: Any) -> None:
    """Wraps the last step of a graph's compile. A hit keeps the kernels that it came with, and a miss is saved."""
    graph, _thread.finished = _thread.finished, None
    if not (graph and graph.result is self and graph.is_hit):
        original(self, triton_bundle)
    with ADAPTER.guard():
        if graph and graph.result is self and graph.key and not (graph.is_hit or ADAPTER.is_closed):
            self._time_taken_ns = time.time_ns() - graph.started_ns
            # A hit adds these to its process's counters, which have those of the passes already.
            self.counter_deltas = _counters() - graph.counters
            with _apart_from_mega_cache():
                _cache()._save_graph(graph.key, self, graph.inputs, True, None)


def _is_ours(gm: Any) -> bool:
    """Whether a graph is to be looked up after its passes."""
    module, config = sys.modules["torch._inductor.compile_fx"], torch._inductor.config
    has_unproven_passes = graphs.has_stepped_down(gm) and any(getattr(config, each) for each in compiles.CUSTOM_PASSES)
    if ADAPTER.is_closed or not (has_unproven_passes or setting("_functorch.config.bundled_autograd_cache")):
        return False
    # Torch's own conditions for a lookup.
    kinds = (device.type for device in module.get_all_devices(gm))
    wrappers = (module.get_wrapper_codegen_for_device(kind, config.cpp_wrapper, config.fx_wrapper) for kind in kinds)
    is_cacheable = all(each.supports_caching for each in wrappers if each) and not module.V.aot_compilation
    return is_cacheable and config.fx_graph_cache and not is_caching_disabled() and is_compiled_here()


def _look_up(graph: _Graph) -> None:
    if not (found := _key_of(graph)) or ADAPTER.is_closed:
        return
    graph.key, lines = found
    graph.guards_before = len(_cache()._get_shape_env().guards)
    constants = torch._inductor.output_code.CompiledFxGraphConstantsWithGm(graph.module)
    is_backward = graph.options.get("is_backward", False)
    with _apart_from_mega_cache():
        graph.result, _ = _cache().load_with_key(graph.key, lines, graph.inputs, True, None, is_backward, constants)
    # After a fault of the adapter's, torch has looked in its own folder, where nothing is proven.
    graph.is_hit = graph.result is not None and not ADAPTER.is_closed
    graph.counters, graph.started_ns = _counters().copy(), time.time_ns()


@passed_on
def _key_of(graph: _Graph) -> tuple[str, list[str]] | None:
    """Returns torch's key and its lines, and announces the lookup. If there is none, the graph counts as retraced."""
    # Torch alone must never find it, under the key of a graph that has yet to have its passes.
    options = graph.options | {"is_after_its_passes": True}
    try:
        nodes.check_calls_are_named(graph.module)
        # Torch's key has the text that was last written, and a pass may have edited a graph since.
        for part in graph.module.modules():
            if isinstance(part, torch.fx.GraphModule):
                torch.fx.GraphModule.recompile(part)
        with compiles.after_its_passes():
            return _cache().prepare_key(graph.module, graph.inputs, options, graph.inputs_to_check, False)[0]  # type: ignore[no-any-return]
    except Uncacheable as reason:
        doubt = reason
    # Torch pickles the graph, and does not expect all that a pass can put there.
    except Exception as error:
        doubt = Uncacheable(f"torch can make no key of what its passes leave ({type(error).__name__})")
    FxLookup("", [], is_backward=options.get("is_backward", False)).step_down(doubt)
    return None


def _apart_from_mega_cache() -> Any:
    """Keeps a graph out of the job's Mega-Cache file, since torch alone would never ask for it."""
    return torch.compiler._cache.CacheArtifactManager.with_fresh_cache()


def _cache() -> Any:
    return torch._inductor.codecache.FxGraphCache


def _counters() -> Any:
    return torch._dynamo.utils.counters["inductor"]

"""Follows Inductor's benchmarks: a run's summary counts their time, and a rehearsal takes none."""

from collections.abc import Callable
from typing import Any

from kernelcache.integrations.inductor import comparing, rehearsal
from kernelcache.integrations.inductor.torch_state import ADAPTER, setting
from kernelcache.support.rehearsal import card


def benchmark(original: Callable[..., Any], self: Any, /, *rest: Any, **more: Any) -> Any:
    """Wraps the timing of one function."""
    if not card():
        with ADAPTER.timing():
            return original(self, *rest, **more)
    # All choices tie, so the first wins in every rehearsal, and the same kernels are compiled.
    rehearsal.note_timing()
    (rest[0] if rest else more["_callable"])()
    count = len(more.get("quantiles") or ())
    return [1.0] * max(count, 1) if count > 1 or more.get("return_mode") == "all" else 1.0


def tune_kernels(original: Callable[..., None], self: Any) -> None:
    """Wraps the tuning of a graph's kernels under `autotune_at_compile_time`, which `standalone_compile` sets.

    A wrapper in Python has been written by then, and tunes at its first call whatever has not been. So these timings do
    not decide its code, and a rehearsal leaves them to the first real node.
    """
    if setting("_inductor.virtualized.V").graph.cpp_wrapper or type(self).__name__ != "PythonWrapperCodegen":
        original(self)
    elif not card():
        with comparing.timings_left_out():
            original(self)
        # Torch would bundle only the winners' cubins, and another node loads a kernel only if it has them all.
        if winners := setting("_inductor.triton_bundler.TritonBundler._winners"):
            winners.clear()

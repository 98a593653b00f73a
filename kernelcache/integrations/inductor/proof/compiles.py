"""Follows Inductor's compiles from start to end, to tell what torch changes in itself from what the job changes."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kernelcache.integrations.inductor import rehearsal, workers
from kernelcache.integrations.inductor.proof import modules, ownership
from kernelcache.integrations.inductor.torch_state import ADAPTER, prepare_for_the_gpu, setting

# Inductor's settings for passes over a graph's nodes. It reads none of them once it has begun to lower the graph.
CUSTOM_PASSES = (
    *("pre_grad_custom_pass", "joint_custom_pre_pass", "joint_custom_post_pass"),
    *("post_grad_custom_pre_pass", "post_grad_custom_post_pass"),
)


class Compile:
    """One call of `compile_fx`, or the compile of a backward graph that was put off until it was needed."""

    def __init__(self, given: dict[str, object] | None) -> None:
        # The job's own stages and tables, if it has passed any. None where `compile_fx` was not called.
        self.given = given
        self.runs_foreign_code = ownership.foreign_code_in((given or {}).get("inner_compile")) is not None
        # Called as it ends.
        self.at_end: list[Callable[[], None]] = []


class _Thread(threading.local):
    compile: Compile | None = None
    is_after_its_passes = False


_thread = _Thread()


def current() -> Compile | None:
    """Returns the compile that this thread is in."""
    return _thread.compile


def is_after_its_passes() -> bool:
    """Whether the graph that is being looked up has been through all of its passes."""
    return _thread.is_after_its_passes


@contextmanager
def after_its_passes() -> Iterator[None]:
    """Goes round the making of such a graph's key and proof. It hides the passes, whose work is in the graph."""
    _thread.is_after_its_passes = True
    try:
        with setting("_inductor.config").patch(dict.fromkeys(CUSTOM_PASSES)):
            yield
    finally:
        _thread.is_after_its_passes = False


def look_again() -> None:
    """Brings what is known of torch's modules up to date."""
    modules.refresh(by_torch=bool(_thread.compile and not _thread.compile.runs_foreign_code))


def compile_whole(original: Callable[..., Any], model_: Any, example_inputs_: Any, *rest: Any, **more: Any) -> Any:
    """Wraps `compile_fx`, which traces a graph with AOTAutograd and compiles the results."""
    given = dict(zip(("inner_compile", "config_patches", "decompositions"), rest)) | more
    stages = {name: given[name] for name in ("inner_compile", "decompositions") if given.get(name) is not None}
    # Torch passes its own, wrapped, when it calls itself.
    if "inner_compile" in stages and _is_the_default(stages["inner_compile"]):
        del stages["inner_compile"]
    with _under_way(stages):
        return original(model_, example_inputs_, *rest, **more)


def compile_one(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Wraps `_compile_fx_inner`, which compiles one traced graph."""
    # Some graphs get here with no lookup, as those of AOTInductor do.
    with ADAPTER.guard():
        workers.start()
    if _thread.compile:
        return original(*arguments, **options)
    with _under_way(None):
        return original(*arguments, **options)


@contextmanager
def _under_way(given: dict[str, object] | None) -> Iterator[None]:
    outer, compile = _thread.compile, Compile(given)
    with ADAPTER.guard():
        if not outer:
            prepare_for_the_gpu()
            look_again()
    _thread.compile = compile
    try:
        with ADAPTER.scope(), rehearsal.watching():
            yield
    finally:
        try:
            with ADAPTER.guard():
                for callback in compile.at_end:
                    callback()
                if not outer:
                    look_again()
        finally:
            _thread.compile = outer


def _is_the_default(stage: Any) -> bool:
    default = sys.modules["torch._inductor.compile_fx"].compile_fx_inner
    while stage is not default and ownership.foreign_code_in(stage) is None and hasattr(stage, "__wrapped__"):
        stage = stage.__wrapped__
    return stage is default

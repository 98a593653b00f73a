"""Keeps torch.compile from tracing into a jitted function, so that a call of one is a plain graph break."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# No call can come from torch.compile until this module has been imported.
MODULE = "torch._dynamo"
_marked: list[Callable[..., Any]] = []
_disabled: list[Callable[..., Any]] = []


def breaks_graph(method: F) -> F:
    """Marks a method as `torch.compiler.disable` does, which cannot be called without importing torch.

    Dynamo then ends its graph at the call. It still looks into the method afterwards, so that must go on to `unseen`.
    """
    vars(method).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="kc.jit runs kernels of its own")
    _marked.append(method)
    return method


def is_tracing() -> bool:
    """Whether Dynamo is reading this code, and not Python running it."""
    return MODULE in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def unseen(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with Dynamo turned off. Dynamo must have been imported."""
    if not _disabled:
        sys.modules["torch"].compiler.disable(_set_up)()
    return _disabled[0](function, args)


def _set_up() -> None:
    # All jitted functions share these frames. Dynamo would compile them for each kind of call, and then warn.
    for function in (*_marked, unseen):
        sys.modules[MODULE].eval_frame.skip_code(function.__code__)
    _disabled.append(sys.modules["torch"].compiler.disable(_call))


def _call(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return function(*args)

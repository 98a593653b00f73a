"""Keeps torch.compile from tracing into a jitted function, so that a call of one is a plain graph break."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# No call can come from torch.compile until this module has been imported.
MODULE = "torch._dynamo"
_disabled: list[Callable[..., Any]] = []


def breaks_graph(method: F) -> F:
    """Marks a method as `torch.compiler.disable` does, which cannot be called without importing torch.

    Dynamo then ends its graph at the call. It still looks into the method afterwards, so that must go on to `unseen`.
    """
    vars(method).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="kc.jit runs kernels of its own")
    return method


def unseen(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with Dynamo turned off, if it is loaded."""
    if MODULE not in sys.modules:
        return function(*args)
    if not _disabled:
        _disabled.append(sys.modules["torch"].compiler.disable(_call))
    return _disabled[0](function, args)


def _call(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return function(*args)

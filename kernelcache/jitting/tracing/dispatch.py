"""How NumPy and CuPy hand their calls to traced values. Importing this defines the methods that they look for."""

import sys
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import advice, elementwise, reductions
from kernelcache.jitting.tracing.dtypes import supported
from kernelcache.jitting.tracing.nodes import Graph, Node
from kernelcache.jitting.tracing.operands import as_node
from kernelcache.jitting.tracing.ops import COMPARISONS, OPS
from kernelcache.jitting.tracing.tracer import FUNCTIONS, Traced, call_function, computed, on_host, operand

_REDUCE = {
    np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min",
    np.logical_or: "any", np.logical_and: "all",
}  # fmt: skip


def call_ufunc(
    graph: Graph,
    ufunc: np.ufunc,
    /,
    *inputs: Any,
    out: Any = None,
    dtype: Any = None,
    casting: Any = "same_kind",
    **options: Any,
) -> Any:
    """Traces a ufunc call. A plain call on numbers alone goes to the host program."""
    name = ufunc.__name__
    for option in options:
        raise TraceError(f"{name} cannot be traced with {option}=; {advice.instead_of(option, 'leave it out')}")
    operands = tuple(map(operand, repeat(graph), inputs))
    if out is None and dtype is None and ufunc.nout == 1 and Node not in map(type, operands):
        return on_host(graph, ufunc, *inputs)
    graph.note_place(2)
    if ufunc is np.matmul and dtype is None:
        node = reductions.matmul(graph, *[as_node(graph, each) for each in operands])
    elif ufunc is np.divmod and out is None and dtype is None:
        return tuple(call_ufunc(graph, each, *inputs) for each in (np.floor_divide, np.remainder))
    elif _ufunc_named(name) is ufunc:
        node = elementwise.apply(graph, ufunc, *operands, dtype=None if dtype is None else supported(dtype))
    else:
        raise TraceError(f"the ufunc {name} cannot be traced; {advice.instead_of(name)}")
    return computed(graph, node, out, casting)


def _ufunc_named(name: str) -> Any:
    if name not in OPS:
        return None
    return getattr(np, name, None) or getattr(sys.modules.get("scipy.special"), name, None)


@cache
def _ufunc_like(kernel: Any) -> np.ufunc:
    """Returns the NumPy ufunc for a CuPy kernel. It matches by identity, as a user's kernel can have any name."""
    for name in OPS:
        if getattr(sys.modules["cupy"], name, None) is kernel and isinstance(ufunc := getattr(np, name), np.ufunc):
            return ufunc
    raise TraceError(f"the CuPy kernel {kernel.name} cannot be traced; {advice.REWRITE}")


def _array_ufunc(self: Traced, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    if method == "reduce" and ufunc in _REDUCE:
        return call_function(_REDUCE[ufunc], *inputs, **{"axis": 0, **options})
    if f"ufunc.{method}" in FUNCTIONS:
        return call_function(f"ufunc.{method}", ufunc, *inputs, **options)
    if method != "__call__":
        raise TraceError(f"np.{ufunc.__name__}.{method} cannot be traced; {advice.instead_of(method)}")
    first = inputs[0]
    if ufunc.__name__ in COMPARISONS and type(first) is np.ndarray and not first.shape:
        # A NumPy scalar on the left of a comparison arrives as an array.
        inputs = (first[()], *inputs[1:])
    return call_ufunc(self.graph, ufunc, *inputs, **options)


def _array_function(self: Traced, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    name, module = function.__name__, function.__module__
    owner, listed = (np.linalg, f"linalg.{name}") if module == "numpy.linalg" else (np, name)
    if listed not in FUNCTIONS or getattr(owner, name, None) is not function:
        raise TraceError(f"{module}.{name} cannot be traced; {advice.instead_of(name)}")
    return call_function(listed, *args, **kwargs)


def _array_namespace(self: Traced, *, api_version: str | None = None) -> Any:
    """Returns NumPy's namespace, in which the functions that make new arrays make traced ones."""
    return call_function(".__array_namespace__")


def _cupy_kernel(self: Traced, kernel: Any, /, *inputs: Any, **options: Any) -> Any:
    if kernel.name == "cupy_where":
        return call_function("where", *inputs, **options)
    ufunc = _ufunc_like(kernel)
    if len(inputs) > ufunc.nin:
        inputs, options["out"] = inputs[: ufunc.nin], inputs[ufunc.nin :]
    return call_ufunc(self.graph, ufunc, *inputs, **options)


for _name, _method in {
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__array_namespace__": _array_namespace,
    "__cupy_override_elementwise_kernel__": _cupy_kernel,
}.items():
    setattr(Traced, _name, _method)

"""Python's operators on traced arrays and numbers. Importing this defines them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelcache.jitting.tracing.dispatch import call_ufunc
from kernelcache.jitting.tracing.dtypes import BOOL
from kernelcache.jitting.tracing.tracer import TracedArray, TracedNumber, on_host

_BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide,
    "mod": np.remainder, "pow": np.power, "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_ONE_SIDED = {
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal,
    "ne": np.not_equal, "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
}  # fmt: skip


def _array_operator(ufunc: np.ufunc, *, reflected: bool = False, in_place: bool = False) -> Callable[..., Any]:
    def method(self: TracedArray, *others: Any) -> Any:
        if ufunc is np.power and self.dtype == BOOL and not (reflected or self.is_scalar) and _is_two(others[0]):
            # `**` takes NumPy's short cut to square, whose result for bools is narrower.
            return call_ufunc(self.graph, np.square, self, out=self if in_place else None)
        if in_place and self.origin and self.read_only:
            return _update_origin(ufunc, self, others[0])
        inputs = (*others, self) if reflected else (self, *others)
        return call_ufunc(self.graph, ufunc, *inputs, out=self if in_place and not self.is_scalar else None)

    return method


def _update_origin(ufunc: np.ufunc, row: TracedArray, other: Any) -> TracedArray:
    """Traces `row += other` for a copy that stands for NumPy's view, as `x[i]` does for a traced `i`."""
    assert row.origin
    array, subscript = row.origin
    updated = array[subscript].copy()
    array[subscript] = call_ufunc(row.graph, ufunc, updated, other, out=updated)
    row.node = array[subscript].node
    return row


def _is_two(value: Any) -> bool:
    return type(value) is int and value == 2


def _number_operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *others: Any) -> Any:
        if others and isinstance(others[0], TracedArray):
            return NotImplemented
        return on_host(self.graph, function, *((*others, self) if reflected else (self, *others)))

    return method


def _define_operators() -> None:
    for name, ufunc in (_BINARY | _ONE_SIDED).items():
        function = getattr(operator, f"__{name}__")
        setattr(TracedArray, f"__{name}__", _array_operator(ufunc))
        setattr(TracedNumber, f"__{name}__", _number_operator(function))
        if name in _BINARY:
            setattr(TracedArray, f"__r{name}__", _array_operator(ufunc, reflected=True))
            setattr(TracedArray, f"__i{name}__", _array_operator(ufunc, in_place=True))
            setattr(TracedNumber, f"__r{name}__", _number_operator(function, reflected=True))


_define_operators()

"""What a traced function holds in place of its arrays and numbers.

`operators` gives these classes Python's operators, and `dispatch` the methods by which NumPy and CuPy hand them calls.
"""

import dis
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing import advice, blame, views
from kernelcache.jitting.tracing.dtypes import DType, is_ml_scalar, supported
from kernelcache.jitting.tracing.nodes import Graph, Node, Shape, active_graph, tracing
from kernelcache.jitting.tracing.operands import NUMBER_TYPES, Number, Operand, compute, literal

# NumPy's functions by name, and the function behind each array method. `functions` fills them in.
FUNCTIONS: dict[str, Callable[..., Any]] = {}
METHODS: dict[str, str] = {}

_BASIC_ITEMS = frozenset({int, slice, type(None), type(Ellipsis)})
_INTO_PLAIN_ARRAY = (
    "a traced value is not known until the kernel runs, so it cannot go into a plain array, nor index one; make that "
    "array with like=, as in np.zeros(shape, like=x) or np.array([a, b], like=x), or freeze it with kc.constant(...)"
)


class _UnknownAttribute(TraceError, AttributeError):
    """Raised for a private attribute, or one that the real value lacks too.

    As an AttributeError, it suits `hasattr`.
    """


def _attribute_error(name: str, real_type: type, what: str) -> TraceError:
    """Makes the error for an attribute that cannot be traced.

    If the real value has that public attribute, the error is not an AttributeError: `hasattr` would say no, and the
    function would take another branch.
    """
    kind = TraceError if hasattr(real_type, name) and not name.startswith("_") else _UnknownAttribute
    return kind(f".{name} of {what} cannot be traced; {advice.instead_of(name)}")


class Traced:
    """The base of traced arrays and numbers. It refuses to give a value."""

    __slots__ = ("graph",)
    graph: Graph
    _advice = ""

    def __bool__(self) -> bool:
        raise TraceError(
            f"a function cannot branch on a traced value; use np.where, np.minimum or np.maximum{self._advice}"
        )

    def _has_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise blame.NoValue(
            "a traced value is not known until the kernel runs, so it cannot become a Python number; use operators "
            f"and np.* functions on it (np.sqrt, not math.sqrt; np.astype(rate, x.dtype), not float(rate) or "
            f"x.dtype.type(rate)){self._advice}"
        )

    def _has_no_element(self) -> NoReturn:
        """Refuses `float(x)`, which NumPy also asks for in `plain[0] = x`."""
        caller = sys._getframe(1)
        if dis.opname[caller.f_code.co_code[caller.f_lasti]] in ("STORE_SUBSCR", "STORE_SLICE"):
            raise blame.NoValue(_INTO_PLAIN_ARRAY)
        self._has_no_value()

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise blame.NoValue(_INTO_PLAIN_ARRAY)

    def __index__(self) -> NoReturn:
        raise blame.NoValue(
            "a traced value is not known until the kernel runs, so it cannot be a size, an axis, a slice bound or an "
            f"index into a list; index an array with it, as in x[start + np.arange(length, like=x)]{self._advice}"
        )

    __float__ = __int__ = _has_no_element
    __complex__ = __round__ = _has_no_value
    __hash__ = None  # type: ignore[assignment]

    def __format__(self, specification: str) -> str:
        return self._has_no_value() if specification else repr(self)

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self


class TracedNumber(Traced):
    """A Python or NumPy number that depends on the arguments. Python computes it at each call."""

    __slots__ = ("number",)
    _advice = ", or, if it has only a few values, name the argument in static="

    def __init__(self, graph: Graph, number: Number) -> None:
        self.graph = graph
        self.number = number

    def __repr__(self) -> str:
        self.graph.has_seen_stand_in = True
        return f"TracedNumber({type(self.number.example).__name__})"

    # A scalar type such as `x.dtype.type` asks for an array after it is refused a number.
    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise blame.NoValue(f"{_INTO_PLAIN_ARRAY}; in place of x.dtype.type(rate), write np.astype(rate, x.dtype)")

    # Its text could become a dict key or a name.
    __str__ = __format__ = Traced._has_no_value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The real number's type, so that `isinstance` treats this as that number."""
        return type(self.number.example)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape", "ndim", "size") and isinstance(self.number.example, np.generic):
            return getattr(self.number.example, name)
        if name == "astype":
            return lambda dtype, **_: on_host(self.graph, supported(dtype).type, self)
        raise _attribute_error(name, type(self.number.example), "a number")


class TracedArray(Traced):
    """A stand-in for an array, which records each operation on it in the graph."""

    __slots__ = ("is_scalar", "is_tuple", "node", "origin", "read_only")
    # As for every NumPy array, since one trace serves every device.
    device = "cpu"

    def __init__(self, graph: Graph, node: Node, *, is_scalar: bool = False, read_only: str = "") -> None:
        self.graph = graph
        self.node = node
        # NumPy would hold an immutable scalar here, not a 0-d array.
        self.is_scalar = is_scalar
        # It is a frozen tuple, which as a subscript has an item for each axis.
        self.is_tuple = False
        # What it is, if it may not be written.
        self.read_only = read_only
        # The array and the subscript that it was gathered with, if it was.
        self.origin: tuple[TracedArray, Any] | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`np.ndarray` or the NumPy scalar type, so that `isinstance` treats this as the real value."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.node.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self.node.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The size of all elements, in bytes."""
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        """A view with the axes reversed."""
        return call_function("transpose", self)

    @property
    def mT(self) -> Any:
        """A view with the last two axes swapped."""
        return call_function("swapaxes", self, -1, -2)

    def __repr__(self) -> str:
        return f"TracedArray(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator["TracedArray"]:
        return (self[position] for position in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise _attribute_error(name, np.ndarray, "an array")
        if name in ("reshape", "transpose"):
            # As methods, these two also take the items of their tuple one by one.
            return lambda *args, **kwargs: call_function(name, self, *(args if len(args) < 2 else [args]), **kwargs)
        return lambda *args, **kwargs: call_function(METHODS[name], self, *args, **kwargs)

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def __getitem__(self, subscript: Any) -> "TracedArray":
        self.graph.check_active()
        items = subscript if isinstance(subscript, tuple) else (subscript,)
        if not is_basic(items):
            gathered: TracedArray = call_function(".__getitem__", self, subscript)
            return gathered
        self.graph.note_place(1)
        node = views.index(self.graph, self.node, views.basic_index(self.shape, subscript))
        if node.shape or any(item is Ellipsis for item in items):
            view = self.view_as(node)
            view.is_scalar = False
            return view
        return computed(self.graph, self.graph.add("cast", (node,), (), node.dtype))

    def __setitem__(self, subscript: Any, value: Any) -> None:
        self.graph.check_active()
        if not is_basic(subscript if isinstance(subscript, tuple) else (subscript,)):
            call_function(".__setitem__", self, subscript, value)
            return
        self.graph.note_place(1)
        items = views.basic_index(self.shape, subscript)
        source = self.to_store(value)
        # `x[i] += y` has already written through the view, and ends by assigning that view to itself.
        if not (
            isinstance(source, Node) and source.op == "index" and (source.inputs[0], source.attr) == (self.node, items)
        ):
            views.assign(self.graph, views.index(self.graph, self.writable(), items), source)

    def to_store(self, value: Any) -> Operand:
        """Converts a value that is to be written into this array. The items of a list take this array's dtype."""
        is_list = type(value) in (list, tuple)
        return operand(self.graph, call_function("asarray", value, self.dtype) if is_list else value)

    def view_as(self, node: Node) -> "TracedArray":
        """Wraps `node`, a view of this array, and keeps it read-only if this is. A scalar is copied, as in NumPy."""
        if self.is_scalar:
            node = self.graph.add("cast", (node,), node.shape, node.dtype)
        return TracedArray(self.graph, node, is_scalar=self.is_scalar and not node.shape, read_only=self.read_only)

    def writable(self) -> Node:
        """Returns the node to write to, or raises TraceError if this is read-only or a scalar."""
        if self.read_only or self.is_scalar:
            what = self.read_only or "a scalar"
            raise TraceError(f"{what} cannot be written to; {advice.instead_of_writing(what)}")
        return self.node


def is_basic(items: tuple[Any, ...]) -> bool:
    """Whether the items of a subscript are all fixed integers, slices, None or `...`, which give a view."""
    return all(type(item) in _BASIC_ITEMS or _is_fixed_integer(item) for item in items)


def _is_fixed_integer(item: Any) -> bool:
    kind = type(item)
    return (
        hasattr(kind, "__index__") and not issubclass(kind, Traced | bool | np.bool_) and not getattr(item, "shape", ())
    )


def operand(graph: Graph, value: Any) -> Operand:
    """Converts a traced value or a plain number to an operand. Raises TraceError for anything else."""
    if type(value) is TracedArray and value.graph is tracing.graph:
        return value.node
    if isinstance(value, (TracedArray, TracedNumber)):
        value.graph.check_active()
        return value.node if isinstance(value, TracedArray) else value.number
    if isinstance(value, NUMBER_TYPES) or is_ml_scalar(value):
        return literal(graph, value)
    if isinstance(value, list | tuple):
        raise TraceError(f"a {type(value).__name__} cannot be an operand; make it an array with np.array(..., like=x)")
    if hasattr(value, "shape"):
        raise TraceError(
            f"this {type(value).__name__} is neither an argument nor a kc.constant (it has shape {value.shape} "
            f"and dtype {getattr(value, 'dtype', 'unknown')}); {advice.FOR_A_PLAIN_ARRAY}"
        )
    raise TraceError(f"a {type(value).__name__} cannot be used in a kernel; use arrays and real numbers")


def computed(graph: Graph, node: Node, out: Any = None, casting: Any = "same_kind") -> TracedArray:
    """Wraps a result as NumPy returns it: as a new array, as a scalar if it has no axes, or stored in `out`."""
    if isinstance(out, tuple):
        (out,) = out
    if out is None:
        return TracedArray(graph, node, is_scalar=not node.shape)
    if not isinstance(out, TracedArray):
        operand(graph, out)
        raise TraceError("out= must be an array")
    out.graph.check_active()
    if not np.can_cast(node.dtype, out.dtype, casting) or len(node.shape) > out.ndim:
        raise TraceError(
            f"a {node.dtype} result of shape {node.shape} cannot be stored in place in a {out.dtype} array "
            f"of shape {out.shape}; convert it with .astype first, or make a new array (x = x + y)"
        )
    views.assign(graph, out.writable(), node)
    return out


def on_host(graph: Graph, function: Callable[..., Any], *values: Any) -> TracedNumber:
    """Records `function` of these numbers in the host program, so that Python computes it and no kernel does."""
    numbers = [each for value in values if isinstance(each := operand(graph, value), Number)]
    return TracedNumber(graph, compute(graph, function, *numbers))


def call_function(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Traces a call of `FUNCTIONS[name]`. Arguments that it does not take raise TraceError."""
    graph = active_graph()
    graph.note_place(2)
    was_in_function, graph.in_function = graph.in_function, True
    try:
        return FUNCTIONS[name](*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:
            fault = str(error).partition(") ")[2]
            instead = advice.instead_of(fault.rpartition(" ")[2].strip("'"), advice.WITHOUT_THE_ARGUMENT)
            raise TraceError(f"{name} cannot be traced with these arguments: {fault}; {instead}") from None
        raise
    finally:
        graph.in_function = was_in_function

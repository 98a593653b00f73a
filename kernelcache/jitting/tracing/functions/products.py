"""Products and sums over named axes: `einsum`, and the functions that are special cases of it."""

import math
import string
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from kernelcache.errors import TraceError
from kernelcache.jitting.tracing.dispatch import call_ufunc
from kernelcache.jitting.tracing.dtypes import FLOAT32, DType, is_narrow, supported
from kernelcache.jitting.tracing.functions.basic import as_array
from kernelcache.jitting.tracing.functions.creation import from_nested
from kernelcache.jitting.tracing.functions.subscripts import diagonal
from kernelcache.jitting.tracing.operands import as_node
from kernelcache.jitting.tracing.tracer import TracedArray, computed
from kernelcache.jitting.tracing.views import private_reshape

# The name of each axis: a letter, or for one that `...` stands for, its distance from the last of those.
Labels = list[Hashable]


class Term(NamedTuple):
    """An array with a label for each axis."""

    array: Any
    labels: Labels

    def arranged(self, *groups: Labels) -> Any:
        """Returns the array with one axis for each group of labels. A label that it lacks counts as size 1."""
        sizes = dict(zip(self.labels, self.array.shape))
        order = [self.labels.index(label) for group in groups for label in group if label in sizes]
        shape = tuple([math.prod([sizes.get(label, 1) for label in group]) for group in groups])
        return _reshaped(self.array.transpose(order), shape)

    def summed_to(self, kept: Collection[Hashable]) -> "Term":
        """Sums over the axes whose labels are not kept."""
        axes = tuple([axis for axis, label in enumerate(self.labels) if label not in kept])
        if not axes:
            return self
        total = self.array.sum(None if len(axes) == len(self.labels) else axes, self.array.dtype)
        return Term(total, [label for label in self.labels if label in kept])


def _reshaped(array: Any, shape: Sequence[int]) -> Any:
    return TracedArray(array.graph, private_reshape(array.graph, array.node, tuple(shape)))


def _contract(terms: list[Term], output: Labels, dtype: DType) -> Any:
    """Multiplies the terms, and sums over every label that is not in `output`. The result is a new array.

    The order of the products depends on the labels alone, so that other sizes need no other kernels.
    """
    sizes: dict[Hashable, int] = {}
    for array, labels in terms:
        for label, size in zip(labels, array.shape):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise TraceError(f"axes of sizes {sizes[label]} and {size} are paired, but must be of one size")
    # Without its axes of size 1, no term needs broadcasting.
    pending = [
        Term(
            array.astype(dtype, copy=False).squeeze(), [label for label, size in zip(labels, array.shape) if size != 1]
        )
        for array, labels in terms
    ]
    result = pending.pop(0)
    while pending:
        linked = (at for at, term in enumerate(pending) if not set(term.labels).isdisjoint(result.labels))
        other = pending.pop(next(linked, 0))
        result = _product(result, other, {*output, *[label for term in pending for label in term.labels]})
    result = result.summed_to(output)
    array = result.arranged(*[[label] for label in output])
    return array if len(terms) > 1 and result.labels == [each for each in output if each in sizes] else array.copy()


def _product(left: Term, right: Term, kept: set[Hashable]) -> Term:
    """Multiplies two terms and sums over what is not kept: as matrices if both have axes of their own."""
    left, right = left.summed_to({*kept, *right.labels}), right.summed_to({*kept, *left.labels})
    shared = [label for label in left.labels if label in right.labels]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (left, right))
    batch, inner = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    dtype, labels = left.array.dtype, batch + rows + columns
    if rows and columns and inner:
        leading = [batch] if batch else []
        product = left.arranged(*leading, rows, inner) @ right.arranged(*leading, inner, columns)
        sizes = dict(zip(left.labels + right.labels, left.array.shape + right.array.shape))
        return Term(_reshaped(product.astype(dtype, copy=False), [sizes[label] for label in labels]), labels)
    working = FLOAT32 if is_narrow(dtype) else dtype
    first, second = (term.arranged(*[[label] for label in labels + inner]) for term in (left, right))
    total = Term(np.multiply(first, second, dtype=working), labels + inner).summed_to(labels)
    return Term(total.array.astype(dtype, copy=False), labels)


def _labels(text: str, unnamed: int) -> Labels:
    """Parses one operand's subscripts, in which `...` stands for that many axes."""
    before, dots, after = text.partition("...")
    if not set(before + after) <= set(string.ascii_letters):
        raise TraceError(f"einsum's subscripts are letters and at most one '...', which {text!r} is not")
    return [*before, *(range(unnamed - 1, -1, -1) if dots else ()), *after]


def _without_repeats(term: Term) -> Term:
    """Takes the diagonal of any two axes that have one label."""
    array, labels = term
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            if array.shape[first] != array.shape[second]:
                raise TraceError(f"the two axes {label!r} of shape {array.shape} must be of one size")
            array = diagonal(array, 0, first, second)
            labels = [*[each for axis, each in enumerate(labels) if axis not in (first, second)], label]
    return Term(array, labels)


def _einsum(subscripts: Any, /, *operands: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    if type(subscripts) is not str:
        raise TraceError("einsum cannot be traced with lists of axes; write its subscripts as a string, as 'ij,jk->ik'")
    inputs, arrow, wanted = subscripts.replace(" ", "").partition("->")
    arrays, texts = list(map(from_nested, operands)), inputs.split(",")
    terms = [Term(each, _labels(text, each.ndim - len(text) + 3)) for each, text in zip(arrays, texts)]
    if len(texts) != len(arrays) or any(array.ndim != len(labels) for array, labels in terms):
        raise TraceError(f"{subscripts!r} does not fit arrays of shapes {', '.join(str(a.shape) for a in arrays)}")
    counts = Counter([label for term in terms for label in term.labels])
    unnamed = [label for label in counts if type(label) is int]
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in counts if type(label) is str and counts[label] == 1))
    output = _labels(wanted, len(unnamed))
    if len(set(output)) < len(output) or not set(unnamed) <= set(output) <= counts.keys():
        raise TraceError(f"the output of {subscripts!r} must name axes of the inputs, each once, and keep any '...'")
    terms = list(map(_without_repeats, terms))
    graph = arrays[0].graph
    if len(terms) == 1 and out is None and output and len(output) == len(terms[0].labels):
        return terms[0].array.transpose([terms[0].labels.index(label) for label in output])
    dtype = supported(np.result_type(*[array.dtype for array in arrays]) if dtype is None else dtype)
    node = _contract(terms, output, dtype).node
    return computed(graph, graph.add("unordered", (node,), node.shape, node.dtype), out, "safe")


def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = from_nested(a), from_nested(b)
    ours, theirs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    ours, theirs = normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if [a.shape[axis] for axis in ours] != [b.shape[axis] for axis in theirs]:
        raise TraceError(f"axes {ours} of shape {a.shape} and {theirs} of {b.shape} must have the same sizes")
    left: Labels = list(range(a.ndim))
    right: Labels = [ours[theirs.index(axis)] if axis in theirs else a.ndim + axis for axis in range(b.ndim)]
    output = [label for label in left + right if label not in ours]
    return _contract([Term(a, left), Term(b, right)], output, supported(np.result_type(a.dtype, b.dtype)))


def _dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = as_array(a), as_array(b)
    if a.ndim > 1 and b.ndim > 2:
        product = _tensordot(a, b, (-1, -2))
    else:
        product = (np.matmul if a.ndim and b.ndim else np.multiply)(a, b)
    # Unlike `@`, it gives bfloat16 for bfloat16.
    return computed(a.graph, as_node(a.graph, product.node, np.result_type(a.dtype, b.dtype)), out)


def _inner(a: Any, b: Any, /) -> Any:
    a, b = as_array(a), as_array(b)
    return computed(a.graph, _tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0).node)


def _each_with_each(ufunc: np.ufunc, a: Any, b: Any, /, **options: Any) -> Any:
    """Traces `ufunc.outer`."""
    a, b = from_nested(a), from_nested(b)
    return call_ufunc(a.graph, ufunc, _reshaped(a, a.shape + (1,) * b.ndim), b, **options)


def _flat(a: Any) -> Any:
    array = from_nested(a)
    return _reshaped(array, (array.size,))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "einsum": _einsum,
    "tensordot": _tensordot,
    "dot": _dot,
    "inner": _inner,
    "vdot": lambda a, b, /: _dot(_flat(a), _flat(b)),
    "outer": lambda a, b, out=None: _each_with_each(np.multiply, _flat(a), _flat(b), out=out),
    "ufunc.outer": _each_with_each,
}

"""What to write in place of each NumPy function, method or argument that cannot be traced."""

_OUTSIDE = "call it outside the jitted function, and pass its result in"
REWRITE = f"write it with the np.* functions that docs/jit.md lists, or {_OUTSIDE}"
KEEP_THE_SHAPE = "keep the shape with np.where(mask, x, 0), and reduce that if need be"
WITHOUT_THE_ARGUMENT = f"leave it out if the result does not need it, and otherwise {REWRITE}"
FOR_A_PLAIN_ARRAY = (
    "if it comes from np.zeros, ones, empty, full, arange, eye, identity, tri or array, add like=, as in "
    "np.zeros(shape, like=x); for np.linspace, write x.__array_namespace__().linspace; any other, such as that of "
    "np.mgrid or np.triu_indices, pass as an argument, or freeze with kc.constant(...) inside the function; "
    'for an array of self, put @kc.jit above the method, with no static="self"'
)

# The copies that stand for views of NumPy's. Advice to copy one would lose an update that is meant for its array.
TRACED_ROW = "`x[i]` with a traced `i`"
DIAGONAL = "a diagonal"
_TO_WRITE_THROUGH = {
    TRACED_ROW: "to change x, index it in one step: x[i, j] = y or x[i, j] += y, not x[i][j]",
    DIAGONAL: "to change x, write i = np.arange(n, like=x), and then x[i, i] = y or x[i, i] += y",
}

_BY_NAMES = {
    "nonzero flatnonzero argwhere extract compress": f"its size depends on the values, so {KEEP_THE_SHAPE}",
    "unique unique_values unique_counts trim_zeros": f"its size depends on the values, so {_OUTSIDE}",
    "sort argsort partition argpartition lexsort median percentile quantile": (
        f"use max, min, argmax or argmin for an extreme, or {_OUTSIDE}"
    ),
    "bincount histogram reduceat": "add into np.zeros(n, like=x) with np.add.at",
    "searchsorted digitize": "count the edges below each value: (edges < x[..., None]).sum(-1)",
    "nansum nanmean nanmax nanmin nanstd nanvar nanprod": "replace the NaNs with np.where(np.isnan(x), ...) first",
    "select piecewise choose": "nest calls of np.where",
    "copyto put putmask place": "assign with x[indices] = y, or x[...] = np.where(mask, y, x)",
    "insert delete block dstack": "join slices with np.concatenate",
    "fill_diagonal": "write i = np.arange(n, like=x), and then x[i, i] = y",
    "apply_along_axis apply_over_axes vectorize": "write the function for whole arrays, with axis=",
    "convolve correlate sliding_window_view": "add up shifted slices, or index with an array of the windows' positions",
    "average": "write (x * weights).sum(axis) / weights.sum(axis)",
    "cumulative_sum cumulative_prod": "use np.cumsum or np.cumprod",
    "vector_norm matrix_norm": "use np.linalg.norm",
    "ptp": "write x.max(axis) - x.min(axis)",
    "isclose allclose array_equal": "compare with operators, as in (abs(a - b) <= tolerance).all()",
    "meshgrid ix_ broadcast_arrays": "broadcast with x[:, None] and y[None, :], or np.broadcast_to",
    "cov corrcoef": "subtract the means, and multiply with @",
    "kron cross vecdot matvec vecmat multi_dot matrix_power": "write it with @ or np.einsum",
    "item tolist tobytes": "return the array, and convert it outside the jitted function",
    "view": "use .astype to convert values, or .reshape for another shape",
    "flat": "use .ravel()",
    "real imag conj": "leave it out, as no traced array is complex",
    "flags strides": "if a cupy.* call wants it, write np.* instead",
    "where": "select with np.where(mask, ...) before or after the call",
    "r_": "use np.hstack or np.concatenate",
    "c_": "use np.column_stack",
    "mgrid ogrid": "broadcast np.arange(n, like=x), and name any argument that gives a size in static=",
    "prepend append": "join it on with np.concatenate first",
    "reflect_type": (
        "leave it out for 'even'; for 'odd', pad one axis at a time, by less than its size, with "
        "2 * np.pad(x, widths, 'edge') - np.pad(x, widths, 'reflect')"
    ),
    "correction": "write ddof=",
    "initial": "combine the result with that value afterwards",
}
_ADVICE = {name: text for names, text in _BY_NAMES.items() for name in names.split()}


def instead_of(name: str, otherwise: str = REWRITE) -> str:
    """Returns something that works in place of the function, method or keyword with this name."""
    return _ADVICE.get(name, otherwise)


def instead_of_writing(what: str) -> str:
    """Returns something that works in place of a write to this kind of read-only array."""
    return _TO_WRITE_THROUGH.get(what, "copy it first")

"""What to write in place of each NumPy function, method or argument that cannot be traced."""

_OUTSIDE = "call it outside the jitted function, and pass its result in"
REWRITE = f"write it with the np.* functions that docs/tracing.md lists, or {_OUTSIDE}"
KEEP_THE_SHAPE = "keep the shape with np.where(mask, x, 0), and reduce that if need be"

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
    "initial": "combine the result with that value afterwards",
}
_ADVICE = {name: text for names, text in _BY_NAMES.items() for name in names.split()}


def instead_of(name: str, otherwise: str = REWRITE) -> str:
    """Returns something that works in place of the function, method or keyword with this name."""
    return _ADVICE.get(name, otherwise)

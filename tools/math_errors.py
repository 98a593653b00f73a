"""The largest error of each math function that the CPU back end has of its own, in units in the last place.

It takes every float32, against float64; and for float64, samples of every exponent, against long double.
"""

import argparse

import numpy as np
import scipy.special

import kernelcache as kc

# As docs/tracing.md states them.
BOUNDS = {
    ("exp", "float32"): 1.5,
    ("log", "float32"): 1.5,
    ("tanh", "float32"): 3.0,
    ("erf", "float32"): 1.5,
    ("exp", "float64"): 1.5,
    ("log", "float64"): 1.5,
    ("tanh", "float64"): 3.0,
}
_CHUNK = 1 << 16


def inputs(dtype, stride):
    """The special values and their neighbours, then one float32 in `stride`, or a tenth as many float64s."""
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5**0.5, 1, 2**0.5, 4, 20, limits.max, np.inf, np.nan]
    # Where exp overflows, turns subnormal, and rounds to 0.
    sizes += [np.log(limits.max), -np.log(limits.tiny), np.log(2) - np.log(limits.smallest_subnormal)]
    edges = np.array(sizes, dtype)
    edges = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)])
    yield np.concatenate([edges, -edges])
    generator = np.random.default_rng(0)
    for start in range(0, 1 << 32, _CHUNK * stride * (1 if dtype == "float32" else 40)):
        if dtype == "float32":
            yield np.arange(start, min(start + _CHUNK * stride, 1 << 32), stride).astype(np.uint32).view(dtype)
        else:
            count = _CHUNK // 4
            yield generator.integers(0, 1 << 64, count, np.uint64).view(dtype)
            yield generator.uniform(-750, 750, count)
            yield generator.uniform(-1, 1, count) * 2.0 ** generator.integers(-8, 6, count)
            yield 1 + generator.uniform(-1, 1, count) * 2.0 ** generator.integers(-50, 0, count)


def worst_error(name, dtype, stride, target="cpu"):
    """Infinite if a NaN, an infinity or the sign of a zero is wrong."""
    function = getattr(np, name, None) or getattr(scipy.special, name)
    executables, limits, worst = {}, np.finfo(dtype), 0.5
    with np.errstate(all="ignore"):
        for x in inputs(dtype, stride):
            if x.shape not in executables:
                executables[x.shape] = kc.jit(function).compile(x, target=target)
            ours = executables[x.shape](x)
            exact = function(x.astype(np.float64 if dtype == "float32" else np.longdouble))
            rounded = exact.astype(dtype)
            differs = (ours != rounded) | (np.signbit(ours) != np.signbit(rounded))
            differs &= ~(np.isnan(ours) & np.isnan(rounded))
            ours, exact, rounded = ours[differs], exact[differs], rounded[differs]
            if not np.isfinite([ours, rounded]).all() or (np.signbit(ours) != np.signbit(rounded)).any():
                return np.inf
            exponent = np.frexp(np.maximum(abs(exact), limits.tiny))[1]
            errors = np.ldexp(abs(ours - exact), limits.nmant + 1 - exponent)
            worst = max(worst, float(errors.max(initial=0)))
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    for (name, dtype), bound in BOUNDS.items():
        print(
            f"{name} {dtype}: {worst_error(name, dtype, options.stride, options.target):.2f} (bound {bound})",
            flush=True,
        )

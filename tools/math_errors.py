"""The largest error of each math function that the CPU back end has of its own, in units in the last place.

It takes every float32, against float64; and for float64, samples of every exponent, against long double. For `power`
each of those is a base, with an exponent that is drawn so that the results cover the whole range.
"""

import argparse

import numpy as np
import scipy.special

import kernelcache as kc

# As docs/jit.md states them.
BOUNDS = {
    (name, dtype): 3.0 if name == "tanh" else 1.0 if name == "power" else 1.5
    for name in ("exp", "expm1", "log", "log1p", "power", "sin", "cos", "tanh", "erf")
    for dtype in ("float32", "float64")
    if (name, dtype) != ("erf", "float64")
}
_CHUNK = 1 << 16


def inputs(dtype, stride):
    """The special values and their neighbours, then one float32 in `stride`, or a tenth as many float64s."""
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5**0.5, 1, 2**0.5, 4, 20, limits.max, np.inf, np.nan]
    # Where exp overflows, turns subnormal, and rounds to 0.
    sizes += [np.log(limits.max), -np.log(limits.tiny), np.log(2) - np.log(limits.smallest_subnormal)]
    # Where sin and cos turn to the C library, and angles beside a multiple of pi / 2.
    sizes += [2**17, 2**36, *np.pi / 2 * np.arange(1, 200)]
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
            yield np.pi / 2 * np.rint(2 ** generator.uniform(0, 37, count))


def operands(name, dtype, stride):
    """The arguments of each call. `power` has each special base with each special exponent, and then drawn ones."""
    limits, generator = np.finfo(dtype), np.random.default_rng(1)
    if name != "power":
        yield from zip(inputs(dtype, stride))
        return
    sizes = [0, limits.smallest_subnormal, 0.5, 1, 1 + limits.eps, 2, 3, 2.5, 1 / limits.eps + 1, limits.max, np.inf]
    special = np.array([*sizes, np.nan], dtype)
    yield np.meshgrid(*[np.concatenate([special, -special])] * 2)
    for x in inputs(dtype, stride):
        y = generator.uniform(limits.minexp - limits.nmant - 2, limits.maxexp + 1, x.size) / np.log2(abs(x))
        yield x, np.where(x < 0, np.rint(y), y).astype(dtype)


def worst_error(name, dtype, stride, target="cpu"):
    """Infinite if a NaN, an infinity or the sign of a zero is wrong."""
    function = getattr(np, name, None) or getattr(scipy.special, name)
    executables, limits, worst = {}, np.finfo(dtype), 0.5
    with np.errstate(all="ignore"):
        for given in operands(name, dtype, stride):
            if (shape := given[0].shape) not in executables:
                executables[shape] = kc.jit(function).compile(*given, target=target)
            ours = executables[shape](*given)
            exact = function(*[each.astype(np.float64 if dtype == "float32" else np.longdouble) for each in given])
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
    parser.add_argument("names", nargs="*", metavar="FUNCTION", help="all by default")
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()
    for (name, dtype), bound in BOUNDS.items():
        if options.names and name not in options.names:
            continue
        print(
            f"{name} {dtype}: {worst_error(name, dtype, options.stride, options.target):.2f} (bound {bound})",
            flush=True,
        )

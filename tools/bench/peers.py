"""The four kernels as each peer's documentation says to write and cache them.

They are the demo's, but are not imported from it, so that every version of kernelcache is given the same work.
"""

import math
import os

import numpy as np

NAMES = ("bias_gelu", "softmax", "layernorm", "adam")


def bias_gelu(x, bias):
    """The demo's has h**3, which would double NumPy's time."""
    h = x + bias
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))


def softmax(x):
    exps = np.exp(x - x.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)


def layernorm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def adam(p, g, m, v, rate, step):
    m[...] = 0.9 * m + 0.1 * g
    v[...] = 0.999 * v + 0.001 * g * g
    p -= rate * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return p


REFERENCE = dict(zip(NAMES, (bias_gelu, softmax, layernorm, adam)))

# Each takes two arrays: the first from 0.1 to 8, and the second from -3 to 3.
MATH = {
    "sin": lambda x, y: np.sin(x),
    "cos": lambda x, y: np.cos(x),
    "power": lambda x, y: x**y,
    "power of a number": lambda x, y: x**1.7,
    "log1p": lambda x, y: np.log1p(x),
    "expm1": lambda x, y: np.expm1(y),
    "sum": lambda x, y: x.sum(),
}


def arguments(rows, columns):
    """For each kernel, arrays of its own."""
    generator = np.random.default_rng(0)

    def normal(*shape):
        return generator.standard_normal(shape or (rows, columns), np.float32)

    return {
        "bias_gelu": [normal(), normal(columns)],
        "softmax": [normal()],
        "layernorm": [normal(), normal(columns), normal(columns)],
        "adam": [normal(), normal(), normal(), 1 + normal() ** 2, 1e-3, 3],
    }


class NumPy:
    """A peer makes functions, places their arguments, and turns a call into one that is finished when it returns."""

    def function(self, name):
        return REFERENCE[name]

    def place(self, array):
        return array.copy()

    def finished(self, name, function, given):
        return lambda: function(*given)


class Kernelcache(NumPy):
    """`jit` is looked up before any clock starts, as that is when a lazy version imports its tracer."""

    def __init__(self):
        import kernelcache

        self.jit = kernelcache.jit

    def function(self, name):
        return self.jit(REFERENCE[name])


class Jax:
    """Arrays are on its device, and its back end is up, before any clock starts. Adam donates what it updates."""

    def __init__(self):
        import jax

        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_compilation_cache_dir", os.environ["BENCH_FOLDER"] + "/jax")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
        self.jax = jax

    def function(self, name):
        jax, jnp = self.jax, self.jax.numpy

        def bias_gelu(x, bias):
            return jax.nn.gelu(x + bias, approximate=True)

        def layernorm(x, gain, bias):
            return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias

        def adam(p, g, m, v, rate, step):
            m = 0.9 * m + 0.1 * g
            v = 0.999 * v + 0.001 * g * g
            return p - rate * (m / (1 - 0.9**step)) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8), m, v

        if name == "adam":
            return jax.jit(adam, donate_argnums=(0, 2, 3))
        return jax.jit({"bias_gelu": bias_gelu, "softmax": jax.nn.softmax, "layernorm": layernorm}[name])

    def place(self, array):
        return self.jax.device_put(array.copy()).block_until_ready()

    def finished(self, name, function, given):
        def update():
            given[0], given[2], given[3] = function(*given)
            return given[0].block_until_ready()

        return update if name == "adam" else lambda: function(*given).block_until_ready()


class Numba(NumPy):
    def __init__(self):
        os.environ["NUMBA_CACHE_DIR"] = os.environ["BENCH_FOLDER"] + "/numba"
        import numba

        self.njit = numba.njit

    def function(self, name):
        return self.njit(cache=True)(globals()[f"_{name}_in_loops"])


def _bias_gelu_in_loops(x, bias):
    y = np.empty_like(x)
    for row in range(x.shape[0]):
        for column in range(x.shape[1]):
            h = x[row, column] + bias[column]
            inner = np.float32(0.7978845608) * (h + np.float32(0.044715) * h * h * h)
            y[row, column] = np.float32(0.5) * h * (np.float32(1) + math.tanh(inner))
    return y


def _softmax_in_loops(x):
    y = np.empty_like(x)
    for row in range(x.shape[0]):
        largest, total = x[row].max(), 0.0
        for column in range(x.shape[1]):
            y[row, column] = math.exp(x[row, column] - largest)
            total += y[row, column]
        for column in range(x.shape[1]):
            y[row, column] /= total
    return y


def _layernorm_in_loops(x, gain, bias):
    y = np.empty_like(x)
    for row in range(x.shape[0]):
        mean, deviation = x[row].mean(), math.sqrt(x[row].var() + 1e-5)
        for column in range(x.shape[1]):
            y[row, column] = (x[row, column] - mean) / deviation * gain[column] + bias[column]
    return y


def _adam_in_loops(p, g, m, v, rate, step):
    first, second = 1 - 0.9**step, 1 - 0.999**step
    for row in range(p.shape[0]):
        for column in range(p.shape[1]):
            at = row, column
            m[at] = 0.9 * m[at] + 0.1 * g[at]
            v[at] = 0.999 * v[at] + 0.001 * g[at] * g[at]
            p[at] -= rate * (m[at] / first) / (math.sqrt(v[at] / second) + 1e-8)
    return p


PEERS = {"kernelcache": Kernelcache, "JAX": Jax, "Numba": Numba, "NumPy": NumPy}

"""Runs a function jitted on one back end and plainly on NumPy, and compares the two."""

import warnings

import msgpack
import numpy as np

import kernelcache as kc
from kernelcache.jitting.planning.memory import Buffer, Frame
from kernelcache.jitting.planning.packing import pack_plan, unpack_plan
from kernelcache.jitting.planning.plan import Launch, Matmul, make_plan
from kernelcache.jitting.tracing.dtypes import kind_of, supported
from kernelcache.jitting.tracing.trees import is_array, map_leaves

# For results that may differ in their last places: math functions, and sums in another order.
TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 4e-6, "float64": 1e-14}


def random(*shape, dtype="float32", seed=0):
    generator = np.random.default_rng([seed, *shape])
    dtype = supported(dtype)
    if kind_of(dtype) == "f":
        return np.asarray(generator.standard_normal(shape), dtype)
    return np.asarray(generator.integers(-9, 10, shape) if dtype != "bool" else generator.random(shape) < 0.5).astype(
        dtype
    )


def leaves(tree):
    found = []
    map_leaves(tree, lambda leaf, path: found.append((path, leaf)), "result")
    return found


def assert_same(ours, theirs, exact, label="", slack=1):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
    tolerance = TOLERANCES.get(theirs.dtype.name, 0) * slack
    if theirs.dtype.name == "bfloat16":
        ours, theirs = ours.astype("float32"), theirs.astype("float32")
    if exact or not tolerance:
        np.testing.assert_array_equal(ours, theirs, err_msg=label)
    else:
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=label)


def assert_survives_packing(jitted):
    """Every plan that a test makes would come back the same, had it been remembered."""

    def plain(value):
        if isinstance(value, Buffer):
            return value.index, value.shape, value.dtype.char, value.name, value.escapes
        if isinstance(value, Frame):
            return plain(value.buffer), value.offset, value.strides, value.is_cut, value.indexed_axes
        if isinstance(value, Launch | Matmul):
            value = value._replace(tasks=())
        return (type(value), *map(plain, value)) if isinstance(value, tuple | list) else value

    for executable in map(jitted._executables.get, jitted._executables):
        graph = executable._trace.graph
        plan = make_plan(graph, executable._strides)
        packed = msgpack.unpackb(msgpack.packb(pack_plan(plan)), use_list=False)
        assert plain(unpack_plan(packed, graph)) == plain(plan) == plain(executable._plan)


class Backend:
    def __init__(self, to_device, to_host):
        self.to_device, self.to_host = to_device, to_host

    def put(self, tree):
        return map_leaves(tree, lambda leaf, _: self.to_device(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf)

    def get(self, tree):
        return map_leaves(tree, lambda leaf, _: self.to_host(leaf) if is_array(leaf) else leaf)

    def check(self, function, *args, exact=False, slack=1, views=None, launches=None, **options):
        """Compares the results, and the arguments afterwards. `views` makes the real arguments from `args`."""
        views = views or (lambda *arrays: arrays)
        ours, theirs = self.put(args), Backend(np.copy, np.asarray).put(args)
        with warnings.catch_warnings(action="ignore"):
            expected = function(*views(*theirs))
        jitted = kc.jit(function, **options)
        result = jitted(*views(*ours))
        assert map_leaves(result, lambda *_: None) == map_leaves(expected, lambda *_: None)
        for (path, got), (_, wanted) in zip(leaves(self.get((result, ours))), leaves((expected, theirs))):
            assert_same(got, wanted, exact, path, slack)
        assert_survives_packing(jitted)
        if launches is not None:
            assert jitted.compile(*views(*ours)).launch_count == launches
        return self.get(result)

"""A jitted function goes to a worker process wherever its plain function would."""

import copy
import pickle

import numpy as np
import pytest

import kernelcache as kc
from tests.processes import run

pytestmark = [pytest.mark.interpreter, pytest.mark.usefixtures("unoptimized")]


def total(x, axis):
    return x.sum(axis)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_function_that_is_jitted_under_another_name_keeps_its_options(protocol):
    fast = kc.jit(total, static=iter(["axis"]), device="CPU")
    loaded = pickle.loads(pickle.dumps(fast, protocol))
    assert loaded(np.ones((2, 3)), 1).tolist() == [3, 3]
    assert loaded._parameters.device == "cpu"
    assert copy.copy(fast) is copy.deepcopy(fast) is fast


def test_functions_of_a_script_reach_joblibs_and_multiprocessings_workers():
    code = """
    import multiprocessing, pickle
    import joblib

    SCALE = 3

    @kc.jit(static="n")
    def power(x, n=2, *, shift=0):
        return SCALE + shift if n == 0 else x * power(x, n - 1, shift=shift)

    class Model:
        @kc.jit(static="self")
        def forward(self, x):
            return power(x) + 1

    def plain(x):
        return x - 1

    fast, x = kc.jit(plain), np.full(1, 2)
    functions = [power, Model().forward, fast, kc.jit(power), kc.jit(lambda x: x * SCALE)]
    assert all(pickle.loads(pickle.dumps(power, protocol)) is power for protocol in range(6))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        by_name = [pool.apply(function, (x,)) for function in functions[:4]]
    by_value = joblib.Parallel(2)(joblib.delayed(function)(x) for function in functions)
    print(json.dumps([np.concatenate(each).tolist() for each in (by_name, by_value)]))
    """
    assert run(code)[0] == [[12, 13, 1, 12], [12, 13, 1, 12, 6]]

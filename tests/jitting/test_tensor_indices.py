"""An index out of range in a torch tensor raises IndexError on every device."""

import numpy as np
import pytest

import kernelcache as kc
from tests.jitting.test_tensors import device, gpus, real_gpu, tensor  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_bad_index_raises_before_anything_is_written(device):  # noqa: F811
    @kc.jit
    def step(table, ids):
        table[ids] += 1
        return table[ids]

    table = tensor(np.array([10, 20, 30]), device)
    for bad in (3, 100, -100):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 3"):
            step(table, tensor(np.array([0, bad]), device))
        result = step(table, tensor(np.array([0, -1]), device))
    assert (result.tolist(), table.tolist()) == ([13, 33], [13, 20, 33])

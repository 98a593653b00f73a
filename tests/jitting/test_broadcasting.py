"""The tracer broadcasts shapes as NumPy does."""

import itertools

import numpy as np
import pytest

import kernelcache as kc
from kernelcache.jitting.tracing.operands import broadcast_shapes

SHAPES = [shape for rank in range(3) for shape in itertools.product((0, 1, 2, 3), repeat=rank)]


def test_every_three_small_shapes_broadcast_as_in_numpy():
    for shapes in itertools.product(SHAPES, repeat=3):
        try:
            expected = np.broadcast_shapes(*shapes)
        except ValueError:
            with pytest.raises(kc.TraceError, match="cannot be broadcast"):
                broadcast_shapes(*shapes)
        else:
            assert broadcast_shapes(*shapes) == expected

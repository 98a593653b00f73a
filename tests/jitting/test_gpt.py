"""examples/train_gpt.py, which uses `kc.jit` as a model does."""

import sys

import numpy as np
import pytest

import kernelcache as kc
from examples import train_gpt
from kernelcache.jitting.tracing.trees import map_leaves
from tests.processes import ROOT

pytestmark = pytest.mark.usefixtures("unoptimized")

SMALL = train_gpt.parse_options(["--steps=4", "--batch=3", "--length=8", "--width=16", "--vocabulary=20"])


def test_its_gradients_are_those_of_its_loss():
    params = train_gpt.initial_params(SMALL, lambda array: array.astype("float64") * 3)
    batch = *next(train_gpt.batches(SMALL)), SMALL.heads
    loss, grads = train_gpt.loss_and_gradients(params, *batch)
    for p, g in zip(train_gpt.leaves(params), train_gpt.leaves(grads), strict=True):
        nudge = 1e-7 * np.random.default_rng(0).standard_normal(p.shape)
        p += nudge
        assert train_gpt.loss_and_gradients(params, *batch)[0] - loss == pytest.approx((g * nudge).sum(), 1e-2, 1e-12)
        p -= nudge


@pytest.mark.slow
def test_one_tiny_step_prewarms_every_kernel_at_gpt2s_size(tmp_path):
    """It shares the other tests' kernels, but only the bundle serves the full size."""
    kc.prewarm("sm_90", [sys.executable, ROOT / "examples/train_gpt.py", "--tiny"], output=tmp_path / "gpt.kcb")
    tiny = train_gpt.initial_params(train_gpt.parse_options(["--tiny"]), np.asarray)
    # Every size in the tiny model is another, so each can be swapped for the full one.
    sizes = {3: 1024, 4: 768, 12: 3 * 768, 16: 4 * 768, 5: 50257}
    params = map_leaves(tiny, lambda p, _: kc.Spec([sizes[size] for size in p.shape], p.dtype))
    moments, tokens = [(p, p) for p in train_gpt.leaves(params)], kc.Spec((8, 1024), "int64")
    strict = kc.Cache(tmp_path / "empty", bundles=tmp_path / "gpt.kcb", strict=True)
    step = kc.jit(train_gpt.train_step, cache=strict, static="heads")
    assert step.compile(params, moments, tokens, tokens, 1e-4, 1000, 12, target="sm_90").cache_hit


@pytest.mark.slow
def test_its_losses_match_numpys(backend):
    step = kc.jit(train_gpt.train_step, static="heads")
    ours = [loss for loss, _ in train_gpt.train(lambda *args: backend.get(step(*args)), SMALL, backend.put)]
    np.testing.assert_allclose(ours, [loss for loss, _ in train_gpt.train(train_gpt.train_step, SMALL)], rtol=1e-5)
    assert ours[-1] < ours[0]

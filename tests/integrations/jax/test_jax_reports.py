"""What runs and prewarms say of a JAX job."""

import dataclasses

import pytest

from kernelcache.storage.bundle import Bundle
from tests.artifacts import write_bundle
from tests.nodes import FreshNode, script

pytestmark = pytest.mark.slow

JOB = """
import sys, jax, numpy as np

@jax.jit
def step(x):
    for _ in range(50):
        x = jax.numpy.tanh(x @ x)
    return x

step(np.ones((4, 4), sys.argv[1]))
"""


def test_a_changed_dtype_is_the_cause_and_tracing_is_timed(tmp_path):
    first, second = (FreshNode(tmp_path / name, script(tmp_path, JOB), remote=tmp_path / "remote") for name in "ab")
    first.run("float32")
    report = second.run_reported("float16")[1]
    assert all(word in report["cause"] for word in ("arguments", "f32", "f16", "jit_step"))
    assert {"tracing", "compiling"} <= report["spent"].keys()
    assert "jaxlib" in report["versions"]


def test_a_bundle_from_another_jaxlib_does_not_pass_for_warm(tmp_path, folder, cli):
    node, new, old = FreshNode(tmp_path / "node", script(tmp_path, JOB)), tmp_path / "new.kcb", tmp_path / "old.kcb"
    node.kernelcache("run", "--record", new, "--", node.python, node.script, "float32")
    entries = [record.entry for record in Bundle(new).records()]
    write_bundle(
        old,
        [dataclasses.replace(each, key=dataclasses.replace(each.key, toolchain="jaxlib 0.4.1")) for each in entries],
    )
    words = "prewarm", "--target", entries[0].target, "--require-warm", "--from"
    assert "0 left out" in cli(*words, new)
    assert "jaxlib 0.4.1 built it" in cli(*words, old, status=1)

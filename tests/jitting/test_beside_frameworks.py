"""`kc.jit` in a process that has loaded a framework, which brings threads and native libraries of its own."""

from importlib.util import find_spec

import pytest

from tests.processes import require, run

pytestmark = pytest.mark.slow

# Each makes `x`, a NumPy view of one of the framework's arrays, and `expected`, the framework's softmax of it.
FRAMEWORKS = {
    "torch": """
import torch
tensor = torch.linspace(-3, 3, 60).reshape(4, 15)
x, expected = tensor.numpy(), torch.softmax(tensor, -1).numpy()
""",
    "jax": """
import jax
array = jax.numpy.linspace(-3, 3, 60).reshape(4, 15)
x, expected = np.asarray(array), np.asarray(jax.nn.softmax(array))
""",
}
JOB = """
@kc.jit
def softmax(x):
    exps = np.exp(x - x.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)

np.testing.assert_allclose(softmax(x), expected, rtol=1e-5)
softmax.compile(x, target="sm_90")
print(json.dumps({"compiles": kc.stats().compiles, "disk_hits": kc.stats().disk_hits}))
"""


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_kernel_agrees_with_the_framework_and_hits_in_the_next_process(folder, framework):
    require(find_spec(framework), f"{framework} is missing; `make test-frameworks` installs it")
    cold, warm = (run(FRAMEWORKS[framework] + JOB, env={"JAX_PLATFORMS": "cpu"})[0] for _ in range(2))
    assert cold == {"compiles": 2, "disk_hits": 0}
    assert warm == {"compiles": 0, "disk_hits": 2}

"""Unchanged jobs on a fresh node, through a folder remote and in strict mode."""

import pytest

from tests.nodes import FreshNode
from tests.processes import ROOT

pytestmark = pytest.mark.slow

CUPY_JOB = """
import hashlib
import cupy_modules

cupy_modules.replace_the_gpu()
for name, module in cupy_modules.raw_modules().items():
    # The others have many more instances of their templates, and take most of the time.
    if len(module.name_expressions or ()) < 20:
        print(name, hashlib.sha256(cupy_modules.compile_module(module).cubin).hexdigest())
"""
TORCH_JOB = """
import torch
import torch._inductor.config

torch._inductor.config.strict_static_cuda_launcher = True
step = torch.compile(lambda x: torch.softmax(x.sin() * 2, -1))
print(round(step(torch.ones(64, 256, device="cuda")).sum().item()))
"""


def cold_then_warm(tmp_path, *files, arguments=()):
    """Returns the output of both nodes, and how many kernels the job has."""
    first = FreshNode(tmp_path / "first", *files, remote=tmp_path / "remote")
    second = FreshNode(tmp_path / "second node", *files, remote=tmp_path / "remote", strict=True)
    outputs = [node.run(*arguments) for node in (first, second)]
    cold, warm = first.stats(), second.stats()
    assert (cold["bypassed"], cold["errors"]) == (0, 0)
    assert warm.items() >= {"compiles": 0, "misses": 0, "bypassed": 0, "errors": 0}.items()
    assert warm["remote_hits"] == cold["compiles"]
    return *outputs, cold["compiles"]


def test_the_training_example(tmp_path):
    cold, warm, kernels = cold_then_warm(tmp_path, ROOT / "examples/train_mlp.py", arguments=("--steps", "3"))
    assert kernels == 7
    assert cold.splitlines()[:-1] == warm.splitlines()[:-1]


def test_the_modules_of_cupyx_scipy(tmp_path):
    (tmp_path / "job.py").write_text(CUPY_JOB)
    cold, warm, kernels = cold_then_warm(tmp_path, tmp_path / "job.py", ROOT / "tools/cupy_modules.py")
    # There are more where cuBLAS is installed.
    assert kernels >= 7
    assert cold == warm


@pytest.mark.gpu
def test_torch_compile_keeps_its_static_launcher_on_a_gpu(cupy_on_gpu, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "job.py").write_text(TORCH_JOB)
    cold, warm, kernels = cold_then_warm(tmp_path, tmp_path / "job.py")
    assert cold == warm == "64\n"
    assert kernels > 0

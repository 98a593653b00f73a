"""Helion kernels and small searches, which know nothing of kernelcache."""

import ast
import os
import tempfile
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

import helion
import helion.language as hl
import torch
from helion.autotuner import benchmark_provider
from stopwatch import watched

os.environ["HELION_AUTOTUNER"] = "RandomSearch"
# A simulated card computes nothing, and these searches are too small for other processes to pay.
SETTINGS = {
    "autotune_accuracy_check": False,
    "autotune_benchmark_subprocess": False,
    "autotune_precompile": None,
    "autotune_progress_bar": False,
    # Each node draws other configs, but the same ones in each run of a test.
    "autotune_random_seed": int(os.environ.get("_KERNELCACHE_STAND_IN_NOISE", "0")),
}
if "_KERNELCACHE_STAND_IN_NAME" in os.environ:
    # No setting turns this comparison of two configs' outputs off.
    benchmark_provider.relative_l2_disagreement = lambda *_: None
LISTED = [helion.Config(block_sizes=[16, width]) for width in (16, 32, 64)]


def activation(values):
    return torch.relu(values)


def allocate(x):
    return torch.empty_like(x)


def activate(x):
    out = allocate(x)
    for tile in hl.tile(x.size()):
        out[tile] = activation(x[tile])
    return out


def matrix(offset=0):
    return torch.randn(64 * 64 + offset, device="cuda")[offset:].view(64, 64)


def tune(function=activate, arguments=None, *, force=False, count=2, folder=None, **settings):
    """Tunes and launches a kernel, as a new process would. Helion's own folder is empty unless it is given."""
    os.environ["HELION_CACHE_DIR"] = folder or tempfile.mkdtemp()
    kernel, arguments = helion.kernel(function, **SETTINGS | settings), arguments or (matrix(),)
    result = watched(lambda: kernel.autotune(arguments, force=force, count=count).config)
    kernel(*arguments)
    return result


def tune_vllms():
    """Tunes one of vLLM's kernels. Its text is taken from its file, as importing vLLM would take most of the job."""
    text = Path(find_spec("vllm").origin).with_name("kernels").joinpath("helion/ops/silu_mul_fp8.py").read_text()
    (function,) = [each for each in ast.parse(text).body if getattr(each, "name", "") == "silu_mul_fp8"]
    imports = "import torch\nimport helion.language as hl\n"
    Path(__file__).with_name("vllms.py").write_text(imports + ast.get_source_segment(text, function))
    invalidate_caches()
    arguments = torch.randn(16, 256, device="cuda", dtype=torch.bfloat16), torch.ones(1, device="cuda")
    return tune(import_module("vllms").silu_mul_fp8, arguments, static_shapes=False)

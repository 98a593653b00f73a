"""FlashAttention-4 and quack, called on CUDA tensors: rehearsed with no GPU, and then on a node that has the card."""

import json
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernelcache.support.gpu_profile import read_profile
from tests.integrations.stand_in.cuda_nodes import profile_of, require_cuda_torch, simulated
from tests.nodes import FreshNode, script
from tests.processes import require

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

JOB = Path(__file__).with_name("attention_job.py")
# It imports the DSL before torch, launches without tvm-ffi, and asks what the card can hold.
OTHER_CALLS = """
import cutlass, torch, quack
from cutlass import cute

@cute.kernel
def fill_kernel(x: cute.Tensor):
    x[0] = 1.0

@cute.jit
def fill(x: cute.Tensor):
    fill_kernel(x).launch(grid=(1, 1, 1), block=(1, 1, 1))

x = torch.zeros(8, 256, device="cuda")
fill(cute.runtime.from_dlpack(x))
cutlass.utils.HardwareInfo().get_max_active_clusters(2)
quack.softmax(x)
"""
TUNED = """
import torch
from quack.rmsnorm import rmsnorm_fwd_tuned as tuned

prune = tuned.early_config_prune
tuned.early_config_prune = lambda *arguments, **options: prune(*arguments, **options)[:2]
tuned(*(torch.empty(size, dtype=torch.bfloat16, device="cuda") for size in ((64, 1024), 1024, (64, 1024))))
"""


@pytest.fixture(autouse=True)
def libraries():
    require_cuda_torch()
    require(find_spec("quack") and find_spec("flash_attn"), "it needs quack and FlashAttention-4")


def prewarmed(node, target):
    bundle = node.root / "kernels.kcb"
    node.kernelcache("prewarm", "--target", target, "--require-warm", "-o", bundle, "--", node.python, node.script)
    return bundle


def names_by_outcome(report):
    names = {}
    for each in report["events"]:
        if each["origin"] == "cute":
            names.setdefault(each["outcome"], []).append(each["name"])
    return names


def test_a_rehearsed_bundle_serves_attention_and_a_norm(tmp_path):
    bundle = prewarmed(FreshNode(tmp_path / "ci", JOB), "H100")
    node = FreshNode(tmp_path / "node", JOB, strict=True)
    node.environment |= simulated(profile_of("H100"), 1, node.root) | {"KERNELCACHE_BUNDLES": str(bundle)}
    names = names_by_outcome(node.run_reported()[1])
    assert list(names) == ["hit"]
    assert all(kernel in " ".join(names["hit"]) for kernel in ("ForwardSm90", "BackwardSm90", "RMSNorm"))


def test_each_card_is_rehearsed_and_quacks_folder_is_left_alone(tmp_path):
    ci = FreshNode(tmp_path / "ci", script(tmp_path, OTHER_CALLS))
    rows = json.loads(ci.kernelcache("ls", "--json", "--bundle", prewarmed(ci, "A100,B200")))
    for kernel in ("fill", "HardwareInfo", "Softmax"):
        assert sorted(row["target"] for row in rows if kernel in row["name"]) == ["sm_100a", "sm_80"]
    assert not list(ci.root.glob("tmp/*/quack_cache/**/*.o"))


def test_a_recording_has_every_config_although_quack_has_tuned_before(tmp_path):
    node = FreshNode(tmp_path / "node", script(tmp_path, TUNED))
    node.environment |= simulated(profile_of("H100"), 1, node.root)
    # Its workers' socket needs a short path.
    short = tempfile.TemporaryDirectory()
    node.environment["TMPDIR"] = short.name
    node.run()
    assert list(node.root.glob("home/.quack/**/*.autotune.json"))
    node.kernelcache("run", "--record", bundle := tmp_path / "recorded.kcb", "--", node.python, node.script)
    rows = json.loads(node.kernelcache("ls", "--json", "--bundle", bundle))
    assert sum("RMSNorm" in row["name"] for row in rows) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["remote", "bundle"])
def test_cached_kernels_compute_what_torch_does(tmp_path, source):
    def run(node):
        output, report = node.run_reported("check")
        *of_attention, of_the_norm = json.loads(output.splitlines()[-1])
        # Attention is in bfloat16, and its results are up to about 5.
        assert all(each < 0.1 for each in of_attention)
        assert of_the_norm < 1e-3
        return list(names_by_outcome(report))

    first, second = (FreshNode(tmp_path / name, JOB, remote=tmp_path / "remote") for name in ("first", "second"))
    if source == "remote":
        assert run(first) == ["miss"]
    else:
        (card := tmp_path / "card.json").write_text(json.dumps(read_profile(0)._asdict()))
        first.environment["KERNELCACHE_REMOTE"] = ""
        second.environment["KERNELCACHE_BUNDLES"] = str(prewarmed(first, card))
    assert run(second) == ["hit"]

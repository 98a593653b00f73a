"""Whole training scripts under torch.compile, on fresh nodes."""

from importlib.util import find_spec

import pytest

from tests.nodes import FreshNode
from tests.processes import ROOT, require

pytestmark = pytest.mark.slow

SCRIPTS = {"torch": ROOT / "examples/train_torch.py", "transformers": ROOT / "tools/bench/jobs/train_llama.py"}
FUNCTIONS = {"torch": "Transformer.forward", "transformers": "LlamaForCausalLM.forward"}


def train_on_fresh_nodes(tmp_path, library, device):
    require(find_spec(library), f"{library} is missing; `make test-frameworks` installs it")
    script, remote, bundle = SCRIPTS[library], tmp_path / "remote", tmp_path / "job.kcb"
    arguments = ("--steps", "2", "--layers", "1", "--device", device)
    first = FreshNode(tmp_path / "first", script, remote=remote)
    cold = first.kernelcache("run", "--record", bundle, "--", first.python, first.script, *arguments)
    assert first.stats().items() >= {"bypassed": 0, "errors": 0}.items()
    listed = first.kernelcache("ls", "--json")
    assert all(f"{FUNCTIONS[library]} ({kind})" in listed for kind in ("forward", "backward", "autograd"))

    # One job shows each way to share.
    second = FreshNode(tmp_path / "second", script, strict=True)
    variable, place = ("KERNELCACHE_BUNDLES", bundle) if library == "torch" else ("KERNELCACHE_REMOTE", remote)
    second.environment[variable] = str(place)
    second.move_the_environment()
    builds = second.log_builds()
    assert second.run(*arguments).splitlines()[:-1] == cold.splitlines()[:-1]
    assert second.stats().items() >= {"compiles": 0, "misses": 0, "bypassed": 0, "errors": 0}.items()
    assert builds.read_text() == ""
    assert not list(second.root.rglob("tmp/**/*.gch"))


@pytest.mark.parametrize("library", SCRIPTS)
def test_a_fresh_node_builds_nothing_and_gets_the_same_losses(tmp_path, monkeypatch, library):
    if library == "transformers":
        # The other job has torch's probes of instruction sets, and vector code, which take long to build.
        monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
    train_on_fresh_nodes(tmp_path, library, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("library", SCRIPTS)
def test_so_does_one_with_a_gpu(cupy_on_gpu, tmp_path, library):
    pytest.importorskip(library)
    train_on_fresh_nodes(tmp_path, library, "cuda")

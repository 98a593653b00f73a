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
    script, bundle, arguments = SCRIPTS[library], tmp_path / "job.kcb", ("--steps", "2", "--device", device)
    first = FreshNode(tmp_path / "first", script, remote=tmp_path / "remote")
    cold = first.kernelcache("run", "--record", bundle, "--", first.python, first.script, *arguments)
    assert first.stats().items() >= {"bypassed": 0, "errors": 0}.items()
    for kind in ("forward", "backward", "autograd"):
        assert f"{FUNCTIONS[library]} ({kind})" in first.kernelcache("ls", "--json")

    through_remote = FreshNode(tmp_path / "second", script, remote=tmp_path / "remote", strict=True)
    through_remote.move_the_environment()
    through_bundle = FreshNode(tmp_path / "third", script, strict=True)
    through_bundle.environment["KERNELCACHE_BUNDLES"] = str(bundle)
    for node in (through_remote, through_bundle):
        builds = node.log_builds()
        losses = node.run(*arguments).splitlines()[:-1]
        assert losses == cold.splitlines()[:-1]
        assert node.stats().items() >= {"compiles": 0, "misses": 0, "bypassed": 0, "errors": 0}.items()
        assert builds.read_text() == ""
        assert not list(node.root.rglob("tmp/**/*.gch"))


@pytest.mark.parametrize("library", SCRIPTS)
def test_a_fresh_node_builds_nothing_and_gets_the_same_losses(tmp_path, library):
    train_on_fresh_nodes(tmp_path, library, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("library", SCRIPTS)
def test_so_does_one_with_a_gpu(cupy_on_gpu, tmp_path, library):
    pytest.importorskip(library)
    train_on_fresh_nodes(tmp_path, library, "cuda")

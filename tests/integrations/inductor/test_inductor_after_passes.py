"""Graphs that are looked up after their passes: those of passes that cannot be proven, and bundled ones."""

import pytest

from tests.integrations.inductor.torch_nodes import ForkedNode

pytestmark = pytest.mark.slow

# Each pass reads a variable, so nothing can be known of it.
PASSES = """
from torch._inductor import lowering
from torch._inductor.custom_graph_pass import CustomGraphPass

aten, results, hits = torch.ops.aten, {}, {}
torch._functorch.config.bundled_autograd_cache = sys.argv[1] == "bundled"
if "third" in __file__:
    # As `__mp_main__` has, in a script that imports multiprocessing first. Torch's pickles then name that module.
    os.torch = torch

class Pass(CustomGraphPass):
    def __init__(self, edit):
        self.edit = edit

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.mm.default):
            self.edit(node, int(os.environ["GAIN"]))

    def uuid(self):
        return "never changed"

def nothing(node, gain):
    pass

def argument(node, gain):
    node.target, node.args, node.kwargs = aten.addmm.default, (node.args[0], *node.args), {"beta": gain}

def constant(node, gain):
    module = node.graph.owning_module
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        module.register_buffer("bias", torch.full((2, 2), float(gain)))
    with node.graph.inserting_before(node):
        bias = node.graph.get_attr("bias")
    bias.meta["val"] = node.meta["val"].fake_mode.from_tensor(module.bias, static_shapes=True)
    node.target, node.args = aten.addmm.default, (bias, *node.args)

def handler(node, gain):
    def lower(x, y):
        return lowering.lowerings[aten.addmm.default](x, x, y, beta=gain)
    node.target, lower._inductor_lowering_function = lower, True

def table(node, gain):
    if gain == 2:
        lowering.lowerings[aten.mm.default] = lowering.lowerings[aten.expand_as.default]

for edit in (nothing, argument, constant, handler, table):
    torch._dynamo.reset()
    counters.clear()
    with config.patch(post_grad_custom_post_pass=Pass(edit)):
        size = 3 if edit is table else 2
        results[edit.__name__] = torch.compile(lambda x: x @ x)(torch.ones(size, size))[0, 0].item()
    hits[edit.__name__] = counters["inductor"]["fxgraph_cache_hit"]
report(results=results, hits=hits)
"""
TRAINING = """
torch._functorch.config.bundled_autograd_cache = True
compiled, gradients = torch.compile(lambda x, w: x @ w, dynamic=True), []
for rows in (3, 5):
    w = torch.ones(2, 2, requires_grad=True)
    compiled(torch.ones(rows, 2), w).backward(torch.ones(rows, 2))
    gradients.append(w.grad[0, 0].item())
report(gradients=gradients)
"""


@pytest.mark.parametrize("mode", ["bundled", "plain"])
def test_a_graph_hits_only_if_its_passes_have_done_the_same(tmp_path, mode):
    def run(name, gain):
        node = ForkedNode(tmp_path / name, PASSES, remote=tmp_path / "remote")
        node.environment["GAIN"] = str(gain)
        found = node.report(mode)
        assert "adapter failed" not in node.stderr
        return found["results"], [edit for edit, hits in found["hits"].items() if hits]

    once = {"nothing": 2, "argument": 3, "constant": 3, "handler": 3, "table": 3}
    assert run("first", 1) == (once, [])
    assert run("second", 2) == ({"nothing": 2, "argument": 4, "constant": 4, "handler": 4, "table": 1}, ["nothing"])
    assert run("third", 1) == (once, ["nothing", "argument", "constant", "table"])


def test_bundled_graphs_of_dynamic_sizes_hit_in_both_passes_and_verify(tmp_path):
    first, second = (ForkedNode(tmp_path / name, TRAINING, remote=tmp_path / "remote") for name in ("first", "second"))
    assert first.report()["gradients"] == [3, 5]
    second.environment["KERNELCACHE_STRICT"] = "True"
    found = second.report()
    assert (found["gradients"], found["fxgraph_cache_hit"]) == ([3, 5], 2)
    first.kernelcache("run", "--verify", "--", first.python, first.script)
    assert "2 same, 0 different" in first.stderr

"""torch.compile's graphs. A matrix product is a call into torch, so most of these jobs need no C++."""

import json

import pytest

import kernelcache as kc
from tests.integrations.inductor import torch_parent
from tests.integrations.inductor.torch_nodes import PRELUDE, ForkedNode, TorchNode, for_forks
from tests.nodes import script

pytestmark = pytest.mark.slow

PRODUCT = """
def product(x, w):
    return x @ w

def step():
    w = torch.ones(8, 8, requires_grad=True)
    torch.compile(product)(torch.ones(4, 8), w).backward(torch.ones(4, 8))
    return w.grad.sum().item()
"""
STEP = PRODUCT + "report(result=step())"
ENTRIES = ["product (autograd)", "product (backward)", "product (forward)"]


def test_the_adapter_conforms(tmp_path, monkeypatch):
    for name, value in for_forks().items():
        monkeypatch.setenv(name, value)
    job = PRELUDE + PRODUCT + "print(step(), torch.compile(lambda x: x + 1)(torch.ones(2)))"
    unknown = """
import torch._inductor.codecache as codecache, torch._inductor.config as config
real = codecache._worker_compile_cpp
codecache._worker_compile_cpp = lambda lock, jobs: real(lock, jobs)
config.cpp_cache_precompile_headers = False
"""
    # Ranks may meet while they compile, so a graph has no lock.
    options = {"unknown_version": unknown, "files": [torch_parent.__file__], "compiles_once": False}
    kc.check_adapter("inductor", script(tmp_path, job), **options)


def test_a_miss_names_what_changed_and_strict_mode_raises_whatever_torch_swallows(tmp_path):
    code = """
    def compiled(rows=4, dtype=torch.float32, last=None, **options):
        # The second is so long that an index row holds only its graph's digest.
        exec("def short(x, w): return x @ w", globals())
        exec("def long(x, w):\\n" + " x = x @ w\\n" * 330 + f" return {last}", globals())
        torch._dynamo.reset()
        function = torch.compile(long if last else short, options=options)
        function(torch.ones(rows, 4, dtype=dtype), torch.eye(4, dtype=dtype))

    changes = {"shape": dict(rows=3), "dtype": dict(dtype=torch.float64), "line": dict(last="w @ x")}
    changes["option"] = dict(epilogue_fusion=False)
    compiled()
    if sys.argv[1:] == ["strictly"]:
        import kernelcache
        torch._dynamo.config.suppress_errors = True
        for name, change in changes.items():
            try:
                compiled(**change)
            except kernelcache.CacheMissError as miss:
                changes[name] = str(miss)
        report(**changes)
    else:
        compiled(last=sys.argv[1])
    """
    first = ForkedNode(tmp_path / "first", code, remote=tmp_path / "remote")
    first.run("x @ w")
    said = ForkedNode(tmp_path / "second", code, remote=tmp_path / "remote", strict=True).report("strictly")
    assert said["shape"].startswith("short (forward) missed. Nearest entry: ")
    assert "arg0 float32[4, 4], strides (4, 1), cpu -> float32[3, 4]" in said["shape"]
    assert "arg0 float32[4, 4], strides (4, 1), cpu -> float64[4, 4]" in said["dtype"]
    assert "epilogue_fusion True -> False" in said["option"]
    assert "mm.default(mm_329, arg1_1) -> mm_330 = torch.ops.aten.mm.default(arg1_1, mm_329)" in said["line"]
    assert "torch key" not in "".join(said[name] for name in ("shape", "dtype", "option", "line"))
    first.run("w @ x")
    assert "mm.default(arg1_1, mm_329)" in first.kernelcache("why", "long (forward)")


def test_a_strict_miss_in_the_backward_pass_raises_and_another_version_is_named(tmp_path):
    code = (
        PRODUCT
        + """
if sys.argv[1] == "forward":
    torch.compile(product)(torch.ones(4, 8), torch.ones(8, 8, requires_grad=True))
    report()
else:
    import kernelcache
    if sys.argv[2:]:
        torch.__version__ = type(torch.__version__)(sys.argv[2])
        kernelcache.install()
    try:
        step()
    except kernelcache.CacheMissError as miss:
        report(miss=str(miss))
"""
    )
    ForkedNode(tmp_path / "first", code, remote=tmp_path / "remote").run("forward")
    second = ForkedNode(tmp_path / "second", code, remote=tmp_path / "remote", strict=True)
    assert second.report("backward")["miss"].startswith("product (backward) missed.")
    # Torch has saved no AOTAutograd entry, since no backward pass was made. That is no miss.
    assert second.stats().items() >= {"remote_hits": 1, "misses": 1}.items()

    third = ForkedNode(tmp_path / "third", code, remote=tmp_path / "remote", strict=True)
    assert "-> torch 2.14.99" in third.report("backward", "2.14.99", cached=False)["miss"]


def test_no_graph_is_shared_from_a_torch_that_is_newer_than_the_proof(tmp_path):
    code = PRODUCT + 'torch.__version__ = type(torch.__version__)("2.99.0a0+git1")\nstep()\nreport()'
    node = ForkedNode(tmp_path / "node", code, remote=tmp_path / "remote")
    _, report = node.run_reported()
    assert {each["outcome"] for each in report["events"] if each["name"].startswith("product (")} == {"retraced"}
    assert all("newer than" in each["reason"] for each in report["events"] if each["outcome"] == "retraced")
    assert not [name for name in node.names() if name.startswith("product (")]


def test_guarded_graphs_from_two_nodes_all_hit_in_any_order(tmp_path):
    code = """
    pool = lambda x: torch.nn.functional.adaptive_avg_pool2d(x, [5, 7])
    for rows in map(int, sys.argv[1:]):
        # Inductor, not Dynamo, fixes the sizes: these have one key, and other guards.
        torch._dynamo.reset()
        x = torch.rand(2, 3, rows, rows + 2)
        torch.testing.assert_close(torch.compile(pool, dynamic=True)(x), pool(x))
    report()
    """
    for rows in ("50", "60"):
        ForkedNode(tmp_path / rows, code, remote=tmp_path / "remote").run(rows)
    node = ForkedNode(tmp_path / "fresh", code, remote=tmp_path / "remote", strict=True)
    assert node.report("60", "50", "60")["fxgraph_cache_hit"] == 3
    graphs = json.loads(node.kernelcache("ls", "--json", "--name", "<lambda> (autograd)"))
    assert len(graphs) == 2
    assert graphs[0]["id"][:32] == graphs[1]["id"][:32]


def test_what_torchs_folder_held_is_built_again_and_shared_and_what_the_job_loads_is_used(tmp_path):
    code = (
        PRODUCT
        + """
if sys.argv[2:]:
    torch.compiler.load_cache_artifacts(open(sys.argv[1], "rb").read())
result = step()
open(sys.argv[1], "wb").write(torch.compiler.save_cache_artifacts()[0])
report(result=result)
"""
    )
    first, second = (ForkedNode(tmp_path / name, code) for name in ("first", "second"))
    first.run(tmp_path / "mega", cached=False)
    assert second.report(tmp_path / "mega", "load").items() >= {"result": 256, "autograd_cache_hit": 1}.items()
    assert second.names() == []
    assert second.stats().items() >= {"bypassed": 1, "misses": 0}.items()
    assert first.report(tmp_path / "mega").items() >= {"result": 256, "fxgraph_cache_miss": 2}.items()
    assert first.names() == ENTRIES


def test_an_artifact_that_the_job_loads_is_used_in_strict_mode_and_in_a_recording(tmp_path):
    code = """
    from torch._inductor import CompiledArtifact, standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    x, forms = torch.ones(4, 4), ("binary", "unpacked")
    if sys.argv[2] == "save":
        artifact = standalone_compile(make_fx(lambda x: (x @ x,))(x), [x], dynamic_shapes="from_example_inputs")
        for form in forms:
            artifact.save(path=f"{sys.argv[1]}.{form}", format=form)
    else:
        loaded = [CompiledArtifact.load(path=f"{sys.argv[1]}.{form}", format=form) for form in forms]
        report(sums=[each(x)[0].sum().item() for each in loaded])
    """
    ForkedNode(tmp_path / "first", code).run(tmp_path / "artifact", "save")
    node = ForkedNode(tmp_path / "second", code, strict=True)
    job = (node.python, node.script, tmp_path / "artifact", "load")
    assert json.loads(node.kernelcache("run", "--record", tmp_path / "job.kcb", "--", *job))["sums"] == [64, 64]


def test_verify_names_a_wrong_graph_and_one_without_a_proof_never_hits(tmp_path):
    code = (
        """
if sys.argv[1:]:
    # A fault that no proof can see, since the adapter is not told of it.
    from kernelcache.integrations.inductor.proof import modules
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen as Wrapper
    modules.foreign_code = lambda **_: []
    Wrapper.write_prefix = lambda self, write=Wrapper.write_prefix: (write(self), self.header.writeline("wrong = 1"))
"""
        + STEP
    )
    node = ForkedNode(tmp_path / "node", code)
    node.run("wrongly")
    with pytest.raises(AssertionError, match=r"(?s)differs: product \(forward\).*-wrong = 1.* 2 different"):
        node.kernelcache("run", "--verify", "--", node.python, node.script)

    # The same graphs, as version 0.3 stored them.
    old, toolchain = kc.Cache(tmp_path / "old"), json.loads(node.kernelcache("ls", "--json"))[0]["toolchain"]
    pickles = {path.parent.name: path for path in node.torch_files() if {"fxgraph", "aotautograd"} & set(path.parts)}
    for key, path in pickles.items():
        with old.claim(kc.Key({"torch key": key}, toolchain=toolchain), name="old", accept=lambda _: False) as claim:
            claim.publish(path, files={"conditions.json": b'{"guards": ""}'})
    later = ForkedNode(tmp_path / "later", STEP)
    later.environment["KERNELCACHE_DIR"] = str(tmp_path / "old")
    assert later.report()["fxgraph_cache_miss"] == 2
    assert later.names() == ["old"] * 3 + ENTRIES


def test_a_backward_graph_does_not_bring_along_a_setting_that_changed_after_the_forward_pass(tmp_path):
    code = """
    w = torch.ones(8, 8, requires_grad=True)
    result = torch.compile(lambda x, w: x @ w)(torch.ones(4, 8), w)
    config.size_asserts = not sys.argv[1:]
    result.backward(torch.ones(4, 8))
    report()
    """
    first, second = (ForkedNode(tmp_path / name, code, remote=tmp_path / "remote") for name in ("first", "second"))
    first.run("1")
    assert "size_asserts changed between" in first.stderr
    assert second.report().items() >= {"fxgraph_cache_hit": 1, "fxgraph_cache_miss": 1}.items()


@pytest.mark.interpreter
def test_what_dynamo_leaves_in_torchs_modules_is_no_patch(tmp_path):
    code = """
    layer = torch.nn.Linear(4, 4, bias=False)
    # The break makes Dynamo compile Linear.forward as a frame of its own.
    layer.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    torch.compile(lambda x: layer(x))(torch.ones(2, 4)).backward(torch.ones(2, 4))
    report()
    """
    ForkedNode(tmp_path / "first", code, remote=tmp_path / "remote").run()
    second = TorchNode(tmp_path / "second", code, remote=tmp_path / "remote", strict=True)
    assert second.report()["autograd_cache_hit"] == 1
    assert "Linear.forward (autograd)" in second.names()


def test_torchs_switches_turn_the_adapter_off_too(tmp_path):
    first = ForkedNode(tmp_path / "first", STEP, remote=tmp_path / "remote")
    first.run()
    assert first.names() == ENTRIES
    switches = [
        ("config.fx_graph_cache = False", "all", 0),
        ("torch._functorch.config.enable_autograd_cache = False", "all", 2),
        ("", "-inductor", 0),
    ]
    for number, (switch, adapters, hits) in enumerate(switches):
        node = ForkedNode(tmp_path / str(number), switch + STEP, remote=tmp_path / "remote")
        node.environment["KERNELCACHE_ADAPTERS"] = adapters
        assert node.report()["result"] == 256
        assert (switch, len(node.names())) == (switch, hits)


def test_an_edit_to_a_custom_ops_backward_is_seen(tmp_path):
    code = """
    @torch.library.custom_op("example::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda context, gradient: gradient @ gradient if sys.argv[1:] else gradient)
    x = torch.ones(4, 4, requires_grad=True)
    torch.compile(lambda x: copy(x))(x).backward(torch.ones(4, 4))
    report(gradient=x.grad.mean().item())
    """
    first, second = (ForkedNode(tmp_path / name, code, remote=tmp_path / "remote") for name in ("first", "second"))
    assert first.report()["gradient"] == 1
    assert second.report("edited").items() >= {"gradient": 4, "fxgraph_cache_hit": 1}.items()
    assert second.stats().items() >= {"retraced": 1, "bypassed": 0}.items()


def test_an_edit_to_a_tensor_subclass_is_seen(tmp_path):
    code = """
    from torch.testing._internal.two_tensor import TwoTensor

    class Pair(TwoTensor):
        @staticmethod
        def __tensor_unflatten__(inner, *_):
            return Pair(inner["a"], inner["b"])

        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            if op is torch.ops.aten.mm.default and sys.argv[1:]:
                return Pair(*(half @ half @ half for half in (args[0].a, args[0].b)))
            return super().__torch_dispatch__(op, types, args, kwargs)

    x = Pair(torch.ones(4, 4), torch.ones(4, 4))
    report(result=torch.compile(lambda x: x @ x)(x).a.mean().item())
    """
    first, second = (ForkedNode(tmp_path / name, code, remote=tmp_path / "remote") for name in ("first", "second"))
    assert first.report()["result"] == 4
    assert second.report("edited")["result"] == 16


def test_strict_mode_compiles_a_graph_that_no_node_can_save(tmp_path):
    code = (
        """
import pickle
real = pickle.dumps
pickle.dumps = lambda it, *rest, **more: real(sys if hasattr(it, "source_code") else it, *rest, **more)
"""
        + STEP
    )
    ForkedNode(tmp_path / "first", code, remote=tmp_path / "remote").run()
    second = ForkedNode(tmp_path / "second", code, remote=tmp_path / "remote", strict=True)
    output, report = second.run_reported()
    assert json.loads(output)["result"] == 256
    assert [(each["outcome"], each["cause"]) for each in report["events"]] == [("retraced", "not_storable")] * 3


def test_a_graph_that_torch_cannot_load_is_compiled_again_and_replaced(tmp_path):
    code = (
        """
import pickle
if sys.argv[1:]:
    # As when a graph's pickle names a class that only the first node has.
    real = pickle.dumps
    pickle.dumps = lambda it, *a, **k: b"cgone\\nClass\\n." if hasattr(it, "source_code") else real(it, *a, **k)
"""
        + STEP
    )
    ForkedNode(tmp_path / "first", code, remote=tmp_path / "remote").run("spoil")
    second = ForkedNode(tmp_path / "second", code, remote=tmp_path / "remote")
    assert second.report()["result"] == 256
    assert "torch could not load it" in second.stderr
    third = ForkedNode(tmp_path / "third", code, remote=tmp_path / "remote", strict=True)
    assert third.report()["fxgraph_cache_hit"] == 2


def test_after_a_fault_in_the_adapter_the_job_runs_as_before_with_one_warning(tmp_path):
    fault = "from kernelcache.integrations.inductor import conditions; del conditions.for_details"
    code = f"import kernelcache\n{fault}\nkernelcache.install()\n{STEP}"
    node = ForkedNode(tmp_path / "node", code)
    assert node.report(cached=False).items() >= {"result": 256, "autograd_cache_saved": 1}.items()
    assert node.stderr.count("kernelcache:") == 1
    assert "the adapter for inductor failed" in node.stderr
    assert node.names() == []

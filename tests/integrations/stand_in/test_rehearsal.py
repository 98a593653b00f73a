"""What a rehearsal keeps, what it refuses to keep, and what it says."""

import json

import pytest

import kernelcache as kc
from kernelcache.storage.bundle import Bundle
from kernelcache.storage.bundle_set import BundleSet
from kernelcache.workflows.explaining.bundle_fit import Node, fit_of
from tests.integrations.stand_in import training
from tests.integrations.stand_in.cuda_nodes import CardNode, PrewarmNode, results_in

pytestmark = [pytest.mark.slow, pytest.mark.cuda_torch]

# The stand-in would decide each of these functions' graphs, but for those that are KEPT.
TRAPS = """
def folded(x):
    return torch.where(x > 0, x.bfloat16(), torch.full_like(x, float("-inf")).bfloat16() * 2)

def with_an_uploaded_constant(x):
    return x * torch.tensor([1.0, 2.0, 3.0, 4.0], device="cuda").sum()

def inexact(x):
    return x + torch.full_like(x, 0.3).sin()

def with_a_nans_bits(x):
    infinite = torch.full_like(x, float("inf"))
    return x + (infinite - infinite).view(torch.int32)

def complex_magnitude(x):
    return x + torch.full((64,), 0.3 + 0.7j, device="cuda").abs()

def flushed(x):
    return x + torch.full_like(x, 1e-30) * 1e-10 * 1e30

@torch.library.custom_op("mine::mul", mutates_args=(), device_types="cuda", tags=[torch.Tag.pointwise])
def only_on_cuda(x: torch.Tensor) -> torch.Tensor:
    return x * 5

only_on_cuda.register_fake(torch.empty_like)

def with_a_custom_op(x):
    return x + only_on_cuda(torch.full_like(x, 3.0))

def with_a_computed_constant(x):
    return x.sin() + (torch.tensor(3.0, device="cuda") * 2).item()

def padded(x):
    return (x.new_ones(4096, 1024) * x.sum()) @ (x.new_ones(1024, 1023) * x.amax())

def after_padding(x):
    return x.tanh()

def tuned(x):
    return x.view(8, 8) @ x.view(8, 8).exp()

def after_a_timing(x):
    return x.cos()

if "without the rule" in os.environ.get("JOB", ""):
    from kernelcache.integrations.inductor import rehearsal
    import torch._inductor.compile_fx
    rehearsal.doubt = str
    folder = torch._inductor.fx_passes.joint_graph.UniformValueConstantFolder
    folder._deduce_value = folder._deduce_value.__wrapped__
config.test_configs.max_mm_configs = 1
torch._dynamo.config.capture_scalar_outputs = True
x = torch.ones(64, device="cuda")
for name in os.environ["FUNCTIONS"].split():
    # Torch uses these blocks again, and a skipped kernel leaves their bytes as they are.
    noise = float(os.environ["_KERNELCACHE_STAND_IN_NOISE"])
    [torch.full((256,), noise, dtype=torch.bfloat16).cuda() for _ in range(32)]
    torch.set_flush_denormal(name == "flushed")
    torch.compile(globals()[name], options={"max_autotune": name == "tuned"})(x)
    # The next compile then has the same id as this one.
    torch._dynamo.reset()
report()
"""
KEPT = ["folded", "with_an_uploaded_constant", "after_padding"]
REFUSED = {
    **dict.fromkeys(("inexact", "with_a_nans_bits", "complex_magnitude", "flushed"), "may round"),
    "with_a_custom_op": "only a GPU",
    "with_a_computed_constant": "ran something on the GPU",
    "padded": "a timing decides whether to pad",
    "tuned": "a timing decides the choice of kernel",
    "after_a_timing": "earlier graph",
}


def rehearse_traps(root, functions, noise, job=""):
    node = PrewarmNode(root, TRAPS, noise=noise)
    node.environment |= {"FUNCTIONS": " ".join(functions), "JOB": job}
    return node, node.prewarm()


def entries_in(bundle):
    bundles = BundleSet([bundle], None)
    return [record.entry for record in bundles.records(bundles.rows())]


def contents_of(bundle):
    """Returns each entry's id with its code. A cubin and a pickle name the folder that they were made in."""
    return {each.id: each.files.get("gist.txt") for each in entries_in(bundle)}


def test_other_garbage_and_other_timings_give_the_same_entries(tmp_path):
    functions = [*list(REFUSED)[:-2], *KEPT, *list(REFUSED)[-2:]]
    first, said = rehearse_traps(tmp_path / "first", functions, noise=1)
    second, _ = rehearse_traps(tmp_path / "second", functions, noise=64)
    assert contents_of(first.bundle) == contents_of(second.bundle)

    entries = entries_in(first.bundle)
    graphs = {each.name: each for each in entries if each.origin == "inductor" and each.role == "kernel"}
    assert sorted(graphs) == sorted(f"{name} ({kind})" for name in KEPT for kind in ("autograd", "forward"))
    assert b"-inf" in graphs["folded (forward)"].files["gist.txt"]
    for name, reason in REFUSED.items():
        assert any(line.startswith(f"Left out: {name} (forward)") and reason in line for line in said.splitlines()), (
            name
        )
    # The kernels of a refused graph are kept, with those that only a padded product has.
    names = " ".join(each.name for each in entries if each.origin == "triton")
    assert ("cos" in names, "pad" in said, "garbage" in said) == (True, True, True)
    assert (len(results_in(said)), "TORCHINDUCTOR_SHAPE_PADDING" in said) == (2, True)
    assert {each.role for each in entries} | {each["role"] for each in first.rows()} <= {"kernel", "memo"}
    assert {each.labels["(rehearsed)"] for each in entries} == {"NVIDIA H100 80GB HBM3"}
    assert "rehearsed for" in first.kernelcache("show", graphs["folded (forward)"].id)


def test_without_the_rule_the_garbage_gets_into_the_entries(tmp_path):
    nodes = [rehearse_traps(tmp_path / str(noise), KEPT[1::-1], noise, "without the rule")[0] for noise in (1, 64)]
    first, second = (contents_of(node.bundle) for node in nodes)
    assert any(first.values())
    assert not any(b"-inf" in code for code in first.values() if code)
    assert first != second


def test_a_node_with_the_bundle_compiles_nothing_and_verifies_it(tmp_path):
    ci = PrewarmNode(tmp_path / "ci", training.AUTOCAST + "\ntorch.compile(lambda x: x + 1)(torch.ones(9999).cuda())")
    ci.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert "0 left out" in ci.prewarm("--require-warm")
    first = contents_of(ci.bundle)
    # A store that has the graphs must not hide their kernels from the next bundle.
    assert "\n0 compiled" in ci.prewarm()
    assert contents_of(ci.bundle) == first

    node = CardNode(tmp_path / "node", training.AUTOCAST, bundle=ci.bundle, noise=7)
    (result,), report = node.run_with("--require-warm")
    assert (result["autograd_cache_hit"], report["retraced"], report["timings"] > 0) == (1, 0, True)
    verdicts = node.run_with("--verify")[1]["verify"]
    graphs = [each for each in verdicts["entries"] if each["origin"] == "inductor" and each["rehearsed"]]
    assert [each["verdict"] for each in graphs] == ["same"] * 3
    assert "kernelcache: rehearsed: " in node.stderr

    # Its graphs are for another card, and its kernels are not.
    other = CardNode(tmp_path / "other", training.AUTOCAST, card="H200", bundle=ci.bundle)
    assert {each["origin"] for each in other.run_with()[1]["events"] if each["outcome"] == "miss"} == {"inductor"}
    fit = fit_of(Bundle(str(ci.bundle), None), Node(["sm_90"], {}, False, "NVIDIA H200"))
    assert fit.obstacles == {"rehearsed for NVIDIA H100 80GB HBM3, and this node has NVIDIA H200": 5}


@pytest.mark.parametrize("job", ["ddp", "users-kernel", "max-autotune"])
def test_a_rehearsal_has_every_candidate_of_each_autotuner(tmp_path, job):
    code, ranks = training.JOBS[job]
    ci = PrewarmNode(tmp_path / "ci", code, ranks=ranks)
    said = ci.prewarm()
    assert "must still time" in said
    assert ("Every node retraces" in said, "Left out" in said) == (job == "ddp", job == "max-autotune")
    node = CardNode(tmp_path / "node", code, ranks=ranks, bundle=ci.bundle, noise=3)
    missed = [each for each in node.run_with()[1]["events"] if each["outcome"] == "miss"]
    if job == "max-autotune":
        # What a winning template is fused with, only its timing says.
        assert all(each["name"] != "triton_mm" for each in missed)
        assert "triton_mm" in ci.names()
    else:
        assert missed == []


def test_a_later_graph_carries_all_configs_of_a_kernel_that_has_run(tmp_path):
    code = """
    x = torch.ones(1 << 16, device="cuda")
    if "KERNELCACHE_REHEARSAL" in os.environ:
        torch.compile(lambda x: x.sin())(x)
    torch.compile(lambda x: (x.sin(), x.shape))(x[:])
    torch.compile(lambda x: (x.sin(), x.view(2, -1)))(x)
    report()
    """
    ci = PrewarmNode(tmp_path / "ci", code)
    ci.prewarm()
    assert CardNode(tmp_path / "node", code, bundle=ci.bundle).run_with("--require-warm")[1]["timings"] == 2


def test_nothing_is_left_in_a_folder_that_the_script_names_or_in_the_usual_ones(tmp_path):
    code = """
    os.environ.update(TORCHINDUCTOR_CACHE_DIR="named/inductor", TRITON_CACHE_DIR="named/triton")
    torch.compile(lambda x: x + torch.full_like(x, 0.3).sin())(torch.ones(9999, device="cuda"))
    torch.cuda.tunable.enable(True)
    torch.cuda.tunable.set_filename("timings.csv")
    torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda")
    report(saved=bool(torch.compiler.save_cache_artifacts()))
    """
    ci = PrewarmNode(tmp_path / "ci", code)
    assert results_in(ci.prewarm())[0]["saved"] is False
    files = {path.relative_to(ci.root) for path in ci.root.rglob("*") if path.is_file()}
    assert [
        path for path in files if not str(path).startswith(("job/", "home/.cache/kernelcache", "kernels.kcb"))
    ] == []


def test_once_the_adapter_has_stepped_aside_no_graph_goes_to_mega_cache(tmp_path):
    code = """
    import kernelcache as kc
    kc.jit(abs)(torch.ones(1, device="cuda"))
    kc.Adapter("inductor").step_aside(ValueError("it is not recognised"))
    torch.compile(lambda x: x + 1)(torch.ones(8, device="cuda"))
    report(saved=bool(torch.compiler.save_cache_artifacts()))
    """
    assert results_in(PrewarmNode(tmp_path / "ci", code).prewarm())[0]["saved"] is False


def test_with_padding_turned_off_a_graph_with_an_unaligned_product_is_kept(tmp_path):
    ci = PrewarmNode(tmp_path / "ci", TRAPS)
    ci.environment |= {"FUNCTIONS": "padded", "TORCHINDUCTOR_SHAPE_PADDING": "0"}
    assert len(results_in(ci.prewarm("--require-warm"))) == 1


def test_of_a_torch_that_is_not_known_only_kernels_are_kept(tmp_path):
    code = """
    torch.__version__ = type(torch.__version__)("2.12.0")
    torch.compile(lambda x: x + 1)(torch.ones(8, device="cuda"))
    """
    ci = PrewarmNode(tmp_path / "ci", code)
    assert "only kernels are kept" in ci.prewarm("--require-warm", status=1)
    assert {row["origin"] for row in ci.bundled() if row["role"] == "kernel"} == {"triton"}


def test_a_graph_that_another_process_has_compiled_is_not_kept(tmp_path):
    ci = PrewarmNode(tmp_path / "ci", "torch.compile(lambda x: x + 1)(torch.ones(8, device='cuda'))")
    ci.environment["TORCHINDUCTOR_FX_COMPILE_MODE"] = "subprocess"
    assert "TORCHINDUCTOR_FX_COMPILE_MODE" in ci.prewarm()
    assert {row["origin"] for row in ci.bundled() if row["role"] == "kernel"} == {"triton"}


def test_a_job_that_loops_on_garbage_is_ended_and_keeps_what_it_compiled(tmp_path, monkeypatch):
    code = """
    step = torch.compile(lambda x: x + 1)
    while not (step(torch.zeros(8, device="cuda")) > 0).all():
        pass
    """
    ci = PrewarmNode(tmp_path / "ci", code)
    for name, value in ci.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("kernelcache.workflows.prewarming.time_limit.IDLE_SECONDS", 3)
    report = kc.prewarm("L4", ci.command(), output=ci.bundle)
    assert ("nothing new to compile" in str(report), len(report.left_out)) == (True, 1)
    assert {"<lambda> (forward)", "cuda_utils"} <= {each.name for each in entries_in(ci.bundle)}


def test_another_adapter_stores_no_timing_and_no_memo(tmp_path):
    code = """
    import kernelcache as kc
    adapter, key = kc.Adapter("mine"), kc.Key({"of": "mine"})
    found = [adapter.tuning("best", key, lambda: 1), adapter.memo("free", key, lambda: 2)]
    adapter.run("kernel", key=key, build=lambda: b"code", save=bytes, load=lambda entry: entry.binary)
    report(found=found)
    """
    ci = PrewarmNode(tmp_path / "ci", code)
    assert results_in(ci.prewarm())[0]["found"] == [1, 2]
    assert ci.names("--origin", "mine") == ["kernel"]
    assert json.loads(ci.kernelcache("show", "--json", "kernel"))["labels"]["(rehearsed)"]

"""`kc.jit` on torch tensors: on the CPU, on the simulator, and on a GPU."""

import gc
import textwrap
import warnings

import numpy as np
import pytest
import torch

import kernelcache as kc
from examples import torch_autograd, train_gpt
from kernelcache.cli.commands.demo_workload import adam, layernorm, softmax
from kernelcache.compilers import gpu
from kernelcache.compilers.targets import PREWARM_VARIABLE
from kernelcache.jitting.tracing.dtypes import DTYPE_NAMES
from kernelcache.jitting.tracing.libraries import TORCH
from kernelcache.support import threads
from tests.backend import Backend, random
from tests.jitting import simulated_torch_gpu
from tests.processes import run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unoptimized")]

X = random(4, 6)


@pytest.fixture
def gpus(monkeypatch, simulator):
    """Simulated GPUs, on a machine where kernelcache can import no CuPy."""
    simulated = simulated_torch_gpu.TorchGpus(monkeypatch, simulator)
    monkeypatch.setattr(gpu, "import_now", lambda name: pytest.fail(f"{name} was imported"))
    yield simulated
    simulated_torch_gpu.forget()
    assert simulated.failures == []
    assert simulated.thread.contexts == []


@pytest.fixture
def real_gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch can use no GPU")


@pytest.fixture(params=["cpu", "gpus", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        return torch.device("cpu")
    request.getfixturevalue(request.param)
    return torch.device("cuda:0")


def tensor(values, device="cpu"):
    bits = torch.from_numpy(np.array(values).view(f"i{values.itemsize}"))
    return bits.view(getattr(torch, values.dtype.name)).to(device)


@pytest.fixture
def tensors(device):
    def to_host(result):
        assert type(result) is torch.Tensor
        return TORCH.to_host(result)

    return Backend(lambda values: tensor(values, device), to_host)


def heated(function, *args):
    """Returns the results of the general path and of a shortcut."""
    return [function(*args) for _ in range(3)][::2]


def test_results_are_tensors_that_agree_with_numpy(tensors):
    def model(x, params, rate):
        hidden = layernorm(x @ params["w"] + kc.constant(np.float32([1, 2, 3])), params["gain"], params["gain"])
        heads = x.reshape(2, 2, 6)
        return softmax(heads @ heads.mT), hidden.T @ x * rate, hidden.sum(), x[:0] + 1

    tensors.check(model, X, {"w": random(6, 3), "gain": random(3)}, 0.5, slack=5)
    tensors.check(adam, X, X, X, X * X, 0.1, 3)
    tensors.check(lambda x: (x.var(0), x.sum()), random(40_000, 2), slack=5)


def test_indexing_and_its_error(tensors):
    def lookup(table, ids):
        np.add.at(table, ids, table[ids[::-1]])

    tensors.check(lookup, X, np.array([3, -1, 0], "int32"), slack=5)
    ids = torch.tensor([0, 4], dtype=torch.int32)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        kc.jit(lookup)(tensor(X), ids)
    assert ids.untyped_storage().resizable()


def test_the_gpt_examples_forward_pass_runs_in_bfloat16(capsys):
    train_gpt.compare_bfloat16(train_gpt.parse_options(["--length=8", "--width=16", "--vocabulary=20"]))
    assert "torch.bfloat16 logits" in capsys.readouterr().out


def test_every_dtype_with_a_number_and_a_reversed_result(tensors):
    arrays = [np.arange(3).astype(dtype) for dtype in DTYPE_NAMES]
    tensors.check(lambda arrays: [(each + each.dtype.type(1))[::-1] for each in arrays], arrays, exact=True)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[1:, 1::2], lambda x: x[1, 2, ...], lambda x: x[:0], lambda x: x[2:]]
    + [lambda x: np.broadcast_to(x[0], (4, 6)) if isinstance(x, np.ndarray) else x[0].expand(4, 6)],
    ids=["transposed", "sliced", "0-d", "empty", "offset", "expanded"],
)
def test_any_layout_is_read_where_it_lies(tensors, view):
    def views(x):
        flipped = x[::-1, ::-2] if x.ndim else x
        return x * 2, x[None], flipped, np.broadcast_to(x, (2, *x.shape)), x.T @ x if x.ndim else x.reshape(1)

    tensors.check(views, X, views=lambda x: [view(x)])


def test_an_update_is_made_in_the_callers_memory_and_bumps_its_version(device):
    def update(p, grad):
        p -= grad
        return p, p[1]

    jitted, base, grad = kc.jit(update), tensor(np.zeros((6, 4), "float32"), device), tensor(X, device)
    p = base.T
    for count in range(1, 5):
        before = base._version, grad._version
        same, row = jitted(p, grad)
        assert same is p
        assert (row.data_ptr(), row.device) == (p[1].data_ptr(), device)
        assert (base._version, grad._version) == (before[0] + 1, before[1])
        np.testing.assert_allclose(TORCH.to_host(p), -count * X, rtol=1e-6)


def test_overlapping_tensors_give_numpys_result(tensors):
    def shift(a, b):
        a += b

    tensors.check(shift, np.arange(300.0), views=lambda x: (x[1:], x[:-1]), exact=True)


def test_autograd_notices_that_a_saved_tensor_was_changed():
    w, x = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (w * x).sum()
    kc.jit(lambda x: x.fill(2))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_that_needs_a_gradient_is_taken_only_while_gradients_are_off():
    jitted, p = kc.jit(lambda p: p.__imul__(2) @ p.T), torch.nn.Parameter(torch.ones(2, 2))
    executable = jitted.compile(p)
    with torch.no_grad():
        bound = executable.bind(p)
        results = [*heated(jitted, p), *heated(bound), jitted.submit(p).result()]
    assert [each.requires_grad for each in results] == [False] * 5
    for call in (lambda: jitted(p), lambda: executable(p), bound, lambda: jitted.submit(p).result()):
        with pytest.raises(kc.ArgumentError, match=r"`p` needs a gradient.*no_grad.*autograd\.Function"):
            call()
    assert p[0, 0] == 2**7


def test_inference_tensors_follow_torchs_rules():
    double, read = kc.jit(lambda x: x.__imul__(2)), kc.jit(lambda x: x + 1)
    with torch.inference_mode():
        x = torch.ones(2)
        heated(double, x)
        assert read.submit(x).result().is_inference()
    assert not read(x).is_inference()
    with pytest.raises(kc.ArgumentError, match="`x` is an inference tensor"):
        double(x)
    assert x.tolist() == [8, 8]


def test_torchs_modes_do_not_change_a_result():
    x = torch.full((2, 2), 1.001)
    with torch.autocast("cpu"), torch.device("meta"):
        result = kc.jit(lambda x: x @ x)(x)
    assert torch.equal(result, x @ x)


def test_storage_stays_resizable_and_a_bound_call_sees_it_move():
    x = torch.ones(4)
    bound = kc.jit(lambda y: y * kc.constant(x)).compile(x).bind(x)
    heated(bound)[0].resize_(100)
    x.data = torch.full((4,), 2.0)
    assert bound().tolist() == [2] * 4
    x.resize_(100)
    with pytest.raises(kc.ArgumentError, match=r"was given an array of float32 with shape \(100,\)"):
        bound()


def freed():
    x = torch.ones(8)[4:].view(2, 2)
    x.untyped_storage().resize_(0)
    return x


def shrunk(x):
    x.untyped_storage().resize_(x.untyped_storage().nbytes() - 1)
    return x


def dual(call):
    with torch.autograd.forward_ad.dual_level():
        call(torch.autograd.forward_ad.make_dual(torch.ones(2, 2), torch.ones(2, 2)))


def faked(call):
    x = torch.ones(2, 2)
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        call(x)


class Subclass(torch.Tensor):
    pass


REFUSED = {
    "to_dense": lambda call: call(torch.ones(2, 2).to_sparse()),
    "sparse_csr": lambda call: call(torch.ones(2, 2).to_sparse_csr()),
    "nested tensor": lambda call: call(torch.nested.nested_tensor([torch.ones(2), torch.ones(1)])),
    "torch.complex64": lambda call: call(torch.ones(2, 2, dtype=torch.complex64).conj()),
    "torch.float8_e5m2": lambda call: call(torch.ones(2, 2).to(torch.float8_e5m2)),
    "resolve_neg": lambda call: call(torch.ones(2, 2)._neg_view()),
    "meta tensor can be compiled for but not run": lambda call: call(torch.ones(2, 2, device="meta")),
    "type Subclass.*as_subclass": lambda call: call(torch.ones(2, 2).as_subclass(Subclass)),
    "`x` has no memory": lambda call: call(freed()),
    "shrunk": lambda call: call(shrunk(torch.ones(2, 2))),
    "or shrunk": lambda call: call(shrunk(torch.ones(3, 4)[1:, 2:])),
    "torch.func": lambda call: torch.vmap(call)(torch.ones(3, 2, 2)),
    "no memory": lambda call: torch.func.functionalize(call)(torch.ones(2, 2)),
    "tangent": dual,
    "FakeTensorMode": faked,
    "torch.jit.trace": lambda call: torch.jit.trace(lambda x: call(x), torch.ones(2, 2)),
    "not aligned": lambda call: call(torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(2, 2)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_tensor_that_a_kernel_would_misread_is_refused_in_a_hot_call_too(cause):
    cold, hot = (kc.jit(lambda x: x + 1) for _ in range(2))
    heated(hot, torch.ones(2, 2))
    for jitted in (cold, hot):
        with warnings.catch_warnings(action="ignore"), pytest.raises((kc.TraceError, kc.ArgumentError), match=cause):
            REFUSED[cause](jitted)


def test_mistakes_with_tensors_say_what_works():
    x = tensor(X)
    for call, advice in [
        (lambda: kc.jit(np.add)(x, X), "mixes torch tensors and NumPy arrays; wrap those in torch.as_tensor"),
        (lambda: kc.jit(lambda y: torch.exp(y))(x), r"write np\.\* calls"),
        (lambda: kc.jit(lambda y: torch.nn.functional.softmax(y, -1))(x), "softmax"),
        (lambda: kc.jit(lambda y: x * y)(x), "Tensor is neither an argument nor a kc.constant"),
        (lambda: kc.jit(lambda y: y * (torch.rand(y.shape) > 0.1))(x), "random draws"),
    ]:
        with pytest.raises(kc.TraceError, match=f"(?s){advice}.*{__file__}"):
            call()
    with pytest.raises(kc.ArgumentError, match="some of its elements share memory"):
        kc.jit(lambda y: y.fill(0))(x[0].expand(4, 6))


def test_every_library_shares_one_trace_and_meta_tensors_prewarm_it(folder, counted):
    traces = []
    jitted = kc.jit(lambda x: traces.append(1) or x * 2)
    jitted.compile(torch.empty(4, 6, device="meta"))
    assert jitted.compile(kc.Spec(torch.Size([4, 6]), torch.float32)).cache_hit
    for _ in range(3):
        assert [type(jitted(x)) for x in (X, tensor(X))] == [np.ndarray, torch.Tensor]
    assert (len(traces), counted("compiles")) == (1, 1)


def test_a_result_of_an_autograd_function_may_be_changed_in_place():
    rows = kc.jit(lambda x: x.sum(-1))

    class Rows(torch.autograd.Function):
        forward = staticmethod(lambda _, x: rows(x))
        backward = staticmethod(lambda _, grad: grad[:, None].expand(2, 3))

    x = torch.ones(2, 3, requires_grad=True)
    Rows.apply(x).mul_(2).sum().backward()
    assert x.grad.tolist() == [[2] * 3] * 2


def test_kernels_go_to_the_current_stream_of_the_tensors_gpu(gpus, folder, counted):
    jitted = kc.jit(softmax)
    for index in (1, 2):
        x, stream = tensor(X, f"cuda:{index}"), torch.cuda.Stream(index)
        heated(jitted, x)
        with torch.cuda.stream(stream):
            assert jitted(x).device == x.device
        assert gpus.streams[-2:] == [gpus.default_streams[index].cuda_stream, stream.cuda_stream]
    assert [each.device for each in gpus.simulator.launches] == [1] * 4 + [2] * 4
    assert (gpus.contexts, counted("compiles")) == ({1, 2}, 2)
    with pytest.raises(kc.TraceError, match=r"mixed devices, cuda:2 and the CPU \(torch\)"):
        kc.jit(np.add)(x, tensor(X))
    with pytest.raises(kc.TraceError, match="mixes torch tensors and CuPy arrays"):
        kc.jit(np.add)(x, gpus.simulator.to_device(X, 2))


def test_a_submitted_call_runs_on_the_submitters_stream(gpus, monkeypatch):
    monkeypatch.delitem(threads._pools, "run", raising=False)
    with torch.cuda.stream(stream := torch.cuda.Stream(1)):
        result = kc.jit(np.negative).submit(tensor(X, "cuda:1")).result()
    assert (gpus.streams, stream.waited_for, gpus.contexts) == ([stream.cuda_stream], 1, {1})
    assert (TORCH.to_host(result) == -X).all()


def test_a_chosen_gpu_gets_copies_of_cpu_tensors_and_numpy_arrays(gpus):
    jitted = kc.jit(lambda a, b, c: a + b * c, device="cuda:1")
    for result in heated(jitted, tensor(X.T).T, X[::-1], tensor(X, "cuda:1")):
        assert result.device == torch.device("cuda:1")
        assert (TORCH.to_host(result) == X + X[::-1] * X).all()
    torch.cuda.set_device(2)
    assert kc.jit(np.negative, device="cuda")(torch.ones(())).device == torch.device("cuda:2")
    assert kc.jit(np.negative).compile(tensor(X, "cuda:2"), target="cuda").target == "sm_80"
    with pytest.raises(kc.DeviceError, match="no cuda:7"):
        kc.jit(np.negative, device="cuda:7")(tensor(X))
    with pytest.raises(kc.ArgumentError, match="needs a gradient"):
        kc.jit(np.negative, device="cuda")(torch.ones(2, requires_grad=True))


def test_with_no_gpu_the_cpu_stands_in_only_under_a_prewarm(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(kc.DeviceError, match="torch can use no GPU"):
        kc.jit(np.negative, device="cuda")(torch.ones(2))
    monkeypatch.setenv(PREWARM_VARIABLE, "sm_90")
    assert kc.jit(np.negative, device="cuda")(torch.ones(2)).tolist() == [-1, -1]


def test_a_cubin_that_the_driver_refuses_is_built_again(gpus, folder, counted, monkeypatch):
    kc.jit(np.negative).compile(X, target="sm_90")
    statuses, load = [209], gpus.load
    monkeypatch.setattr(gpus, "load", lambda *arguments: statuses.pop() if statuses else load(*arguments))
    assert (TORCH.to_host(kc.jit(np.negative)(tensor(X, "cuda:0"))) == -X).all()
    assert counted("compiles") == 2


def with_constant(x):
    return np.exp(x @ kc.constant(np.eye(6, dtype="float32"))).sum(0)


def test_a_capture_keeps_its_constants_and_refuses_to_upload_them(gpus):
    jitted, x, stream = kc.jit(with_constant), tensor(X, "cuda:0"), gpus.default_streams[0]
    stream.is_capturing = True
    with pytest.raises(kc.DeviceError, match="call the function once before the capture"):
        jitted(x)
    stream.is_capturing = False
    jitted(x)
    stream.is_capturing = True
    jitted(x)
    del jitted, x
    gc.collect()
    assert [storage.nbytes() for storage in gpus.devices] == [6 * 6 * 4]


@pytest.mark.gpu
def test_a_torch_graph_replays_a_call_on_a_gpu(real_gpu):
    jitted, x, graph = kc.jit(with_constant), torch.ones(4, 6, device="cuda"), torch.cuda.CUDAGraph()
    jitted(x)
    with torch.cuda.graph(graph):
        result = jitted(x)
    del jitted
    gc.collect()
    later = [torch.full((36,), 7.0, device="cuda") for _ in range(8)]
    x.zero_()
    graph.replay()
    assert result.tolist() == [4] * 6
    assert all(bool((each == 7).all()) for each in later)


@pytest.mark.gpu
def test_a_call_follows_the_current_streams_work_on_a_gpu(real_gpu):
    jitted, x = kc.jit(np.negative), torch.zeros(1000, device="cuda")
    jitted(x), torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for value, call in enumerate((jitted, lambda x: jitted.submit(x).result()), 1):
            torch.cuda._sleep(1 << 30)
            assert float(call(x.fill_(value)).sum()) == -1000 * value


def test_torch_compile_breaks_its_graph_at_a_call(tmp_path):
    code = """
    import json, numpy as np, torch, kernelcache as kc

    @kc.jit(static="power")
    def scaled(x, power=2):
        return x**power * 2

    class Layer(torch.nn.Module):
        @kc.jit(static="self")
        def shifted(self, x):
            return x + 1

    warm, layer = kc.jit(np.negative), Layer()
    [warm(torch.ones(3)) for _ in range(3)]
    executable, graphs = kc.jit(np.square).compile(torch.ones(3)), []

    def backend(graph, inputs):
        graphs.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def model(x):
        return executable(layer.shifted(warm(scaled(x.abs(), power=3)))).neg()

    compiled = torch.compile(model, backend=backend)
    results = [compiled(torch.full((3,), value)).tolist() for value in (1.0, -2.0, 1.0, 0.0)]
    on_numpy = torch.compile(lambda x: scaled(x), backend=backend)(np.ones(2)).tolist()
    direct = torch.compile(scaled, backend=backend)(torch.ones(2)).tolist()
    # More kinds of call than Dynamo would compile one function for, before it warned.
    @torch.compile(backend=backend)
    def in_a_loop(x, first=kc.jit(lambda *arrays: arrays[0])):
        for count in range(1, 11):
            x = first(*[x] * count)

    in_a_loop(torch.ones(2))
    print(json.dumps([[each[0] for each in results], on_numpy, direct, graphs]))
    """
    # Dynamo leaves alone what has no file.
    (script := tmp_path / "job.py").write_text(textwrap.dedent(code))
    assert run("import runpy; runpy.run_path(sys.argv[1])", script) == (
        [[-1, -225, -1, -1], [2, 2], [2, 2], [["abs_1"], ["neg"]]],
        "",
    )


def test_the_autograd_example_has_the_right_gradient():
    x = torch.randn(8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(torch_autograd.SiLU.apply, x)


def test_a_bad_index_raises_before_anything_is_written(device):
    @kc.jit
    def step(table, ids):
        table[ids] += 1
        return table[ids]

    table = tensor(np.array([10, 20, 30]), device)
    for bad in (3, 100, -100):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds for axis 0 with size 3"):
            step(table, tensor(np.array([0, bad]), device))
        result = step(table, tensor(np.array([0, -1]), device))
    assert (result.tolist(), table.tolist()) == ([13, 33], [13, 20, 33])

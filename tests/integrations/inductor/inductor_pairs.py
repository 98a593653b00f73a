"""Pairs of programs that have the same key in torch, and other results. Each function is one pair.

    python inductor_pairs.py GROUP first|second

runs one side of every pair in a group, and prints the results. It knows nothing of kernelcache.
"""

import contextlib
import enum
import functools
import json
import math
import os
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch._inductor import config, decomposition, lowering, pattern_matcher
from torch._inductor.codegen.cpp import CppOverrides
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes import post_grad
from torch.distributed._functional_collectives import all_gather_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

aten = torch.ops.aten
GROUPS = {"inputs": [], "compiler": []}
GAIN = None


def pair(group):
    return lambda function: GROUPS[group].append(function) or function


def run(function, *arguments, **options):
    return torch.compile(function, fullgraph=True, **options)(*arguments)


def sine_of_zero(**options):
    return run(lambda x: x.sin(), torch.zeros(2), **options)[0].item()


@contextlib.contextmanager
def as_rank(rank):
    """Torch's fake group stands in for the other rank."""
    dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


@contextlib.contextmanager
def lowering_of_sine(function):
    with mock.patch.dict(lowering.lowerings):
        lowering.register_lowering(aten.sin.default, type_promotion_kind=None)(function)
        yield


@pair("inputs")
def rank_of_a_dtensor(second):
    with as_rank(int(second)) as mesh:
        everywhere = DTensor.from_local(torch.tensor([5.0, 6, 7, 8]), mesh, [Replicate()])
        halved = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
        return run(torch.mul, everywhere, halved).to_local().tolist()


@pair("inputs")
def rank_that_a_pass_bakes_in(second):
    with as_rank(int(second)) as mesh, config.patch(bucket_all_gathers_fx="all"):
        run(
            lambda x, y: all_gather_tensor(x, 0, mesh) @ all_gather_tensor(y, 0, mesh),
            torch.ones(1, 2),
            torch.ones(1, 2),
        )
        return counters["inductor"]["fxgraph_cache_hit"] if sys.argv[3:] != ["again"] else 0


@pair("inputs")
def unchanged_tensor_parallel_model(second):
    with as_rank(0) as mesh, torch.no_grad():
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in "ab"))
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        run(model, torch.ones(2, 2))
        return counters["inductor"]["fxgraph_cache_hit"] if sys.argv[3:] != ["again"] else int(second)


@pair("inputs")
def float_that_is_baked_in(second):
    compiled = torch.compile(lambda x, top: torch.clamp(x * top, max=top), dynamic=True, fullgraph=True)
    x = torch.tensor([0.5, 9.0], requires_grad=True)
    results = [compiled(x, top) for top in ((3.0, 6.0) if second else (2.0,))]
    for result in results:
        result.backward(torch.ones(2))
    return [result.tolist() for result in results]


@pair("inputs")
def overlap_of_arguments(second):
    def bump_one_and_read_the_other(a, b):
        a.add_(100)
        return b + 0.5

    numbers = torch.arange(5.0)
    return run(bump_one_and_read_the_other, numbers[:2], numbers[1:3] if second else numbers[2:4]).tolist()


@pair("inputs")
def offset_of_an_argument(second):
    window = torch.arange(10.0)[3 * second :][:6]
    return run(lambda x: -x.as_strided((2,), (1,), 3), window).tolist()


@pair("inputs")
def guard_from_before_the_compile(second):
    def unbounded(x):
        return x @ x.t()

    def bounded(x):
        if len(x) > 8:
            raise OverflowError
        return x @ x.t()

    x = torch.ones(3, 2)
    torch._dynamo.mark_dynamic(x, 0, **({"min": 2, "max": 50} if second else {}))
    return torch.compile(unbounded if second else bounded)(x).sum().item()


@pair("inputs")
def back_end_of_attention(second):
    q = torch.ones(1, 1, 4, 8)
    attend = torch.compile(lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q))
    with sdpa_kernel(SDPBackend.MATH if second else SDPBackend.FLASH_ATTENTION):
        attend(q)
        with torch.profiler.profile() as profile:
            attend(q)
    return "flash" if any("flash" in event.name for event in profile.events()) else "math"


@pair("inputs")
def dtype_that_autocast_defaults_to(second):
    def product(x):
        with torch.autocast("cpu"):
            return x @ x

    with torch.autocast("cpu", torch.float16 if second else torch.bfloat16, enabled=False):
        return str(run(product, torch.ones(0, 0)).dtype)


@pair("inputs")
def default_of_a_custom_op(second):
    @torch.library.custom_op("pairs::shift", mutates_args=())
    def shift(x: torch.Tensor, by: float = 8.0 if second else 1.0) -> torch.Tensor:
        return x + by

    shift.register_fake(lambda x, by=0: torch.empty_like(x))
    return run(lambda x: shift(x), torch.zeros(1)).item()


@pair("inputs")
def shape_of_a_custom_ops_result(second):
    @torch.library.custom_op("pairs::ones", mutates_args=())
    def ones(x: torch.Tensor) -> torch.Tensor:
        return torch.ones(2 + second, 2)

    ones.register_fake(lambda x: x.new_empty(2 + second, 2))
    return run(lambda x: ones(x) @ x, torch.ones(2, 2)).sum().item()


@torch.compiler.allow_in_graph
def power(x):
    return functools.reduce(torch.mm, [x] * GAIN)


class Power(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return power(x)

    @staticmethod
    def backward(context, gradient):
        return gradient


@pair("inputs")
def python_that_tracing_runs(second):
    global GAIN
    GAIN = 2 + second
    ways = [
        lambda x: checkpoint(lambda y: power(y), x, use_reentrant=False),
        lambda x: Power.apply(x),
        lambda x: power(x),
    ]
    results = [run(way, torch.ones(2, 2, requires_grad=True)) for way in ways]
    for result in results:
        result.backward(torch.ones(2, 2))
    return [result.mean().item() for result in results]


@pair("inputs")
def graph_that_is_retained(second):
    """The backward graph overwrites what was saved for it, unless the first pass retains that."""
    sums = []
    for has_autograd_entry in (True, False):
        torch._dynamo.reset()
        x = torch.ones(2, 2, requires_grad=True)
        with torch._functorch.config.patch(enable_autograd_cache=has_autograd_entry):
            result = run(lambda x: (x @ x).square() @ x, x)
            for retains in (True, False) if second else (False,):
                result.backward(torch.ones(2, 2), retain_graph=retains)
        sums.append(x.grad.sum().item())
    return sums


@pair("inputs")
def handlers_that_loss_parallel_installs(second):
    with as_rank(0) as mesh, loss_parallel() if second else contextlib.nullcontext():
        scores = DTensor.from_local(torch.zeros(1, 3), mesh, [Shard(1)])
        return run(lambda x: x.log_softmax(1), scores).to_local().shape[1]


@pair("inputs")
def layout_that_a_custom_op_is_given(second):
    @torch.library.custom_op("inductor::second_in_memory", mutates_args=())
    def second_in_memory(x: torch.Tensor) -> torch.Tensor:
        return x.as_strided((), (), 1).clone()

    second_in_memory.register_fake(lambda x: x.new_empty(()))
    if second:
        lowering.make_fallback(second_in_memory._opoverload, lowering.require_contiguous, warn=False)
    return run(lambda x: second_in_memory(x.t()), torch.tensor([[0.0, 1], [2, 3]])).item()


@pair("compiler")
def lowering_on_the_first_node(second):
    with contextlib.nullcontext() if second else lowering_of_sine(lambda x: lowering.lowerings[aten.add](x, 7.0)):
        return sine_of_zero()


@pair("compiler")
def value_that_a_lowering_captures(second):
    options = {"add": 2.0 + second}
    with lowering_of_sine(lambda x: lowering.lowerings[aten.add](x, options["add"])):
        return sine_of_zero()


@pair("compiler")
def variable_that_a_lowering_reads(second):
    with (
        mock.patch.dict(os.environ, ADD=str(2 + second)),
        lowering_of_sine(lambda x: lowering.lowerings[aten.add](x, float(os.environ["ADD"]))),
    ):
        return sine_of_zero()


@pair("compiler")
def torchs_lowering_of_another_op(second):
    with mock.patch.dict(
        lowering.lowerings, {aten.sin.default: lowering.lowerings[aten.cos.default]} if second else {}
    ):
        return sine_of_zero()


@pair("compiler")
def decomposition_on_the_second_node(second):
    with mock.patch.dict(decomposition.decompositions):
        if second:
            decomposition.register_decomposition(aten.sin.default)(lambda x: x + 3.0)
        decomposition.fast_random_decomps.cache_clear()
        result = sine_of_zero()
    decomposition.fast_random_decomps.cache_clear()
    return result


@pair("compiler")
def patch_that_takes_torchs_name(second):
    @functools.wraps(CppOverrides.sin)
    def sin(x):
        return f"{x} + {4 + second}"

    with mock.patch.object(CppOverrides, "sin", staticmethod(sin)):
        return sine_of_zero()


@pair("compiler")
def torchs_function_under_another_name(second):
    with mock.patch.object(CppOverrides, "sin", vars(CppOverrides)["cos" if second else "sin"]):
        return sine_of_zero()


@pair("compiler")
def pattern(second):
    patterns = post_grad.pass_patterns[1]

    def handler(match, x):
        match.output_node().target = aten.cos.default if second else aten.tan.default

    sine = pattern_matcher.CallFunction(aten.sin.default, pattern_matcher.Arg())
    pattern_matcher.register_graph_pattern(sine, pass_dict=patterns)(handler)
    result = sine_of_zero()
    patterns.patterns["call_function", aten.sin.default].pop()
    return result


class Replace(CustomGraphPass):
    def __init__(self, op):
        self.op = op

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = self.op

    def uuid(self):
        return "never changed"


@pair("compiler")
def pass_whose_uuid_is_stale(second):
    with config.patch(post_grad_custom_post_pass=Replace(aten.cos.default if second else aten.tan.default)):
        return sine_of_zero()


@pair("compiler")
def stage_that_a_back_end_passes(second):
    def inner(graph, *rest, **more):
        Replace(aten.cos.default if second else aten.tan.default)(graph.graph)
        graph.recompile()
        return compile_fx_inner(graph, *rest, **more)

    return sine_of_zero(backend=functools.partial(compile_fx, inner_compile=inner))


@pair("compiler")
def table_that_a_back_end_passes(second):
    table = {aten.sin.default: torch.cos if second else torch.tan}
    return sine_of_zero(backend=functools.partial(compile_fx, decompositions=table))


@pair("compiler")
def kernel_in_the_dispatcher(second):
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        if second:
            library.impl("sin", lambda x: x + 3.0, "Functionalize")
        return sine_of_zero()


@pair("compiler")
def kernel_in_python(second):
    with mock.patch.dict(aten.sin.default.py_kernels):
        if second:
            aten.sin.default.py_impl(torch._C.DispatchKey.AutogradCPU)(lambda x: x + math.floor(3.5))
        result = sine_of_zero()
    aten.sin.default._dispatch_cache.clear()
    return result


def square_of_ones():
    """Gives 2, unless the job has changed what a matrix product is. It needs no C++."""
    return run(lambda x: x @ x, torch.ones(2, 2))[0, 0].item()


@contextlib.contextmanager
def product_as(function):
    decomposition.fast_random_decomps.cache_clear()
    with mock.patch.dict(decomposition.decompositions, {aten.mm.default: function}):
        yield
    decomposition.fast_random_decomps.cache_clear()


class Scale(enum.Enum):
    ONLY = 1

    def value_now(self):
        return GAIN


@pair("compiler")
def values_behind_a_module_an_enum_and_a_class_of_torchs(second):
    global GAIN
    GAIN, library, results = 2 + second, types.ModuleType("library"), []
    library.__version__ = GAIN
    for gain in (lambda: library.__version__, Scale.ONLY.value_now, lambda: CppOverrides.gain):
        torch._dynamo.reset()
        with (
            mock.patch.object(CppOverrides, "gain", GAIN, create=True),
            product_as(lambda x, y, gain=gain: torch.addmm(x, x, y, beta=0, alpha=gain())),
        ):
            results.append(square_of_ones())
    return results


@pair("compiler")
def copy_of_the_decompositions_that_is_in_use(second):
    if not second:
        decomposition.select_decomp_table()[aten.mm.default] = lambda x, y: torch.addmm(x, x, y)
    result = square_of_ones()
    decomposition.fast_random_decomps.cache_clear()
    return result


@pair("compiler")
def custom_op_that_a_decomposition_calls(second):
    with torch.library._scoped_library("pairs", "FRAGMENT") as library:
        library.define("product(Tensor x, Tensor y) -> Tensor")
        library.impl("product", lambda x, y: torch.addmm(x, x, y, beta=1 + second), "CompositeImplicitAutograd")
        with product_as(lambda x, y: torch.ops.pairs.product(x, y)):
            return square_of_ones()


class Marked(torch.nn.Module):
    def forward(self, x):
        return x @ x


class Unmarked(Marked):
    pass


class OnlyInMarked(Replace):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.mm.default):
            if "Marked" in str(node.meta["nn_module_stack"]):
                node.target, node.args = self.op, (node.args[0], *node.args)


@pair("compiler")
def pass_that_asks_where_a_node_came_from(second):
    layer = Marked() if second else Unmarked()
    with config.patch(post_grad_custom_post_pass=OnlyInMarked(aten.addmm.default)):
        return run(lambda x: layer(x), torch.ones(2, 2))[0, 0].item()


@pair("compiler")
def default_of_torchs_function(second):
    leaky_relu = torch.nn.functional.leaky_relu
    usual, leaky_relu.__defaults__ = leaky_relu.__defaults__, (0.25 if second else 0.5, False)
    result = run(lambda x: leaky_relu(x), -torch.ones(1)).item()
    leaky_relu.__defaults__ = usual
    return result


if __name__ == "__main__":
    results = {}
    for function in GROUPS[sys.argv[1]]:
        torch._dynamo.reset()
        counters.clear()
        results[function.__name__] = function(sys.argv[2] == "second")
    print(json.dumps(results))

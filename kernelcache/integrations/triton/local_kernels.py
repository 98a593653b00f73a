"""Proves that a kernel cannot wait for another GPU, or signal one: it uses only operations that are listed here."""

import ast
import inspect
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import triton.language as tl

from kernelcache.integrations.triton.details import is_jit_function
from kernelcache.integrations.triton.global_values import home_of, is_plain, is_tritons
from kernelcache.integrations.triton.globals_read import globals_of, source_of

# Each of these ends by itself. An atomic that only accumulates is no way to wait, where every loop is counted.
_OPERATIONS = frozenset(
    """
    abs add advance arange argmax argmin associative_scan assume atomic_add atomic_and atomic_max atomic_min atomic_or
    atomic_xor bitonic_merge broadcast broadcast_to cast cat cdiv ceil clamp cos cumprod cumsum debug_barrier
    device_assert device_print div_rn dot dot_scaled erf exp exp2 expand_dims expect_zero fdiv flip floor fma full
    gather histogram interleave item join load load_tensor_descriptor log log2 logical_and logical_or make_block_ptr
    make_tensor_descriptor map_elementwise max max_constancy max_contiguous maximum min minimum mul multiple_of
    next_power_of_2 num_programs permute program_id ravel reduce reduce_or reshape rsqrt sigmoid sin softmax sort split
    sqrt sqrt_rn squeeze static_assert static_print store store_tensor_descriptor sub sum swizzle2d to to_tensor topk
    trans umulhi unsqueeze view where xor_sum zeros zeros_like gdc_launch_dependents gdc_wait
    """.split()  # noqa: SIM905
)
# Modules that hold only arithmetic, or what is worked out before the kernel runs.
_ARITHMETIC = (".libdevice", ".language.math", ".language.random", ".language.target_info")
# With these a function could reach an operation that its text does not name.
_INDIRECT = ("getattr", "_semantic", "_builder", "_generator")


def doubt_about(kernel: Any, arguments: Iterable[tuple[str, object]]) -> str:
    """Names something that a kernel can run and that is not known to be local, or returns "".

    Raises Uncacheable if it cannot tell what the kernel runs.
    """
    read = globals_of(kernel, [(name, each) for name, value in arguments for each in _code_in(value)])
    doubts = [getattr(each, "__name__", repr(each)) for each in read.library if not _is_local(each)]
    doubts += [doubt for each in read.functions for doubt in _doubts_in(ast.parse(source_of(each)))]
    return doubts[0] if doubts else ""


def _code_in(value: Any) -> Iterator[object]:
    """Yields an argument, or its items, unless it is only data for the launch."""
    if isinstance(value, tuple):
        yield type(value)
        yield from (each for item in value for each in _code_in(item))
    elif not (is_plain(value) or hasattr(value, "data_ptr") or hasattr(value, "block_shape")):
        yield value


def _is_local(member: Any) -> bool:
    if isinstance(member, ModuleType):
        return not is_tritons(member.__name__) or member.__name__.endswith(_ARITHMETIC)
    if not callable(member) or isinstance(member, tl.constexpr):
        return True
    home = home_of(member if is_jit_function(member) else inspect.unwrap(member))
    if not is_tritons(home) or home.endswith(_ARITHMETIC):
        return True
    if isinstance(member, type):
        return getattr(tl, member.__name__, None) is member or member is tl.PropagateNan
    return not home.startswith("triton.experimental") and getattr(member, "__name__", "") in _OPERATIONS


def _doubts_in(function: ast.AST) -> Iterator[str]:
    for node in ast.walk(function):
        match node:
            case ast.While() if not _is_counted(node):
                yield "a `while` loop that is not counted"
            case ast.keyword(arg="volatile") | ast.Constant(value="sys" | "acquire" | "release" | ".cv"):
                yield "an access that is ordered with other devices"
            # Most operations are also methods of a tensor.
            case ast.Attribute(attr=name) if _is_method(name) and name not in _OPERATIONS:
                yield name
            case ast.Name(id=name) | ast.arg(arg=name) if name in _INDIRECT:
                yield name


def _is_method(name: str) -> bool:
    return inspect.isfunction(getattr(tl.tensor, name, None)) and name != "__init__"


def _is_counted(loop: ast.While) -> bool:
    """Whether a loop is `while i < end:` with `i += step` in it, where nothing else in it changes any of the three."""
    test = loop.test
    if not (isinstance(test, ast.Compare) and isinstance(test.left, ast.Name)):
        return False
    if [type(each) for each in test.ops] not in ([ast.Lt], [ast.LtE]):
        return False
    steps = (each for each in loop.body if isinstance(each, ast.AugAssign) and isinstance(each.op, ast.Add))
    step = next((each for each in steps if ast.unparse(each.target) == test.left.id), None)
    if step is None:
        return False
    read = [*ast.walk(test), *ast.walk(step.value)]
    names = {each.id for each in read if isinstance(each, ast.Name)}
    stored = (each for each in ast.walk(loop) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    is_fixed = all(each is step.target or each.id not in names for each in stored)
    return is_fixed and not any(isinstance(each, ast.Call) for each in read)

"""Proves that a hook, a heuristic or a grid cannot wait for another process: it uses only what is listed here.

It reads bytecode, since most of these are lambdas, whose source cannot be told from the rest of their line.
"""

import builtins
import dis
import functools
import inspect
import sys
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from kernelcache.integrations.triton.global_values import closure_of, is_plain

# By module. None of them loops without end, or calls anything but its arguments.
_FUNCTIONS = {
    "builtins": "abs all any bool dict divmod enumerate float int isinstance len list max min pow range round set "
    "sorted str sum tuple zip AssertionError KeyError RuntimeError TypeError ValueError",
    "math": "ceil floor gcd log log2 pow prod sqrt",
    "torch": "Tensor empty empty_like zeros zeros_like",
    "torch.cuda": "current_device get_device_capability get_device_properties",
    "triton": "cdiv next_power_of_2",
    "triton.testing": "do_bench do_bench_cudagraph",
}
# Attributes of a value that is not known until the call: those of containers, numbers, tensors and descriptors.
_ATTRIBUTES = frozenset(
    """
    append get items keys values update bit_length
    shape size stride strides numel dim ndim dtype device element_size itemsize data_ptr is_contiguous zero_ fill_ copy_
    clone base block_shape multi_processor_count major minor name num_warps num_ctas num_stages
    """.split()  # noqa: SIM905
)
_LOADS_A_NAME = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_LOADS_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_MAX_VALUES = 10_000


class _Doubt(Exception):
    """Something is not known to be local. The message names it."""


def doubt_about(function: object) -> str:
    """Names something that a function can run and that is not known to be local, or returns ""."""
    try:
        _Proof().check(function, "a function")
    except _Doubt as doubt:
        return str(doubt)
    return ""


class _Proof:
    """Checks values, and all that can be reached from them."""

    def __init__(self) -> None:
        listed = ((sys.modules.get(module), names.split()) for module, names in _FUNCTIONS.items())
        found = (getattr(module, name, None) for module, names in listed for name in names)
        # By id. Holding each value keeps its id from being used again.
        self._checked = {id(each): each for each in found}

    def check(self, value: Any, name: str) -> None:
        """Raises _Doubt unless a value is data, or a function that uses only what is listed."""
        if id(value) in self._checked or is_plain(value) or _is_tensor_or_device(value):
            return
        self._checked[id(value)] = value
        if len(self._checked) > _MAX_VALUES:
            raise _Doubt("too many values to check")
        inside: list[object]
        if type(value) is FunctionType:
            self._check_code(value.__code__, value.__globals__, closure_of(value))
            inside = [value.__defaults__, value.__kwdefaults__]
        elif type(value) is functools.partial:
            inside = [value.func, value.args, value.keywords]
        elif type(value) is dict:
            inside = [*value, *value.values()]
        elif type(value) in (list, tuple, set, frozenset):
            inside = list(value)
        else:
            raise _Doubt(name)
        for each in inside:
            self.check(each, name)

    def _check_code(self, code: CodeType, names: Mapping[str, object], closure: Mapping[str, object]) -> None:
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        _check_loops(instructions)
        while instructions:
            instruction = instructions.pop(0)
            name = instruction.argval
            if instruction.opname in _LOADS_A_NAME:
                scope = closure if instruction.opname == "LOAD_DEREF" else names if name in names else vars(builtins)
                if name in scope:
                    self._check_reference(scope[name], name, instructions)
            elif instruction.opcode in dis.hasname and not (
                "ATTR" in instruction.opname or "METHOD" in instruction.opname
            ):
                raise _Doubt(f"an import of, or a change to, {name}")
            elif instruction.opcode in dis.hasname and name not in _ATTRIBUTES:
                raise _Doubt(f".{name}")
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._check_code(inner, names, closure)

    def _check_reference(self, value: Any, path: str, following: list[dis.Instruction]) -> None:
        """Checks what a name and the attributes after it stand for. Those that it can look up leave `following`."""
        while following and following[0].opname in _LOADS_AN_ATTRIBUTE and not following[0].is_jump_target:
            name = following[0].argval
            is_stored = isinstance(value, ModuleType | SimpleNamespace) or name in getattr(value, "__dict__", ())
            if not is_stored:
                break
            # A property is not run, and so is itself what is checked.
            value, path = inspect.getattr_static(value, name, value), f"{path}.{name}"
            following.pop(0)
        self.check(value, path)


def _check_loops(instructions: list[dis.Instruction]) -> None:
    """Raises _Doubt for a jump back to anything but the head of a `for`, whose items are all there when it starts."""
    for instruction in instructions:
        if "BACKWARD" in instruction.opname:
            target = next(each for each in instructions if each.offset >= instruction.argval)
            if target.opname != "FOR_ITER" and "NO_INTERRUPT" not in instruction.opname:
                raise _Doubt("a `while` loop")


def _is_tensor_or_device(value: object) -> bool:
    """Whether a value is one of torch's or Triton's own. A subclass of a tensor can make any method a collective."""
    kind = type(value)
    is_of_library = kind.__module__.partition(".")[0] in ("torch", "triton")
    return is_of_library and kind.__name__ in (
        "Tensor",
        "Parameter",
        "Size",
        "device",
        "MockTensor",
        "TensorDescriptor",
    )

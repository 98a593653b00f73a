"""Answers: the names of torch's functions and ops, and which code is not foreign, each worked out once."""

import functools
import types
from typing import Any

import torch

from kernelcache.integrations.inductor.proof import ownership
from kernelcache.integrations.inductor.proof.captured import PLAIN, cell_content
from kernelcache.integrations.inductor.proof.ownership import OPS

_GIVEN_TO_A_FACTORY = frozenset(
    map(id, (str, types.FunctionType, types.BuiltinFunctionType, torch._ops.OpOverload, torch._ops.OpOverloadPacket))
)
_MAX_WRAPPERS = 6


class Answers:
    """What the searches of one round have worked out. Torch's modules and tables lead to the same code many times."""

    def __init__(self) -> None:
        # Each holds its objects, which keeps their ids their own.
        self.cleared: dict[int, object] = {}
        self._names: dict[int, tuple[str, object]] = {}
        self._ops: dict[int, tuple[str, bool, object]] = {}

    def name_of_own(self, code: Any, depth: int = 0) -> str:
        """Names one of torch's functions by its definition. One that a factory made is named by what it was given."""
        kind = type(code)
        if kind is types.FunctionType:
            name = f"{code.__code__.co_qualname} {code.__code__.co_firstlineno}"
            if code.__closure__ is None or depth >= _MAX_WRAPPERS:
                return name
            if depth == 0 and id(code) in self._names:
                return self._names[id(code)][0]
            for each in map(cell_content, code.__closure__):
                if id(type(each)) in _GIVEN_TO_A_FACTORY:
                    name += f" ({self.name_of_own(each, depth + 1)})"
            if depth == 0:
                self._names[id(code)] = name, code
            return name
        if kind in (staticmethod, classmethod):
            return self.name_of_own(code.__func__, depth)
        if kind is functools.partial:
            parts = (code.func, *code.args, *code.keywords.values())
            return " ".join([*(self.name_of_own(each, depth + 1) for each in parts), *code.keywords])
        if issubclass(kind, OPS):
            return self.about_op(code)[0]
        return str(code) if kind in PLAIN else ownership.name_of(code)

    def about_op(self, op: object) -> tuple[str, bool, object]:
        """Returns an op's name, whether it is a custom op, and the op."""
        if id(op) not in self._ops:
            self._ops[id(op)] = str(op), ownership.is_custom_op(op), op
        return self._ops[id(op)]

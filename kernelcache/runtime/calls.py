"""Reads a call's arguments: the same call gives the same signature, however it is spelled."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from kernelcache.backends.base import Device
from kernelcache.backends.cpu.device import CPU
from kernelcache.backends.cuda.device import gpu
from kernelcache.errors import ArgumentError, TraceError
from kernelcache.graph import blame
from kernelcache.graph.spec import Spec
from kernelcache.graph.trees import Flat, Static

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: tuple[Hashable, ...]
    arrays: list[Any]
    numbers: list[Any]
    # None if no argument is a real array.
    device: Device | None
    has_specs: bool


class Parameters:
    def __init__(self, function: Callable[..., Any], static: str | Iterable[str]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = []
        self.positional = [each.name for each in parameters if each.kind in _POSITIONAL]
        self._by_position_only = sum(each.kind is each.POSITIONAL_ONLY for each in parameters)
        # A function that takes **kwargs can see their order.
        self._takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._static = tuple(static) if isinstance(static, Iterable) and not isinstance(static, str) else (static,)
        for name in self._static:
            if not isinstance(name, str) or (name not in named and not self._takes_any_keyword):
                raise ArgumentError(f"static= takes parameter names, and {name!r} is not one of: {', '.join(named)}")

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if kwargs:
            args, kwargs = self._in_order(args, kwargs)
        if self._static:
            marked = [Static(value) if name in self._static else value for name, value in zip(self.positional, args)]
            args = (*marked, *args[len(marked) :])
            kwargs = {name: Static(value) if name in self._static else value for name, value in kwargs.items()}
        flat = Flat()
        try:
            for value in args:
                flat.add(value)
            for name, value in kwargs.items():
                flat.tokens.append(("keyword", name))
                flat.add(value)
            return Call(args, kwargs, tuple(flat.tokens), flat.arrays, flat.numbers, *_device_of(flat.arrays))
        except TraceError as error:
            raise blame.located(str(error), blame.current_line()) from None

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = dict(kwargs)
        while self._by_position_only <= len(args) < len(self.positional) and self.positional[len(args)] in kwargs:
            args = (*args, kwargs.pop(self.positional[len(args)]))
        return args, kwargs if self._takes_any_keyword else dict(sorted(kwargs.items()))


def _device_of(arrays: list[Any]) -> tuple[Device | None, bool]:
    found: Device | None = None
    has_specs = False
    for array in arrays:
        if type(array) is Spec:
            has_specs = True
            continue
        device: Device = CPU if isinstance(array, np.ndarray) else gpu(array.device.id)
        if found is not None and device is not found:
            raise TraceError(f"the arguments are on mixed devices, {found} and {device}; move them to one")
        found = device
    return found, has_specs

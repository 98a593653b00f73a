"""Reads a call's arguments: the same call gives the same signature, however it is spelled."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from kernelcache.errors import ArgumentError, TraceError
from kernelcache.jitting.devices.choice import check_device, device_at, resolve_device
from kernelcache.jitting.devices.cpu import CPU
from kernelcache.jitting.devices.device import Device
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.libraries import CUPY, NUMPY, SPECS, TORCH, Library, library_of_array
from kernelcache.jitting.tracing.trees import Flat, Snapshots, Static, Treatment

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Call(NamedTuple):
    """One call's arguments, with their signature, their arrays and numbers in order, and their device."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    signature: tuple[Hashable, ...]
    arrays: list[Any]
    numbers: list[Any]
    # The library whose arrays the results are.
    library: Library
    # None if neither a real array nor the `device` option decides it.
    device: Device | None
    has_specs: bool
    # The positions of the host arrays that must be copied to the device.
    to_copy: tuple[int, ...]
    objects: Snapshots
    static_numbers: dict[str, list[Hashable]]


class Parameters:
    """A jitted function's parameters and its `static` and `device` options, by which it reads each call."""

    def __init__(self, function: Callable[..., Any], static: str | Iterable[str], device: str | None) -> None:
        self.device = None if device is None else check_device(device)
        self.treatment = Treatment()
        self._resolved: dict[Library, Device] = {}
        # A function that takes **kwargs can see their order.
        self.positional, self._by_position_only, keywords, self._takes_any_keyword = _parameters_of(function)
        named = self.positional + keywords
        self.static = tuple(static) if isinstance(static, Iterable) and not isinstance(static, str) else (static,)
        for name in self.static:
            if not isinstance(name, str) or (name not in named and not self._takes_any_keyword):
                raise ArgumentError(f"static= takes parameter names, and {name!r} is not one of: {', '.join(named)}")

    def treating(self, treatment: Treatment) -> "Parameters":
        """Returns a copy that reads objects in another way. An Executable goes on reading them as it did."""
        changed = copy.copy(self)
        changed.treatment = treatment
        return changed

    def arranged(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Normalizes arguments: keywords become positional where they can, and static ones are wrapped in Static."""
        if kwargs:
            args, kwargs = self._in_order(args, kwargs)
        if self.static:
            marked = [Static(value) if name in self.static else value for name, value in zip(self.positional, args)]
            args = (*marked, *args[len(marked) :])
            kwargs = {name: Static(value) if name in self.static else value for name, value in kwargs.items()}
        return args, kwargs

    def stays_on(self, device: Device, call: Call) -> bool:
        """Whether a later call with such arguments must run on that device too, whichever is current by then."""
        return self.device != "cuda" and device is (call.device or CPU)

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, on_device: bool = True) -> Call:
        """Flattens the result of `arranged` into a Call, and finds its device.

        With `on_device` false, the function's `device` option is not resolved, since that GPU may be absent.
        """
        try:
            flat = _flatten(args, kwargs, Flat(self.treatment))
            placed = self._place(flat.arrays, on_device)
            return Call(
                args, kwargs, tuple(flat.tokens), flat.arrays, flat.numbers, *placed, flat.objects, flat.static_numbers
            )
        except TraceError as error:
            raise blame.located(str(error), blame.current_line()) from None

    def read_again(self, call: Call) -> Call:
        """Returns a call as these parameters would have read it, whatever has become of its objects since."""
        flat = _flatten(call.args, call.kwargs, Flat(self.treatment, call.objects))
        return call._replace(
            signature=tuple(flat.tokens), numbers=flat.numbers, objects=flat.objects, static_numbers=flat.static_numbers
        )

    def _place(self, arrays: list[Any], on_device: bool) -> tuple[Library, Device | None, bool, tuple[int, ...]]:
        """Returns a call's library and device, whether it has Specs, and the positions of the host arrays to copy in.

        Host arrays count as copied in even if the GPU is absent, so that the same kernels are planned.
        """
        libraries = list(map(library_of_array, arrays))
        copies_in = self.device not in (None, "cpu")
        common = _common_library(set(libraries), copies_in)
        found, has_specs, to_copy = self._chosen_device(common) if on_device else None, False, tuple[int, ...]()
        for position, (array, library) in enumerate(zip(arrays, libraries)):
            if not library.has_values(array):
                has_specs = True
            elif (index := library.gpu_of(array)) is None and copies_in:
                to_copy += (position,)
            elif found is None:
                found = device_at(index, library)
            elif (device := device_at(index, library)) is not found:
                raise TraceError(f"the call is on mixed devices, {found} and {device}; move its arrays to one")
        return common, found, has_specs, to_copy

    def _chosen_device(self, library: Library) -> Device | None:
        """Returns the device that the `device` option names, if any.

        Only "cuda" can mean another device at the next call, so only it costs a hot call a driver query.
        """
        if self.device is None:
            return None
        if self.device == "cuda" or library not in self._resolved:
            device = self._resolved[library] = resolve_device(self.device, library)
            return device
        return self._resolved[library]

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = dict(kwargs)
        while self._by_position_only <= len(args) < len(self.positional) and self.positional[len(args)] in kwargs:
            args = (*args, kwargs.pop(self.positional[len(args)]))
        return args, kwargs if self._takes_any_keyword else dict(sorted(kwargs.items()))


def _flatten(args: tuple[Any, ...], kwargs: dict[str, Any], flat: Flat) -> Flat:
    try:
        for value in args:
            flat.add(value)
        for name, value in kwargs.items():
            flat.tokens.append(("keyword", name))
            flat.add(value)
    except RecursionError:
        raise TraceError("an argument is nested too deeply; pass only the parts that the function needs") from None
    return flat


def _parameters_of(function: Callable[..., Any]) -> tuple[list[str], int, list[str], bool]:
    """Returns the positional parameters, how many are only that, the keyword-only ones, and if there is **kwargs."""
    # `inspect` takes ten times as long, and is needed only for a wrapper or for what is no function.
    if type(function) is FunctionType and not vars(function):
        code = function.__code__
        names, count = list(code.co_varnames), code.co_argcount
        keywords = names[count : count + code.co_kwonlyargcount]
        return names[:count], code.co_posonlyargcount, keywords, bool(code.co_flags & inspect.CO_VARKEYWORDS)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        parameters = []
    return (
        [each.name for each in parameters if each.kind in _POSITIONAL],
        sum(each.kind is each.POSITIONAL_ONLY for each in parameters),
        [each.name for each in parameters if each.kind is each.KEYWORD_ONLY],
        any(each.kind is each.VAR_KEYWORD for each in parameters),
    )


def _common_library(libraries: set[Library], copies_in: bool) -> Library:
    """Returns the library of a call's results, or raises TraceError if tensors are mixed with other arrays."""
    if TORCH not in libraries:
        return CUPY if CUPY in libraries or copies_in else NUMPY
    for other in libraries - ({TORCH, SPECS, NUMPY} if copies_in else {TORCH, SPECS}):
        raise TraceError(
            f"the call mixes {TORCH.name} and {other.name}; wrap those in torch.as_tensor, which copies nothing"
        )
    return TORCH

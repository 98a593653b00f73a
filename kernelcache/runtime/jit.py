"""jit: trace once for each signature, and compile once for all processes."""

import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar, overload

from kernelcache.backends.cpu.device import CPU
from kernelcache.backends.targets import resolve_target
from kernelcache.cache.cache import Cache, tiers_of
from kernelcache.cache.table import Table
from kernelcache.errors import ArgumentError
from kernelcache.graph.host import TypesChanged
from kernelcache.graph.nodes import tracing
from kernelcache.graph.trace import Trace, trace
from kernelcache.runtime.calls import Call, Parameters
from kernelcache.runtime.executable import Executable
from kernelcache.runtime.kernels import Kernels

P = ParamSpec("P")
R = TypeVar("R")

# Signatures kept for one function. Past this it is traced again, but not compiled again.
SIGNATURES = 1024


class Jitted(Generic[P, R]):
    """A function that runs as fused kernels on the device that its arrays are on."""

    def __init__(self, function: Callable[P, R], cache: Cache | None, static: str | Iterable[str]) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, not {function!r:.80}")
        if cache is not None:
            tiers_of(cache)
        functools.update_wrapper(self, function)
        self._function = function
        self._name = str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
        self._cache = cache
        self._parameters = Parameters(function, static)
        self._traces: Table[Hashable, Trace] = Table(SIGNATURES)
        self._executables: Table[Hashable, Executable] = Table(SIGNATURES)

    def __repr__(self) -> str:
        return f"<jitted {self._name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """Pickled by name, as a function is, so that it can be sent to a worker process."""
        return str(getattr(self, "__qualname__", self._name))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.graph is not None:
            return self._function(*args, **kwargs)
        call = self._parameters.read(args, kwargs)
        target = (call.device or CPU).target
        variant: Hashable = call.signature
        while True:
            executable = self._executables.get((variant, target))
            if executable is None:
                executable = self._executables.insert((variant, target), self._compile(call, target))
            try:
                run: Callable[[], R] = executable._bind(call)
            except TypesChanged as changed:
                variant = (variant, changed.args)
            else:
                return run()

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Executable:
        """Looks up or compiles the kernels for these arrays or Specs. It needs no GPU and loads nothing.

        The target defaults to the arrays' device, and for Specs alone to the CPU.
        """
        if tracing.graph is not None:
            raise ArgumentError("compile cannot be called inside a jitted function")
        call = self._parameters.read(args, kwargs)
        return self._compile(call, (call.device or CPU).target if target is None else resolve_target(target))

    def _compile(self, call: Call, target: str) -> Executable:
        kernels = Kernels(self._name, target, tiers_of(self._cache))
        with kernels.timed("trace"):
            traced = self._trace(call)
        return Executable(traced, call, self._parameters, kernels)

    def _trace(self, call: Call) -> Trace:
        variant: Hashable = call.signature
        while (known := self._traces.get(variant)) is not None:
            try:
                known.graph.host.evaluate(call.numbers)
                return known
            except TypesChanged as changed:
                variant = (variant, changed.args)
        return self._traces.insert(variant, trace(self._function, call.args, call.kwargs, self._parameters.positional))


@overload
def jit(
    function: Callable[P, R], /, *, cache: Cache | None = None, static: str | Iterable[str] = ()
) -> Jitted[P, R]: ...
@overload
def jit(
    *, cache: Cache | None = None, static: str | Iterable[str] = ()
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, *, cache: Cache | None = None, static: str | Iterable[str] = ()) -> Any:
    """Makes a NumPy-style function run as cached, fused kernels. Use it as `@jit` or `@jit(static=...)`.

    `static` names the arguments that the function may branch on: it is traced once for each of their
    values. Globals and closure values are read when it is traced, and not again.
    """
    if function is None:
        return lambda function: Jitted(function, cache, static)
    return Jitted(function, cache, static)

"""jit: trace once for each signature, and compile once for all processes."""

import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, ParamSpec, Self, SupportsIndex, TypeVar, overload

from kernelcache.cache.cache import Cache
from kernelcache.cache.default import check_cache, or_default
from kernelcache.compilers.targets import stand_ins
from kernelcache.errors import ArgumentError
from kernelcache.jitting import dynamo
from kernelcache.jitting.calls import Call, Parameters
from kernelcache.jitting.devices.choice import target_named
from kernelcache.jitting.devices.cpu import CPU
from kernelcache.jitting.executable import Executable
from kernelcache.jitting.kernels import Kernels
from kernelcache.jitting.shortcuts import MISS, Shortcuts
from kernelcache.jitting.state.rule import AliasesChanged, ReachedTwice, WatchedTrace, trace_watching_state
from kernelcache.jitting.tracing.host import TypesChanged
from kernelcache.jitting.tracing.nodes import tracing
from kernelcache.jitting.tracing.trace import Aliases, trace
from kernelcache.jitting.tracing.trees import Snapshot, map_leaves, untraced_parts
from kernelcache.jitting.treatments import Attempt, Treatments
from kernelcache.support import log, threads
from kernelcache.support.job_signals import passed_on
from kernelcache.support.table import Table

P = ParamSpec("P")
R = TypeVar("R")
Names = str | Iterable[str]

# Signatures kept for one function. Past this it is traced again, but not compiled again.
SIGNATURES = 1024
# How often what a function reads may change before a warning says what that costs.
_QUIET_RETRACES = 20


class Jitted(Generic[P, R]):
    """A function that runs as fused kernels on the device that its arrays are on."""

    def __init__(self, function: Callable[P, R], cache: Cache | None, device: str | None, static: Names) -> None:
        if not callable(function):
            raise ArgumentError(f"jit takes a function, not {function!r:.80}")
        check_cache(cache)
        functools.update_wrapper(self, function)
        # It is among the attributes that were just copied, if `function` is jitted too.
        vars(self).pop("_portable", None)
        self._function = function
        self._name = str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
        self._cache = cache
        self._parameters = Parameters(function, static, device)
        self._options = cache, self._parameters.device, self._parameters.static
        self._has_static = bool(self._parameters.static)
        self._shortcuts = Shortcuts()
        self._traces: Table[Hashable, WatchedTrace] = Table(SIGNATURES)
        self._executables: Table[Hashable, Executable] = Table(SIGNATURES)
        self._treatments = Treatments()
        self._retraces = 0

    def __repr__(self) -> str:
        return f"<jitted {self._name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        # Dynamo cannot follow the making of a method, and would give up on the whole calling function.
        bind: Any = functools.partial if dynamo.is_tracing() else types.MethodType
        return bind(self, instance)

    def __copy__(self, memo: object = None) -> Self:
        """Returns this very object, as copying a function does."""
        return self

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        """Pickles it as its function would be pickled, so that it can be sent to a worker process."""
        name, module = str(getattr(self, "__qualname__", "")), sys.modules.get(self.__module__)
        if _attribute_at(module, name) is not self:
            return Jitted, (self._function, *self._options)
        # Before protocol 4, pickle could reach `_portable` only by pickling this object first.
        if self.__module__ != "__main__" or int(protocol) < 4 or type(self._function) is not types.FunctionType:
            return name
        return _from_portable, (name, self._portable, self._options)

    @functools.cached_property
    def _portable(self) -> types.FunctionType:
        """A copy of the function that has a name of its own, since the decorator has taken the function's.

        pickle saves it by that name. cloudpickle, which joblib uses, saves all that is in `__main__` by value.
        """
        function: Any = self._function
        copy = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__, copy.__doc__, copy.__module__ = function.__kwdefaults__, self.__doc__, self.__module__
        copy.__qualname__ = f"{function.__qualname__}._portable"
        vars(copy).update(vars(function))
        return copy

    @dynamo.breaks_graph
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the function as kernels, which are traced and compiled or found first if need be."""
        result: R
        if dynamo.MODULE in sys.modules:
            result = dynamo.unseen(self._call, args, kwargs)
        elif kwargs or self._has_static or tracing.graph is not None:
            result = self._call(args, kwargs)
        # The commonest call skips `_call`, since one more frame would show in its time.
        elif (result := self._shortcuts.run(args, kwargs)) is MISS:
            result = self._run(self._parameters.read(args, kwargs))
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        if tracing.graph is not None:
            return self._function(*args, **kwargs)
        args, kwargs = self._parameters.arranged(args, kwargs)
        result: R = self._shortcuts.run(args, kwargs)
        return self._run(self._parameters.read(args, kwargs)) if result is MISS else result

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Executable:
        """Looks up or compiles the kernels for these arrays or Specs. It needs no GPU and loads nothing.

        The target defaults to the function's or the arrays' device, and for Specs alone to the CPU.
        """
        return self._compilation(args, kwargs, target)()

    def compile_async(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Future[Executable]:
        """`compile`, on another thread."""
        return threads.compiling().submit(self._compilation(*_snapshot(args, kwargs), target))

    def submit(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls it on another thread, after all calls submitted earlier. On a GPU it is done when the device is.

        Leave the arrays as they are until then.
        """
        _refuse_while_tracing()
        call = self._parameters.read(*self._parameters.arranged(*_snapshot(args, kwargs)))
        return threads.running().submit((call.device or CPU).deferred(lambda: self._run(call)))

    def stream(self, batches: Iterable[Any], *, ahead: int = 2) -> Iterator[R]:
        """Yields the result for each batch in order, while up to `ahead` later ones are under way.

        A batch is a plain tuple of arguments, or else the one argument. None is taken until a result is asked for.
        """
        if not (isinstance(ahead, int) and ahead >= 0):
            raise ArgumentError(f"ahead must be a whole number from 0 up, not {ahead!r}")
        submit: Callable[..., Future[R]] = self.submit
        return threads.in_order(lambda batch: submit(*batch) if type(batch) is tuple else submit(batch), batches, ahead)

    def _run(self, call: Call) -> R:
        target = (call.device or CPU).target
        variant: Hashable = call.signature
        while True:
            executable = self._executables.get((variant, target))
            if executable is None or executable._reads.changed():
                signature = call.signature
                executable, call = self._compile(call, target, stand_ins(None, target))
                variant = variant if call.signature == signature else call.signature
                self._executables.discard((variant, target))
                self._executables.insert((variant, target), executable)
            try:
                run: Callable[[], R] = executable._bind(call, self._shortcuts)
            except TypesChanged as changed:
                variant = (variant, changed.args)
            except ReachedTwice:
                self._executables.discard((variant, target))
            else:
                executable._reads.write_again()
                return run()

    def _compilation(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None
    ) -> Callable[[], Executable]:
        """Returns a function that compiles on any thread. The current device is read now, on this one."""
        _refuse_while_tracing()
        call = self._parameters.read(*self._parameters.arranged(args, kwargs), on_device=target is None)
        resolved = (call.device or CPU).target if target is None else target_named(target, call.library)
        other_targets = stand_ins(target, resolved)
        return lambda: self._compile(call, resolved, other_targets, for_later=True)[0]

    @passed_on
    def _compile(
        self, call: Call, target: str, other_targets: tuple[str, ...], for_later: bool = False
    ) -> tuple[Executable, Call]:
        """Returns an Executable, and the call as that reads it."""
        kernels = Kernels(self._name, target, other_targets, or_default(self._cache))
        with kernels.timed("trace"):
            parameters, call, traced = self._trace_call(call)
            if for_later and traced.reads.changed():
                # The first trace has set something up, and stood for the first call alone.
                traced = self._trace(call)
        return Executable(traced, call, parameters, kernels), call

    def _trace_call(self, call: Call) -> Attempt:
        """Traces a call. If it has objects, this finds a way to read them that works, and keeps it for later calls."""
        if not call.objects:
            return Attempt(self._parameters, call, self._trace(call))
        attempt = self._treatments.attempt(self._parameters, call, self._trace, self._note_retrace)
        self._parameters = attempt.parameters
        return attempt

    def _trace(self, call: Call) -> WatchedTrace:
        """Returns a trace that holds for this call, which is made if there is none."""
        variant: Hashable = call.signature
        aliases: Aliases = ()
        while True:
            known = self._traces.get(variant)
            if known is not None and (cause := known.reads.changed()):
                self._traces.discard(variant)
                self._note_retrace(cause)
                known = None
            if known is None:
                known = self._new_trace(call, aliases)
                self._traces.insert(variant, known)
            try:
                known.values_for(call)
                return known
            except TypesChanged as changed:
                variant = (variant, changed.args)
                aliases = changed.args[0] if isinstance(changed, AliasesChanged) else aliases

    def _new_trace(self, call: Call, aliases: Aliases) -> WatchedTrace:
        names = self._parameters.positional
        roots = {self._name: self._function}
        unvisited: dict[int, Snapshot | None] = dict(call.objects)
        for name, value in [*zip(names, call.args), ("args", call.args[len(names) :]), *call.kwargs.items()]:
            roots |= untraced_parts(value, name, unvisited)
        once = functools.partial(trace, self._function, call.args, call.kwargs, names, snapshots=call.objects)
        return trace_watching_state(once, roots, call, aliases)

    def _note_retrace(self, cause: str) -> None:
        self._retraces += 1
        if self._retraces == _QUIET_RETRACES:
            log.warn(
                f"{self._name} has been traced again {_QUIET_RETRACES} times, which is slow, since it reads {cause}, "
                "which keeps changing; pass that value as an argument"
            )


def _attribute_at(module: types.ModuleType | None, qualified_name: str) -> object:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), qualified_name.split("."), module)


def _from_portable(name: str, function: Any, options: tuple[Any, ...]) -> object:
    """Returns the jitted function that a `_portable` belongs to, or a new one if that came by value."""
    owner = _attribute_at(sys.modules.get(function.__module__), name)
    if getattr(owner, "__dict__", {}).get("_portable") is function:
        return owner
    jitted: Any = Jitted(function, *options)
    jitted.__qualname__ = name
    return jitted


def _refuse_while_tracing() -> None:
    if tracing.graph is not None:
        raise ArgumentError("inside a jitted function, another can only be called")


def _snapshot(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Copies the containers, which the caller may refill before another thread has read them."""
    copied: tuple[tuple[Any, ...], dict[str, Any]] = map_leaves((args, kwargs), lambda leaf, _: leaf)
    return copied


@overload
def jit(
    function: Callable[P, R], /, *, cache: Cache | None = None, device: str | None = None, static: Names = ()
) -> Jitted[P, R]: ...
@overload
def jit(
    *, cache: Cache | None = None, device: str | None = None, static: Names = ()
) -> Callable[[Callable[P, R]], Jitted[P, R]]: ...
def jit(function: Any = None, /, *, cache: Cache | None = None, device: str | None = None, static: Names = ()) -> Any:
    """Makes a NumPy-style function run as cached, fused kernels. Use it as `@jit` or `@jit(static=...)`.

    `static` names the arguments that the function may branch on: it is traced once for each of their
    values. It is also traced again when a global or anything else that it reads has changed. With a `device`
    such as "cuda:1" it runs there, and NumPy arguments are copied in.
    """
    if function is None:
        return lambda function: Jitted(function, cache, device, static)
    return Jitted(function, cache, device, static)

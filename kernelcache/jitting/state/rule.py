"""Traces a function, and refuses it if it changes anything that it reads outside itself."""

from collections.abc import Callable
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.errors import TraceError
from kernelcache.jitting.calls import Call
from kernelcache.jitting.state.plain import reads_if_plain
from kernelcache.jitting.state.reads import Read, Reads
from kernelcache.jitting.tracing import blame
from kernelcache.jitting.tracing.host import TypesChanged
from kernelcache.jitting.tracing.objects import attributes_of
from kernelcache.jitting.tracing.trace import CHANGED_ARGUMENT, Aliases, Trace, aliases_among
from kernelcache.jitting.tracing.tracer import TracedArray
from kernelcache.jitting.tracing.trees import lists_and_dicts_in
from kernelcache.support.imports import late

if TYPE_CHECKING:
    from kernelcache.jitting.state import sources, watching
    from kernelcache.jitting.state.outside import Outside
else:
    sources, watching = late("kernelcache.jitting.state.sources"), late("kernelcache.jitting.state.watching")

_NAMED = 3


class WatchedTrace(NamedTuple):
    """A trace, and what must stay as it was for the trace to hold."""

    trace: Trace
    reads: Reads
    # Which array arguments were one object, as `aliases_among` tells it, or None if the function cannot have noticed.
    aliases: Aliases | None = None

    def values_for(self, call: Call) -> list[Any]:
        """Returns the host program's values for a call. Raises TypesChanged if that call needs another trace."""
        if self.reads.reached:
            _check_apart(call, self.reads.reached)
        if len(set(map(id, containers := self.containers_it_may_compare(call)))) < len(containers):
            raise blame.located(
                "one list or dict is in the arguments twice, and the function uses `is`, but it is traced with a copy "
                "in each place; compare values, or pass two copies",
                blame.current_line(),
            )
        if self.aliases is not None and (aliases := aliases_among(call.arrays)) != self.aliases:
            raise AliasesChanged(aliases)
        return self.trace.graph.host.evaluate(call.numbers)

    def containers_it_may_compare(self, call: Call) -> list[Any]:
        """Lists a call's lists and dicts, if the function may ask whether two things are one."""
        if self.aliases is None:
            return []
        attributes = (each for snapshot in call.objects.values() for each in attributes_of(snapshot.original).values())
        return [*lists_and_dicts_in((*call.args, *call.kwargs.values(), *attributes))]


class AliasesChanged(TypesChanged):
    """Raised when a function asks whether two arguments are one array, and would now get another answer."""


class ReachedTwice(TraceError):
    """Raised when a function gets a copy of an object, and also finds the original outside its arguments."""

    original: Any


def _check_apart(call: Call, reached: dict[int, tuple[Any, str]]) -> None:
    for key in [key for key in call.objects if key in reached]:
        original, name = call.objects[key].original, reached[key][1]
        error = ReachedTwice(
            f"a {type(original).__name__} is in the arguments, and the function also reaches it as `{name}`, through a "
            "global, a closure or a key; it is traced with a copy, so have it use only the argument"
        )
        error.original = original
        raise error


def trace_watching_state(
    trace: Callable[[Aliases], Trace], roots: dict[str, Any], call: Call, aliases: Aliases
) -> WatchedTrace:
    """Returns `trace(aliases)` with what it read. Raises TraceError if the traced function has changed any of that.

    `roots` names the function and the arguments that are not traced, from which its state is reached.
    """
    if not aliases and (reads := reads_if_plain(roots.values())) is not None:
        return WatchedTrace(trace(aliases), Reads(reads, ""))
    watch = watching.Watch(roots)
    outside = watch.outside
    outside.has_copies = bool(call.objects)
    try:
        traced = watch.run(lambda: trace(aliases))
    except Exception as error:
        _check_apart(call, _reached(outside, call))
        if not isinstance(error, TraceError) and not outside.refusal:
            raise
        # An array of draws, or a traced value from the last call, has a deeper cause than the error says.
        if (refusal := _refusal(outside)) and CHANGED_ARGUMENT not in str(error):
            raise refusal.with_traceback(error.__traceback__) from None
        raise
    if refusal := _refusal(outside):
        raise refusal
    reached = _reached(outside, call)
    writes = watch.writes()
    _check_no_copy_is_kept(writes, call, reached)
    guarded = [read for read in outside.reads.values() if read.is_guarded]
    found = Reads([*guarded, *outside.reads_of_caches()], next(iter(outside.taken), ""), writes)
    found.reached = reached
    return WatchedTrace(traced, found, aliases if aliases or outside.sees_identity else None)


def _reached(outside: "Outside", call: Call) -> dict[int, tuple[Any, str]]:
    """Returns the outside objects that the function could tell from a copy, were one of them in a call like this."""
    return outside.instances_of(_copied_classes(call)) if call.objects else {}


def _copied_classes(call: Call) -> set[type]:
    return {type(each.original) for each in call.objects.values()} - {MethodType}


def _check_no_copy_is_kept(writes: list[Read], call: Call, reached: dict[int, tuple[Any, str]]) -> None:
    """Raises TraceError if the function has set a global or an outside attribute to its copy of an object."""
    classes = _copied_classes(call)
    for write in writes:
        kept = write.found.__self__ if type(write.found) is MethodType else write.found
        if type(kept) in classes and id(kept) not in reached:
            raise blame.located(
                f"the function leaves a {type(kept).__name__} in `{write.name}`, but it is traced with a copy of each "
                "in its arguments; set that outside the function",
                blame.current_line(),
            )


def _refusal(outside: "Outside") -> TraceError | None:
    """Returns the error for a function that has changed what it read, and puts back what it can."""
    changed = [read for read in outside.reads.values() if read.has_changed() and not _is_set_up(read)]
    for read in changed:
        read.restore()
    draws = [(f"`{read.name}`" if " " not in read.name else read.name, read.line) for read in changed if read.is_random]
    if sources.ENTROPY in outside.taken:
        draws.append(("the system", outside.taken[sources.ENTROPY]))
    if draws:
        return blame.located(
            f"the function draws random numbers from {draws[0][0]}, which would be the same at every call; "
            "make the random draws outside it, and pass them in as arguments",
            draws[0][1] or blame.current_line(),
        )
    if changed:
        names = ", ".join(list(dict.fromkeys(f"`{read.name}`" for read in changed))[:_NAMED])
        return blame.located(
            f"state is carried from call to call in {names}: the function reads and changes it, but its Python runs "
            "only when it is traced; pass the state as an argument, and update it in place (x += y) or return its "
            "new value. For a value that is computed once, use functools.cache or cached_property",
            changed[0].line or blame.current_line(),
        )
    return outside.refusal


def _is_set_up(read: Read) -> bool:
    """Whether a change only fills in a constant, a module or a package's cache.

    The trace that made it serves one call, as what it read is no longer there. The next one finds all set up.
    """
    if not read.is_guarded or (added := read.additions()) is None:
        return False
    return read.is_a_packages or all(map(_is_lasting, added))


def _is_lasting(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(map(_is_lasting, value))
    return issubclass(type(value), ModuleType) or (type(value) is TracedArray and value.node.op == "constant")

"""Adapter: the kit with which a library's compiles are sent through the cache."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import xxhash

from kernelcache.cache import closed_origins, misses, open_miss, verifying
from kernelcache.cache.cache import Cache, revoked_for
from kernelcache.cache.claim import Artifact, Claim
from kernelcache.cache.default import check_cache, or_default
from kernelcache.cache.query import Query
from kernelcache.entries.entry import BINARY, KERNEL, MEMO, TUNING, Entry
from kernelcache.entries.key import Key, checked_key
from kernelcache.errors import ArgumentError, CacheMissError, Cause, LoadError, Uncacheable, describe
from kernelcache.events import recording, spans, tuning_time
from kernelcache.events.event import note_span, unshared
from kernelcache.events.outcomes import RETRACED
from kernelcache.storage.local import memo_files
from kernelcache.support import rehearsal
from kernelcache.support.files import stamp_of
from kernelcache.support.imports import late
from kernelcache.support.job_signals import Passage, passed_on
from kernelcache.support.log import warn_once

if TYPE_CHECKING:
    import json

    from kernelcache.cache import seams
else:
    json = late("json")
    seams = late("kernelcache.cache.seams")

T = TypeVar("T")
# What `save` returns: a binary, files by name with "binary" among them, or a whole entry.
Saved = Artifact | Mapping[str, Artifact] | Entry
# A key, or a function that makes one and may raise Uncacheable.
KeySource = Key | Callable[[], Key]
# What `wrap` takes: an owner, a function's name, a wrapper, and perhaps the parameters that are known.
Wrapped = tuple[Any, str, Callable[..., Any]] | tuple[Any, str, Callable[..., Any], Collection[str]]

_MAX_FAULT_CHARACTERS = 300
# A library may look at thousands of functions that it then does not trace.
_MIN_TRACING_SECONDS = 0.001


class Inputs(Protocol):
    """What a compile reads, as `kc.InputFiles` has it."""

    def watched(self) -> AbstractContextManager[Callable[[], None]]:
        """Goes round the compile. It gives a function that raises Uncacheable if an input has changed."""


class Adapter:
    """Sends one library's compiles through the cache, and keeps the adapter's own faults from the job.

    `origin` names the library, as it is imported. Without a `cache`, each call uses the one that the environment then
    describes. After a fault, the origin is closed: this process neither serves nor publishes for it again.
    """

    def __init__(self, origin: str, *, cache: Cache | None = None) -> None:
        if not (isinstance(origin, str) and origin):
            raise ArgumentError(f"an adapter's origin is the name of its library, not {origin!r:.80}")
        check_cache(cache)
        self.origin = origin
        self._cache = cache
        self._scope: ContextVar[list[Claim] | None] = ContextVar(f"{origin} scope", default=None)

    def __repr__(self) -> str:
        return f"Adapter({self.origin!r})"

    @property
    def cache(self) -> Cache:
        """The cache that it uses now."""
        return or_default(self._cache)

    @property
    def is_closed(self) -> bool:
        """Whether it has had a fault in this process. It should then leave its library alone."""
        return self.origin in closed_origins.closed

    @property
    def is_recording(self) -> bool:
        """Whether `run --record` or `prewarm` is noting each entry that is looked up."""
        return recording.is_under_way()

    @property
    def is_verifying(self) -> bool:
        """Whether `run --verify` is compiling again each entry that is looked up."""
        return verifying.is_under_way()

    @property
    def keeps_nothing(self) -> bool:
        """Whether no entry outlives this process. The library's own folder should then stay in use."""
        return self.cache.folder is None and not self.is_recording

    @property
    def revocations_digest(self) -> str:
        """A text that changes whenever any build is revoked, or that is undone. It is "" until the first is."""
        return revoked.digest if (revoked := revoked_for(self.cache)) else ""

    def is_revoked(self, stamp: str) -> bool:
        """Whether the build that has this `Entry.stamp` is revoked. Ask before you trust a copy of it."""
        return bool((revoked := revoked_for(self.cache)) and revoked.of_stamp(stamp))

    def prewarm_capability(self) -> tuple[int, int] | None:
        """Returns the compute capability that `prewarm` wants, such as (9, 0), or None outside its command.

        Call it when the library asks what GPU there is. `prewarm` then knows that the command has built for its target.
        """
        if not (target := os.environ.get(rehearsal.TARGET_VARIABLE)):
            return None
        rehearsal.note(rehearsal.Note.TARGET)
        return divmod(int(target.removeprefix("sm_").rstrip("af")), 10)

    def wrap(self, *wrapped: Wrapped, library: str = "") -> None:
        """Replaces functions of modules or classes, each given as (owner, name, wrapper): all of them, or none.

        A wrapper takes the library's function, and then that function's arguments. Those that it names must be the
        function's first, with the same defaults and, unless they are positional-only, the same names. It must take all
        the others too. Otherwise this raises NotRecognised, whose message calls the library `library`. A second call
        changes nothing.

        A new parameter may be a new input. Where a wrapper takes them all, a fourth item can list those that are known.
        """
        if not all(isinstance(each, tuple) and len(each) in (3, 4) for each in wrapped):
            raise ArgumentError('wrap takes a tuple for each function, as in wrap((library, "build", wrapper))')
        seams.wrap_all(self.origin, library or self.origin, [seams.Seam(*each) for each in wrapped])

    def run(
        self,
        name: str,
        *,
        key: KeySource,
        build: Callable[[], T],
        save: Callable[[T], Saved],
        load: Callable[[Entry], T],
        reads: Inputs | None = None,
        on_miss: Callable[[Claim], object] | None = None,
        lock: bool = True,
        required: bool = True,
        **options: Any,
    ) -> T:
        """Returns what `load` makes of a cached entry, or else what the library's own `build` returns.

        `save` turns that into what is stored: bytes, a Path, a dict of them with a "binary", or an Entry. `key` and
        `save` may raise Uncacheable, which is a bypass. An entry that `load` raises for is built again. Only the
        exceptions of `build` reach the caller, and a strict miss. `reads` is the `kc.InputFiles` through which `key`
        read any files. `on_miss` gets the claim just before a build that is to be published or verified. `lock` and
        `required` are those of `Claim.acquire`, and the `options` are further fields of a Query.
        """
        # A misspelt option is raised, since no job could be cached with it.
        query = Query(_NO_KEY, str(name), load=load, **options)
        claim = self._claim_or_why_not(query, key, lock=lock, required=required)
        if isinstance(claim, Exception):
            why_not, built = claim, build()
            # Only now is it known that the fault was not the caller's, as with an argument that the library refuses.
            if not isinstance(why_not, Uncacheable):
                self.fail(why_not)
            if query.role == KERNEL:
                self.bypass(name, why_not if isinstance(why_not, Uncacheable) else closed_origins.REASON)
            return built
        with claim, ExitStack() as watching:
            if claim.entry is not None:
                loaded: T = claim.loaded
                return loaded
            check_inputs = None
            with self.guard(claim):
                check_inputs = watching.enter_context(reads.watched()) if reads else None
                if on_miss:
                    on_miss(claim)
            built = build()
            with self.guard(claim):
                if check_inputs:
                    check_inputs()
                _publish(claim, save(built))
            return built

    def memo(self, name: str, key: KeySource, compute: Callable[[], T]) -> T:
        """Remembers a fact, such as the result of probing a compiler, under a name and a key.

        It is kept as JSON, so a tuple comes back as a list, and a dict's keys as text. None is returned, but not kept.
        """
        return self._remember(name, key, compute, MEMO, None)

    def tuning(
        self, name: str, key: KeySource, measure: Callable[[], T], accept: Callable[[T], bool] | None = None
    ) -> T:
        """Shares a tuning result as `memo` does. If `accept` refuses the stored one, a new one takes its place."""

        def timed() -> T:
            with self.timing():
                return measure()

        return self._remember(name, key, timed, TUNING, accept)

    def timing(self) -> AbstractContextManager[None]:
        """Goes round one benchmark of a library's, so that a run's summary can count the time spent tuning."""
        return tuning_time.counted()

    @passed_on
    def traced(self, seconds: float) -> None:
        """Notes that the library has just spent this long tracing, so that a run's summary can say where time went."""
        if seconds >= _MIN_TRACING_SECONDS:
            note_span(spans.TRACING, seconds)

    @passed_on
    def local_memo(self, facts: object, compute: Callable[[], str]) -> str:
        """Remembers a text on this machine alone, while `facts`, such as a file's path and times, stay the same."""
        return memo_files.remembered(self.cache.folder, facts, compute)

    def loaded_file(self, path: str | os.PathLike[str]) -> Callable[[], str]:
        """Returns a function that hashes a file which this process has just loaded, such as a native compiler.

        The file is read once for each machine. If it has been replaced by then, the function raises Uncacheable.
        """
        name, as_loaded = os.fspath(path), stamp_of(os.stat(path))

        @passed_on
        def hashed() -> str:
            content = xxhash.xxh3_128()
            with suppress(FileNotFoundError), open(name, "rb") as file:
                while block := file.read(1 << 20):
                    content.update(block)
                if stamp_of(os.stat(name)) == as_loaded:
                    return content.hexdigest()
            raise Uncacheable(f"{name} has been replaced since it was loaded", Cause.CHANGED_INPUT)

        return lru_cache(lambda: self.local_memo((name, as_loaded), hashed))

    def find(self, query: Query) -> Claim:
        """Does what `Cache.find` does, for this origin. Any exception of the query's `load` rejects the entry."""
        query = query._replace(origin=self.origin)
        claim = self.cache.find(query._replace(load=partial(_loaded, query)))
        if (claims := self._scope.get()) is not None:
            claims.append(claim)
        return claim

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Goes round one compile of a library whose lookup and store are separate hooks.

        Such a library says nothing when its compile fails. So the claims that `find` has made in the block end with it.
        """
        claims: list[Claim] = []
        token = self._scope.set(claims)
        try:
            yield
        finally:
            for claim in claims:
                claim.release()
            # A copy of the context may keep the list for good.
            claims.clear()
            self._scope.reset(token)

    def guard(self, claim: Claim | None = None) -> AbstractContextManager[None]:
        """Goes round the adapter's own code. Any exception but a strict miss is a fault, and ends the block quietly.

        Given a claim, the block may also raise Uncacheable. Either way the claim ends as a bypass. What a signal
        handler of the job raises is passed on.
        """
        return Passage(partial(self._absorbs, claim))

    @contextmanager
    def strict_misses_raised(self) -> Iterator[None]:
        """Ends its block with CacheMissError if strict mode refused a compile during it, whoever caught that error."""
        messages: list[str] = []
        misses.strict_watchers.append(messages)
        try:
            yield
        except Exception:
            if not messages:
                raise
        finally:
            misses.strict_watchers[:] = [each for each in misses.strict_watchers if each is not messages]
        if messages:
            raise CacheMissError(messages[0])

    def bypass(self, name: str, reason: str | Uncacheable) -> None:
        """Counts a compile that is left to the library, with no claim."""
        self.cache.bypass(reason, name=name, origin=self.origin)

    @passed_on
    def retrace(self, name: str, reason: str | Uncacheable) -> None:
        """Counts a result that cannot be shared whole, but whose parts have claims of their own."""
        self.cache.events.emit(unshared(name, self.origin, RETRACED, reason))

    @passed_on
    def fail(self, error: BaseException) -> None:
        """Counts a fault in the adapter, warns of the first, and closes the origin."""
        origin, events, why = self.origin, self.cache.events, describe(error)
        self._close()
        events.note_failed_adapter(origin, why[:_MAX_FAULT_CHARACTERS])
        message = f"the adapter for {origin} failed, so {origin} goes on by itself: {why}. {self._way_out()}"
        events.fault(("adapter", origin), message)

    def step_aside(self, error: BaseException) -> None:
        """Closes the origin, with one warning, because the adapter cannot be installed."""
        self._close()
        warn_once(self.origin, f"{self.origin} keeps its own cache: {describe(error)}. {self._way_out()}")

    @passed_on
    def _claim_or_why_not(self, query: Query, key: KeySource, *, lock: bool, required: bool) -> Claim | Exception:
        """Returns an acquired claim, or else the refusal or the fault that leaves the compile to the library."""
        try:
            if isinstance(query.details, dict):
                # This checks them now, and not after a long compile.
                Entry(_NO_KEY, b"", details=query.details)
            if self.is_closed:
                return closed_origins.REASON
            return self.find(query._replace(key=_key_from(key))).acquire(lock=lock, required=required)
        except CacheMissError:
            raise
        except Uncacheable as refusal:
            return refusal.with_traceback(None)
        except Exception as fault:
            return fault

    def _absorbs(self, claim: Claim | None, error: Exception) -> bool:
        if isinstance(error, CacheMissError):
            return False
        if claim and isinstance(error, Uncacheable):
            claim.bypass(error)
        else:
            self.fail(error)
        return True

    def _close(self) -> None:
        closed_origins.closed.add(self.origin)
        open_miss.bypass_all_of(self.origin, closed_origins.REASON)

    def _way_out(self) -> str:
        return f"KERNELCACHE_ADAPTERS=-{self.origin} turns its adapter off."

    def _remember(
        self, name: str, key: KeySource, compute: Callable[[], T], role: str, accept: Callable[[T], bool] | None
    ) -> T:
        def named_key() -> Key:
            given = _key_from(key)
            return Key({**given.parts, f"{self.origin} {role}": name}, given.target, given.toolchain)

        def save(value: T) -> bytes:
            if value is None:
                raise Uncacheable("it has no result", Cause.NOT_STORABLE)
            if rehearsal.card():
                raise Uncacheable("the stand-in GPU may have decided it", Cause.REHEARSED)
            return json.dumps(value).encode()

        def load(entry: Entry) -> T:
            value: T = json.loads(entry.binary)
            return value

        options: dict[str, Any] = {"role": role, "sibling": None}
        if accept:
            options["accept"] = partial(_or_reject, lambda entry: accept(load(entry)))
        result = self.run(name, key=named_key, build=compute, save=save, load=load, lock=False, **options)
        # A miss gives what a hit would, such as lists for tuples.
        with suppress(TypeError, ValueError):
            result = json.loads(json.dumps(result))
        return result


_NO_KEY = Key({})


def _key_from(source: KeySource) -> Key:
    return checked_key(source() if callable(source) else source)


def _loaded(query: Query, entry: Entry) -> Any:
    if entry.role != query.role or entry.origin not in ("", query.origin):
        owner = f"the {entry.role} {entry.name} of {entry.origin or 'another program'}"
        raise ArgumentError(f"{query.title} has the key of {owner}; add a part that tells them apart")
    return _or_reject(query.load, entry) if query.load else None


def _or_reject(step: Callable[[Entry], T], entry: Entry) -> T:
    try:
        return step(entry)
    except (CacheMissError, LoadError):
        raise
    except Exception as error:
        raise LoadError(describe(error)) from error


def _publish(claim: Claim, saved: Saved) -> None:
    if isinstance(saved, Mapping):
        if BINARY not in saved:
            raise ArgumentError(f"the files that `save` returns must have one that is named {BINARY!r}")
        claim.publish(saved[BINARY], files={name: each for name, each in saved.items() if name != BINARY})
    else:
        claim.publish(saved)

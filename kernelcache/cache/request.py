"""Request: what a claim asks for."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from kernelcache.entries.entry import KERNEL, Content, Entry, content_digest, contents_of
from kernelcache.entries.key import Key
from kernelcache.events.event import Event


class Request(NamedTuple):
    """The arguments of `Cache.claim`, and then those that only kernelcache's own compilers and adapters give."""

    key: Key
    name: str = ""
    origin: str = ""
    details: Mapping[str, str] = {}
    role: str = KERNEL
    accept: Callable[[Entry], bool] | None = None
    lock: bool = True
    # What the user called each key part.
    labels: Mapping[str, str] = {}
    # Returns the texts that key parts are the digests of, so that a miss can show the lines that have changed.
    sources: Callable[[], Iterable[bytes]] = tuple
    # Where there is no compiler, another toolchain's entry is the only way to run.
    any_toolchain: bool = False
    # Entries that the loader has refused.
    rejected: tuple[Entry, ...] = ()
    # Targets whose build would do as well, if there is none for the key's own.
    other_targets: Collection[str] = ()
    # For a library that does not say when a compile has failed. It is called from another thread.
    in_progress: Callable[[], bool] | None = None
    # Names a sibling. It is for files that differ from build to build, such as pickles, where any one would do.
    sibling_of: Callable[[Entry], str] = content_digest
    # Gives the compile's seconds, where the time since the miss would count other entries' compiles again.
    timer: Callable[[], float] | None = None
    # Takes the place of the walk, where the entry's own key is known only after its compile. `key` then names the lock.
    look: Callable[[], Entry | None] | None = None
    # Whether a miss is an error in strict mode. It is not for what no bundle can be expected to hold.
    is_required: bool = True
    # Asked of an entry before it counts as a hit, for a key that rests on something that is slow to check.
    check: Callable[[Entry], bool] | None = None
    # For `run --verify`: gives the parts of an entry that every build repeats, or None if its build is not repeatable.
    comparable: Callable[[Entry], Mapping[str, Content] | None] = contents_of

    def has_rejected(self, entry: Entry) -> bool:
        """Whether an entry has the key and the files of a rejected one. It holds no whole file in memory."""
        return any(each.key == entry.key and content_digest(each) == content_digest(entry) for each in self.rejected)

    def event(self, outcome: str, *, seconds: float = 0.0, reason: str = "") -> Event:
        """Makes the event of a claim that has no entry."""
        return Event(self.name, self.origin, outcome, "", seconds, reason, self.role, self.key.id, self.key.target)

    @property
    def title(self) -> str:
        """What to call it in a message."""
        return self.name or self.key.id[:8]

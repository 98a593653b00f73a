"""Entry: one compiled artifact, with all that is needed to explain it and to build it again."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from kernelcache.entries.key import Key
from kernelcache.entries.run_entries import can_change, run_role_of
from kernelcache.errors import ArgumentError
from kernelcache.support.blob import Blob, Stream
from kernelcache.support.files import draft_in
from kernelcache.support.imports import late
from kernelcache.support.units import encodable

if TYPE_CHECKING:
    from kernelcache.entries import builds
else:
    builds = late("kernelcache.entries.builds")

# The name under which a record holds `Entry.binary` among its files.
BINARY = "binary"
# The label of an entry that replaced a bad one under the same key. It holds what was wrong.
REBUILT = "(rebuilt)"
# How that starts if the other was revoked.
REVOKED_BY = "it was revoked by"
# The label with the stamps of the builds that an entry holds copies of, with spaces between. It is revoked with any.
CONTAINS = "(contains)"
# The label that names the files that were published from executable ones, with slashes between them.
EXECUTABLE = "(executable)"
# The label with the ids of the entries that its recipe needs, with spaces between them. A hit needs none of them.
NEEDS = "(needs)"
# The label of an entry that was compiled on the stand-in GPU. It names the card.
REHEARSED = "(rehearsed)"
# The labels of a traced kernel: the user's line that it ends at, such as "train.py:42", and its position among the
# kernels of its call, such as "3 of 7".
LINE, POSITION = "(line)", "(position)"
# The roles of what jobs use. `run_entries` has more.
KERNEL, TUNING, MEMO = ROLES = ("kernel", "tuning", "memo")
SOURCE_ENDINGS = (".c", ".cc", ".cpp", ".cxx", ".cu")

# A file of an entry. A large one is a Stream, which is read only when it is asked for.
Content = bytes | Stream


class Recipe(NamedTuple):
    """How to build a kernel again, free of any target, path or machine. The cache does not read `data`."""

    kind: str
    version: int
    data: Mapping[str, Any]


@dataclass(frozen=True)
class Entry:
    """An immutable binary under its key, perhaps with more files. Only the key says which entry it is.

    `origin` says what compiled it, and `details` are readable parts that are outside the id. The `role` is "kernel",
    "tuning" or "memo": see `Cache.claim`. The files of a large entry stay on disk. `binary` and `files` then read one
    whole at its first use, while `write_to` needs little memory.
    """

    key: Key
    binary: bytes = field(repr=False)
    _: KW_ONLY
    name: str = ""
    # The target, where the key is another library's digest and so cannot show it.
    built_for: str = field(default="", repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    recipe: Recipe | None = field(default=None, repr=False, compare=False)
    lowered_names: Mapping[str, str] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    log: str = field(default="", repr=False)
    compile_seconds: float = field(default=0.0, compare=False)
    created: float = field(default_factory=time.time, repr=False, compare=False)
    origin: str = field(default="", repr=False, compare=False)
    details: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    role: str = field(default=KERNEL, repr=False, compare=False)

    def __post_init__(self) -> None:
        # The class is frozen, so the checked copies go straight into its dictionary.
        values = self.__dict__
        require("key", self.key, Key)
        for name in ("name", "built_for", "log", "origin"):
            values[name] = encodable(require(name, values[name], str))
        for name in ("compile_seconds", "created"):
            if not 0 <= require(name, values[name], int, float) < 1e11:
                raise ArgumentError(f"an entry's {name} must be a time in seconds, not {values[name]}")
        for name in ("lowered_names", "labels", "details"):
            texts = _checked_map(name, values[name], str)
            values[name] = MappingProxyType({encodable(label): encodable(text) for label, text in texts.items()})
        values["role"] = role_of(self.id, self.role)
        if self.role not in (*ROLES, run_role_of(self.id) or KERNEL):
            raise ArgumentError(f"an entry's role must be one of {', '.join(ROLES)}, not {self.role!r}")
        if self.recipe is not None:
            for name, value, wanted in zip(Recipe._fields, require("recipe", self.recipe, Recipe), (str, int, Mapping)):
                require(f"recipe {name}", value, wanted)
        files = _checked_map("files", self.files, bytes, Stream)
        for name in files:
            if name in ("", ".", "..", BINARY) or "/" in name or "\\" in name or "\0" in name:
                raise ArgumentError(
                    f"an entry cannot hold a file named {name!r}; give a name with no folder, other than {BINARY!r}"
                )
        values["_contents"] = {BINARY: require("binary", self.binary, bytes, Stream), **files}
        values["files"] = MappingProxyType(_StreamedFiles(files) if is_streamed(self) else files)
        if not isinstance(self.binary, bytes):
            del values["binary"]

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != "binary":
                raise AttributeError(f"'Entry' object has no attribute {name!r}", name=name, obj=self)
            return self.__dict__.setdefault("binary", contents_of(self)[BINARY].read())

    @property
    def id(self) -> str:
        """The id of its key."""
        return self.key.id

    @property
    def stamp(self) -> str:
        """Names this build. One that is compiled again has the same id, and another stamp."""
        return builds.Build(self.id, self.created, self.name, self.target, self.toolchain, self.origin).stamp

    @property
    def target(self) -> str:
        """What it runs on, or "" if that is not known."""
        return self.key.target or self.built_for

    @property
    def toolchain(self) -> str:
        """What built it."""
        return self.key.toolchain

    def write_to(self, path: str | os.PathLike[str], name: str | None = None) -> None:
        """Streams the binary, or the file called `name`, to `path`.

        A file that is there is replaced in one step, so a process that has loaded it is not disturbed. It keeps its
        mode, and is executable if the published file was. Raises ArgumentError if the entry has no such file, OSError
        if `path` cannot be written, and KernelCacheError if a large entry has been damaged since it was found.
        """
        content = contents_of(self).get(BINARY if name is None else name)
        if content is None:
            raise ArgumentError(f"the entry has no file {name!r}; it has {', '.join(self.files) or 'only its binary'}")
        stream, path = as_stream(content), os.path.expanduser(path)
        if os.path.exists(path) and not os.path.isfile(path):
            # Such as a pipe or /dev/null, which a rename would destroy.
            with open(path, "wb") as device:
                return stream.write_to(device)
        real_path = os.path.realpath(path)
        try:
            with draft_in(os.path.dirname(real_path)) as (file, draft):
                mode = os.stat(real_path if os.path.exists(real_path) else draft).st_mode & 0o777
                if (name or BINARY) in self.labels.get(EXECUTABLE, "").split("/"):
                    # Whoever may read it may run it.
                    mode |= (mode & 0o444) >> 2
                # Not every file system has modes.
                with suppress(PermissionError):
                    os.chmod(draft, mode)
                stream.write_to(file)
                os.replace(draft, real_path)
        except OSError as error:
            if error.filename is not None:
                # The draft's name would mean nothing to the caller.
                error.filename = path
            raise

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[object, ...]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values |= {name: dict(value) for name, value in values.items() if isinstance(value, MappingProxyType)}
        return partial(Entry, **values), ()


class _StreamedFiles(Mapping[str, bytes]):
    """The files of a large entry, each read when it is first asked for."""

    def __init__(self, contents: Mapping[str, Content]) -> None:
        self._contents = dict(contents)

    def __getitem__(self, name: str) -> bytes:
        content = self._contents[name]
        self._contents[name] = data = content if isinstance(content, bytes) else content.read()
        return data

    def __contains__(self, name: object) -> bool:
        return name in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)


def entry_of(key: Key, contents: Mapping[str, Any], **others: Any) -> Entry:
    """Makes an entry from its files, the binary among them, each of which may be a Stream."""
    files = dict(contents)
    return Entry(key, files.pop(BINARY), files=files, **others)


def contents_of(entry: Entry) -> Mapping[str, Content]:
    """Returns an entry's files, with the binary first, and reads none."""
    contents: Mapping[str, Content] = entry.__dict__["_contents"]
    return contents


def changed(entry: Entry, **changes: Any) -> Entry:
    """Returns a copy with other fields. Unlike `dataclasses.replace`, it reads no file."""
    files = dict(contents_of(entry))
    # Not through the constructor, which a subclass may have changed.
    copy = object.__new__(type(entry))
    vars(copy).update(vars(entry), binary=files.pop(BINARY), files=files, **changes)
    Entry.__post_init__(copy)
    return copy


def size_of(entry: Entry) -> int:
    """Adds up the bytes of an entry's files, unpacked."""
    return sum(map(len, contents_of(entry).values()))


def content_digest(entry: Entry) -> str:
    """Hashes the names and the bytes of an entry's files."""
    hasher = xxhash.xxh3_128()
    for name, content in sorted(contents_of(entry).items()):
        hasher.update(f"{name!a} {len(content)}\n".encode())
        for chunk in as_stream(content).chunks():
            hasher.update(chunk)
    return hasher.hexdigest()


def is_streamed(entry: Entry) -> bool:
    """Whether any of an entry's files is left on disk."""
    return not all(isinstance(content, bytes) for content in contents_of(entry).values())


def as_stream(content: Content) -> Stream:
    """Lets a file be read in chunks, wherever it is."""
    return Blob(content) if isinstance(content, bytes) else content


def source_files_of(entry: Entry) -> dict[str, bytes]:
    """Returns those of an entry's files that are C, C++ or CUDA source, and small enough to be held in memory."""
    files = contents_of(entry).items()
    return {name: data for name, data in files if name.endswith(SOURCE_ENDINGS) and isinstance(data, bytes)}


def role_of(entry_id: str, stated: str) -> str:
    """Returns an entry's role, given the one that its record states."""
    return run_role_of(entry_id) or MEMO if stated == MEMO else stated


def stated_role(entry: Entry) -> str:
    """Returns the role that its record states. The format has three, and tells reports and jobs' lists by their ids."""
    return entry.role if entry.role in ROLES else MEMO


def supersedes(new: Entry, old: Entry) -> bool:
    """Whether an entry should replace a sound one with its id. Only a later one does, of a kind that changes."""
    return (new.role == TUNING or can_change(new.id)) and new.created > old.created


def require(name: str, value: Any, *kinds: type) -> Any:
    """Returns a field's value, or raises ArgumentError if it is of none of these types."""
    if not isinstance(value, kinds):
        wanted = " or ".join(kind.__name__ for kind in kinds if kind is not Stream)
        raise ArgumentError(f"an entry's {name} must be {wanted}, not {type(value).__name__}")
    return value


def _checked_map(name: str, given: Any, *kinds: type) -> dict[str, Any]:
    mapping = dict(require(name, given, dict, Mapping))
    for label, value in mapping.items():
        if not (isinstance(label, str) and isinstance(value, kinds)):
            require(f"{name}[{require(f'{name} key', label, str)!r}]", value, *kinds)
    return mapping

"""What a job knows to be revoked. Each remote is asked once, before the job's first entry is used.

The processes of a run share one answer, which `kernelcache run` asks for while the job is starting. While a remote
cannot be asked, the list that the folder saw last stands for it.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Protocol

import xxhash

from kernelcache.entries.entry import Entry, changed
from kernelcache.entries.record import Record
from kernelcache.errors import UnreadableRecord
from kernelcache.events import membership
from kernelcache.settings.folder import REVOKED, Folder
from kernelcache.settings.settings import Settings
from kernelcache.support.files import locked, open_file
from kernelcache.support.imports import late
from kernelcache.support.locks import Flag

if TYPE_CHECKING:
    from kernelcache.entries.revocations import Revocation
    from kernelcache.entries.revoked import Revoked
    from kernelcache.storage.local import revoked as revoked_files
else:
    revoked_files = late("kernelcache.storage.local.revoked")

# A run may be a shell or a notebook server that lives for weeks, so its later processes ask for themselves.
_SHARED_SECONDS = 60.0


class Source(Protocol):
    """A remote."""

    @property
    def place(self) -> str:
        """Its URL."""

    def revocations(self) -> "list[Revocation] | None":
        """Returns its revocations, or None if it cannot be asked now."""


class RevocationWatch:
    """The revocations of one cache. It is safe from threads, and no fault of a remote or of the folder raises."""

    def __init__(self, folder: Folder | None, settings: Settings, remotes: Callable[[], Sequence[Source]]) -> None:
        """`remotes` is called only if they must be asked, since that imports their clients."""
        self._folder, self._settings, self._remotes = folder, settings, remotes
        self.forget()

    def forget(self) -> None:
        """Has the next question start afresh, as a new job's would."""
        self._revoked: Revoked | None = None
        self._is_settled = self._folder is None
        # Set once the first to ask, whose flag it is, has an answer.
        self._first: dict[None, Flag] = {}
        self._answers: dict[str, list[Revocation]] = {}
        # How many of those `_revoked` has, or None until the folder's lists have been read.
        self._answers_read: int | None = None
        self._read_at = 0.0

    def current(self) -> "Revoked | None":
        """Returns what is revoked, or None if nothing ever was."""
        if not self._is_settled and self._folder:
            own = Flag()
            if (first := self._first.setdefault(None, own)) is not own:
                first.wait(self._settings.remote_timeout / 2)
            try:
                if not self._is_settled:
                    self._update(self._folder)
            except OSError:
                # No file can be opened now.
                self._answers_read = None
            finally:
                own.set()
                # Its thread may be the parent's, in a forked child.
                self._first[None] = own
        return self._revoked

    def check(self, record: Record) -> Record:
        """Returns a record, or raises RevokedRecord, or UnreadableRecord if that cannot be told."""
        if revoked := self.current():
            return revoked.check(record)
        if self._folder and self._answers_read is None:
            raise UnreadableRecord("the list of revocations cannot be read")
        return record

    def dated_after(self, entry: Entry) -> Entry:
        """Returns a new build with a time that no revocation covers, whichever machine's clock is wrong."""
        if (revoked := self.current()) and entry.created <= (until := revoked.until_for_one_like(entry)):
            return changed(entry, created=until + 0.001)
        return entry

    def is_newer_than_list(self, entry: Entry) -> bool:
        """Whether an entry has been made, by this machine's clock, since the revocations were read."""
        return self._read_at < entry.created <= time.time()

    def ask_for(self, run_folder: str) -> None:
        """Asks the remotes on behalf of a run's processes."""
        if self._folder:
            with suppress(OSError):
                self._ask_once(self._folder, run_folder)

    def _update(self, folder: Folder) -> None:
        have_answered = True
        if (self._settings.remote or folder.network) and not self._settings.config_fault:
            # Of runs within runs, the innermost is named first, and has started last.
            run_folder = membership.runs().partition(os.pathsep)[0] if self._answers_read is None else ""
            have_answered = self._ask_once(folder, run_folder)
        if self._answers_read != len(answers := list(self._answers.values())):
            if any(answers) or os.path.isdir(os.path.join(folder.root, REVOKED)):
                fetched = [each for answer in answers for each in answer]
                self._revoked = revoked_files.in_folder(folder, self._settings.signing_key, fetched)
            self._answers_read, self._read_at = len(answers), time.time()
        self._is_settled = have_answered

    def _ask_once(self, folder: Folder, run_folder: str) -> bool:
        """Asks each remote that has not answered, unless the run has lately. Returns whether all have now."""
        with self._turn(folder, run_folder) as note:
            if note and abs(time.time() - _time_in(note)) < _SHARED_SECONDS:
                return True
            started, are_saved, remotes = time.time(), True, self._remotes()
            for remote in remotes:
                if remote.place not in self._answers and (answer := remote.revocations()) is not None:
                    self._answers[remote.place] = answer
                    try:
                        if answer:
                            revoked_files.add(folder, remote.place, answer)
                    except OSError:
                        are_saved = False
            have_answered = bool(remotes) and all(remote.place in self._answers for remote in remotes)
            if note and have_answered and are_saved:
                with suppress(OSError), open_file(note, os.O_RDWR | os.O_CREAT) as file:
                    file.write(f"{started:20.3f}".encode())
            return have_answered

    @contextmanager
    def _turn(self, folder: Folder, run_folder: str) -> Iterator[str]:
        """Gives the file that says when the run last asked, or "". It waits a while for a process that is asking."""
        asked = (os.uname().nodename, folder.root, str(folder.network), str(self._settings.remote))
        note = run_folder and os.path.join(run_folder, f"revoked-{xxhash.xxh3_64_hexdigest(ascii(asked).encode())}")
        with ExitStack() as stack:
            with suppress(OSError):
                if note:
                    file = stack.enter_context(open_file(note, os.O_RDWR | os.O_CREAT))
                    stack.enter_context(locked(file, self._settings.remote_timeout / 2))
            yield note


def _time_in(path: str) -> float:
    with suppress(OSError, ValueError), open_file(path, os.O_RDONLY) as file:
        return float(file.readall())
    return 0.0

"""Where a cache's files live, and who may read them."""

import os
import stat
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from kernelcache.entries.versions import FORMAT_VERSION, OLD_LAYOUT
from kernelcache.settings import mounts
from kernelcache.settings.address import FOLDER, Address
from kernelcache.support.files import OpenFile, open_file, remove_file
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import shutil
else:
    shutil = late("shutil")

# The subfolder for the files of a library that cannot write to its own folder.
LIBRARY_FILES = "unpacked"
# The subfolder that has a folder of debts for each remote.
OWED = "owed"
# The subfolder that has the lists of revocations.
REVOKED = "revoked"
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def root_name(version: int) -> str:
    """Names the folder that holds all data of one layout. Nothing outside these is ever touched."""
    return f"kc-v{version}"


class Folder(NamedTuple):
    """A cache folder."""

    path: str
    # A default or fallback folder is for this user alone. A folder that the user named keeps its mode.
    private: bool
    # Why this is not the folder that was asked for.
    moved_because: str = ""
    # The folder that was asked for, if it is on a network file system. It serves as a remote.
    network: Address | None = None
    # The format version in its root's name. Only the migration asks for an earlier one.
    layout: int = FORMAT_VERSION

    @property
    def root(self) -> str:
        """The subfolder that holds its data."""
        return f"{self.path.rstrip('/')}/{root_name(self.layout)}"

    def remotes(self, configured: Address | None) -> list[Address]:
        """Lists the remotes that a job uses, each once: this folder's own, if any, and then the configured one."""
        other = configured if str(configured) != str(self.network) else None
        return [address for address in (self.network, other) if address]

    def old_layout(self) -> "Folder":
        """Returns the same folder, for the data of kernelcache 0.2."""
        return self._replace(layout=OLD_LAYOUT)

    def check_owner(self) -> None:
        """Keeps a private folder private: whoever can write to it chooses the code that its readers run."""
        if not self.private:
            return
        if (owner := _foreign_owner(self.path)) is not None:
            raise PermissionError(f"it belongs to another user (uid {owner})")
        with suppress(OSError):
            if (mode := os.stat(self.path).st_mode) & 0o077:
                os.chmod(self.path, mode & 0o700)

    def is_full(self) -> bool:
        """Whether the disk lacks the megabyte that a transaction may need."""
        try:
            disk = os.statvfs(self.path)
            return disk.f_bavail * disk.f_frsize < 1 << 20
        except OSError:
            return False

    def may_owe(self) -> bool:
        """Whether an upload to any remote may be owed. With none, this is all that a warm start pays to know it."""
        owed = os.path.join(self.root, OWED)
        try:
            return any(os.listdir(os.path.join(owed, name)) for name in os.listdir(owed))
        except OSError as error:
            # One remote's folder may be closed to this user, and not another's.
            return str(error.filename) != owed

    def make(self, *names: str) -> str:
        """Makes a subfolder of the root, and all above it, where missing."""
        path = os.path.join(self.root, *names)
        self.check_owner()
        if os.path.isdir(path):
            return path
        os.makedirs(self.path, 0o700 if self.private else 0o777, exist_ok=True)
        self.check_owner()
        path = self.path
        for name in (root_name(self.layout), *names):
            path = os.path.join(path, name)
            with suppress(FileExistsError):
                os.mkdir(path)
                self.share(path)
        return path

    def scratch(self) -> str | None:
        """Returns the root if it can take a large temporary file, or else None. TMPDIR is often in memory."""
        with suppress(OSError):
            if can_write(root := self.make()) and not self.is_full():
                return root
        return None

    def open(self, path: str) -> OpenFile:
        """Opens a file to read and write, creating it if need be. A link is never followed."""
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            file = open_file(path, flags | os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            return open_file(path, flags)
        self.share(path)
        return file

    def is_shared(self) -> bool:
        """Whether a group shares it. A sticky folder such as /tmp is writable by all, but they are strangers."""
        return not self.private and os.stat(self.path).st_mode & (stat.S_IWGRP | stat.S_ISVTX) == stat.S_IWGRP

    def share(self, path: str) -> None:
        """In a group-writable folder, gives something new the folder's group and mode, whatever the umask."""
        with suppress(OSError):
            folder = os.stat(self.path)
            if os.geteuid() == 0 != folder.st_uid:
                # One run under sudo must not leave the folder's owner unable to write.
                os.chown(path, folder.st_uid, folder.st_gid, follow_symlinks=False)
            if self.is_shared():
                with suppress(PermissionError):
                    os.chown(path, -1, folder.st_gid)
                mode = folder.st_mode & 0o777
                os.chmod(path, mode | stat.S_ISGID if os.path.isdir(path) else mode & 0o666)


def is_real_folder(path: str) -> bool:
    """Whether this is a folder, and not a link to one."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except OSError:
        return False


def remove_tree(path: str) -> None:
    """Removes what it can of a file or a folder. A link is removed, not followed."""
    remove_file(path)
    with suppress(OSError):
        shutil.rmtree(path, ignore_errors=True)


def choose_folder(requested: str | None) -> Folder:
    """Decides where the store lives, and creates nothing."""
    path = requested or _default_path()
    if path is None:
        return _fallback("default", "there is no home folder")
    if mounts.is_network(kind := mounts.file_system(path)):
        name = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.realpath(path)))
        local = _fallback(name, f"{path} is on a network file system ({kind}), where SQLite is not safe")
        return local._replace(network=Address(FOLDER, "", path, private=requested is None))
    if requested is None:
        if (owner := _foreign_owner(path)) is not None:
            return _fallback("default", f"{path} belongs to another user (uid {owner})")
        if not os.path.isdir(path) and not can_write(path):
            return _fallback("default", f"{path} cannot be created")
    return Folder(path, private=requested is None)


def can_write(path: str) -> bool:
    """Whether a folder can be written to, or else created."""
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)


def _default_path() -> str | None:
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return os.path.join(base, "kernelcache")
    return None


def _fallback(name: str, reason: str) -> Folder:
    bases = (os.environ.get("TMPDIR", ""), *_TEMPORARY_FOLDERS)
    paths = [os.path.join(base, f"kernelcache-{os.geteuid()}-{name}") for base in bases if os.path.isabs(base)]
    local = [path for path in paths if not mounts.is_network(mounts.file_system(path))] or paths[-1:]
    usable = (path for path in local if _foreign_owner(path) is None and can_write(path))
    return Folder(next(usable, local[0]), private=True, moved_because=reason)


def _foreign_owner(path: str) -> int | None:
    with suppress(OSError):
        for look in (os.lstat, os.stat):
            if (owner := look(path).st_uid) != os.geteuid():
                return owner
    return None

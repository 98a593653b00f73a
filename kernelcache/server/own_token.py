"""The token that the service makes for itself when it is given none."""

import os
import secrets
import stat
from contextlib import suppress

from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.settings.folder import Folder
from kernelcache.support.files import draft_in, read_file
from kernelcache.support.limits import cause_of
from kernelcache.support.units import Secret, parse_secret

_MAX_BYTES = 4096


def own_token(folder: Folder) -> tuple[Secret, str]:
    """Returns this user's token for a cache folder, and the file that keeps it. The first call makes both."""
    # A cache folder may be a group's, so the token has a folder of its own.
    private = os.path.join(folder.root, f"service-{os.geteuid()}")
    path = os.path.join(private, "token")
    try:
        folder.make()
        with suppress(FileExistsError):
            os.mkdir(private, 0o700)
        _check_private(private)
        if not os.path.lexists(path):
            _write_new_token(path)
        # Nobody else can reach the file, whatever its own mode.
        return parse_secret(read_file(path, _MAX_BYTES).decode()), path
    except (OSError, ArgumentError, UnicodeDecodeError) as error:
        way_out = f"set KERNELCACHE_SERVE_TOKEN, or remove {private} to have a new one made"
        raise KernelCacheError(f"the service cannot keep its token in {path}: {cause_of(error)}; {way_out}") from None


def _check_private(path: str) -> None:
    status = os.lstat(path)
    if status.st_uid != os.geteuid():
        raise OSError(f"its folder belongs to another user (uid {status.st_uid})")
    if not stat.S_ISDIR(status.st_mode):
        raise OSError("its folder is a link or a file")
    if status.st_mode & 0o077:
        raise OSError(f"its folder is open to other users (mode {stat.S_IMODE(status.st_mode):o}, not 700)")


def _write_new_token(path: str) -> None:
    with draft_in(os.path.dirname(path)) as (file, draft):
        os.chmod(draft, 0o600)
        file.write(f"{secrets.token_hex(24)}\n".encode())
        file.flush()
        os.fsync(file.fileno())
        # Of two services that start together, both use the token of the first.
        with suppress(FileExistsError):
            os.link(draft, path)

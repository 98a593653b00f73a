"""Keeps a revoked build from being used through the copy that a library has kept of it.

Most libraries' files do not say which builds they were made from. So while anything is revoked, a file is used only if
it was written under the very same revocations. Any other is built once more through the cache, where all that is not
revoked hits. While nothing is revoked, no file is marked or moved.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.settings.folder import LIBRARY_FILES, remove_tree
from kernelcache.support.files import age_of, draft_in, names_in
from kernelcache.support.log import warn_once

_NOTE = "kernelcache"
_KEPT_SECONDS = 30 * 24 * 3600


def is_in_doubt(adapter: Adapter, path: str | Path) -> bool:
    """Whether there is a file at `path` that may have been written before the latest revocation."""
    if not (revocations := adapter.revocations_digest) or not os.path.exists(path):
        return False
    with suppress(OSError):
        return Path(f"{path}.{_NOTE}").read_bytes() != _mark_of(path, revocations)
    return True


def mark(path: str | Path, revocations: str) -> None:
    """Notes beside a file that has just been written the digest of what was revoked when its build began."""
    if revocations:
        with suppress(OSError):
            Path(f"{path}.{_NOTE}").write_bytes(_mark_of(path, revocations))


def _mark_of(path: str | Path, revocations: str) -> bytes:
    # An earlier job may write the file again. The layers of an image keep only whole seconds.
    status = os.stat(path)
    return f"{revocations} {status.st_size} {int(status.st_mtime)}\n".encode()


def renamed(adapter: Adapter, name: str) -> str:
    """Returns what to call a library's folder: `name` itself while nothing is revoked."""
    revocations = adapter.revocations_digest
    return f"{name}-{revocations}" if revocations else name


def move_folder(adapter: Adapter, library: str, *variables: str) -> None:
    """While anything is revoked, has variables name a folder in the store in place of a library's own."""
    if adapter.revocations_digest and (store := adapter.cache.folder):
        try:
            folder = store.make(LIBRARY_FILES, renamed(adapter, f"{library}-{os.getuid()}"))
        except OSError as error:
            return warn_of_unchecked(f"The folder of {library}", f"no other can be made ({error})")
        os.environ.update(dict.fromkeys(variables, folder))
        _remove_earlier(folder)


def _remove_earlier(folder: str) -> None:
    """Removes a library's folders for earlier revocations, once no job is likely to be running from them."""
    parent, name = os.path.split(folder)
    with suppress(OSError):
        os.utime(folder)
    for other in names_in(parent):
        is_earlier = other != name and other.rpartition("-")[0] == name.rpartition("-")[0]
        if is_earlier and age_of(path := os.path.join(parent, other)) > _KEPT_SECONDS:
            remove_tree(path)


def warn_of_unchecked(place: object, why: str) -> None:
    """Says that a copy from before a revocation is used, because the job has no other way to run."""
    warn_once(
        ("unchecked", str(place)),
        f"{place} may hold a revoked build, and is used all the same, since {why}. If it does, remove it.",
    )


def add_note(path: str | Path, note: object, *, within: str = "") -> None:
    """Adds a field to a library's JSON file, or to one object in it, which says what the file was made from."""
    path = os.path.realpath(path)
    with suppress(OSError, ValueError, LookupError, TypeError):
        content = json.loads(Path(path).read_bytes())
        (content[within] if within else content)[_NOTE] = note
        with draft_in(os.path.dirname(path)) as (file, draft):
            os.chmod(draft, os.stat(path).st_mode & 0o777)
            file.write(json.dumps(content, indent=2).encode())
            file.flush()
            os.replace(draft, path)


def note_in(path: str | Path, *, within: str = "") -> Any:
    """Returns what `add_note` has put in a file, or None."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        content = json.loads(Path(path).read_bytes())
        return (content[within] if within else content)[_NOTE]
    return None

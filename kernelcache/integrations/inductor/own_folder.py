"""Stands between torch and the graphs in its own folder.

Torch's key alone does not prove that one fits, so torch is shown only a hit, or what the job itself has put there with
Mega-Cache or CompiledArtifact.load.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from kernelcache.entries.key import digest


class _Thread(threading.local):
    # During a lookup, which pickles torch may load.
    may_load: Callable[[bytes], bool] | None = None
    # During a save, what torch has written, and whether that is to reach its folder.
    save: tuple[list[bytes], bool] | None = None


_thread = _Thread()
# The digests of the pickles that the job has loaded, by torch's key.
_loaded: dict[str, set[str]] = {}


def has_job_loaded_any() -> bool:
    """Whether the job has loaded any graph."""
    return bool(_loaded)


def loaded_by_job(key: str) -> Callable[[bytes], bool] | None:
    """Returns a test of whether the job has loaded a pickle, or None if it has loaded none for this key."""
    return (lambda pickled: digest(pickled) in _loaded[key]) if key in _loaded else None


def found_by(find: Callable[[], Any], may_load: Callable[[bytes], bool] | None) -> Any:
    """Runs torch's lookup among the pickles that it may load. With None, that is all of them."""
    _thread.may_load = may_load
    try:
        return find()
    finally:
        _thread.may_load = None


def written_by(save: Callable[[], None], *, is_to_keep: bool = True) -> bytes | None:
    """Runs torch's save, and returns the pickle that it writes."""
    written: list[bytes] = []
    _thread.save = written, is_to_keep
    try:
        save()
    finally:
        _thread.save = None
    return written[-1] if written else None


def candidates(original: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[Any]:
    """Wraps torch's listing of its stored graphs, and leaves out those that it is not to load."""
    may_load = _thread.may_load
    return (each for each in original(*arguments, **options) if may_load is None or may_load(each[1]))


def write_entry(original: Callable[..., Any], key: str, content: bytes) -> None:
    """Wraps torch's writing of a graph. Outside a save, that is one that the job loads with Mega-Cache."""
    written, is_to_keep = _thread.save or ([], True)
    written.append(content)
    if not _thread.save:
        _loaded.setdefault(key, set()).add(digest(content))
    if is_to_keep:
        original(key, content)

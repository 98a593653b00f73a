"""The graphs that the job itself has put into torch's folder, with Mega-Cache or CompiledArtifact.load."""

from collections.abc import Callable

from kernelcache.entries.key import digest

# The digests of their pickles, by torch's key.
_pickles: dict[str, set[str]] = {}


def note(key: str, pickled: bytes) -> None:
    """Remembers one."""
    _pickles.setdefault(key, set()).add(digest(pickled))


def has_any() -> bool:
    """Whether the job has loaded any."""
    return bool(_pickles)


def test_for(key: str) -> Callable[[bytes], bool] | None:
    """Returns a test of whether a pickle is one of them, or None if the job has loaded none for this key."""
    return (lambda pickled: digest(pickled) in _pickles[key]) if key in _pickles else None

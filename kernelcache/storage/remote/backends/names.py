"""Where an entry lies in a shared folder or a bucket. The two are alike, so one can be copied to the other."""

from kernelcache.entries.key import ID

SHARED = "shared"


def name_of(entry_id: str) -> str:
    """Names an entry's file or object."""
    return f"{entry_id[:2]}/{entry_id}.kce"


def id_of(name: str) -> str | None:
    """Returns the id in an entry's name, or None for any other name."""
    return name[3:-4] if ID.fullmatch(name[3:-4]) and name == name_of(name[3:-4]) else None

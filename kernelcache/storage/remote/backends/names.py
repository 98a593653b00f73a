"""Where an entry lies in a shared folder or a bucket. The two are alike, so one can be copied to the other."""

import re

SHARED = "shared"
ID = re.compile(r"[0-9a-f]{64}")


def name_of(entry_id: str) -> str:
    return f"{entry_id[:2]}/{entry_id}.kce"


def id_of(name: str) -> str | None:
    """None for anything but an entry's name."""
    return name[3:-4] if ID.fullmatch(name[3:-4]) and name == name_of(name[3:-4]) else None

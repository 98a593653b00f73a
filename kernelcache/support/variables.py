"""Reads environment variables that are mostly not set. For each such, `os.environ.get` raises and catches two errors.

Their names are ASCII. A program may have put a plain dict in the place of `os.environ`.
"""

import os
from collections.abc import Iterable


def variable(name: str) -> str:
    """Returns a variable's text, or ""."""
    encoded = getattr(os.environ, "_data", None)
    return os.environ.get(name, "") if encoded is None or name.encode() in encoded else ""


def variables(names: Iterable[str]) -> dict[str, str]:
    """Returns those of these variables that are set."""
    if (encoded := getattr(os.environ, "_data", None)) is not None:
        names = map(bytes.decode, filter(encoded.__contains__, map(str.encode, names)))
    return {name: text for name in names if (text := os.environ.get(name))}

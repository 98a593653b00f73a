"""Sizes, ages and switches as people type them, and as people read them."""

import math
import os
import re
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.errors import ArgumentError
from kernelcache.support.as_typed import switch_in
from kernelcache.support.as_typed import tidy as tidy
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import logging
else:
    logging = late("logging")

_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_NUMBER = r"(\d+\.?\d*|\.\d+)\s*"


class Secret(NamedTuple):
    """A key, token or password, which no message, log or traceback shows."""

    value: bytes

    def __repr__(self) -> str:
        return "(hidden)"


def parse_size(value: object) -> int:
    """Reads a size in bytes. `k`, `M`, `G` and `T` count in thousands; `Ki`, `Mi`, `Gi` and `Ti` in 1024s."""
    match = re.fullmatch(_NUMBER + r"(?:([kmgt])(i?))?(?:b|bytes?)?", tidy(value).lower())
    if not match or len(match[1]) > 20:
        raise ArgumentError(f"{value!r} is not a size; write it like 5GB, 5 GiB or 500m")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return round(float(number) * math.pow(1024 if binary else 1000, power))


def parse_age(value: object) -> float:
    """Reads an age in seconds. The unit is required, since a bare 30 could mean seconds or days."""
    if match := re.fullmatch(_NUMBER + r"([a-z]+?)s?", tidy(value).lower()):
        unit = {"hr": "hour", "wk": "week"}.get(match[2], match[2])
        for name, seconds in _SECONDS.items():
            if name.startswith(unit) and not match[0].endswith("ms"):
                return float(match[1]) * seconds
    raise ArgumentError(f"{value!r} is not an age; write it like 45s, 10m, 12h, 30d or 2w")


def parse_timeout(value: object) -> float:
    """Reads a timeout, in seconds unless a unit is given."""
    match = re.fullmatch(_NUMBER + r"(ms|s|secs?|seconds?)?", tidy(value).lower())
    seconds = float(match[1]) / (1000 if match[2] == "ms" else 1) if match else 0
    if not 0 < seconds <= 3600:
        raise ArgumentError(f"{value!r} is not a time above 0 and up to an hour; write it like 2, 0.5s or 500ms")
    return seconds


def parse_wait(value: object) -> float:
    """Reads a length of time, in seconds unless a unit is given."""
    try:
        return parse_age(f"{text}s" if re.fullmatch(_NUMBER, text := tidy(value)) else text)
    except ArgumentError:
        raise ArgumentError(f"{value!r} is not a length of time; write it like 600, 45s, 30m or 2h") from None


def parse_secret(value: object) -> Secret:
    """Reads a key or a token, given as text or bytes."""
    if not isinstance(value, str | bytes):
        raise ArgumentError(f"it must be text, not {type(value).__name__}")
    if not (data := value if isinstance(value, bytes) else os.fsencode(tidy(value))):
        raise ArgumentError("it is empty")
    return Secret(data)


def parse_switch(value: object) -> bool:
    """Reads on or off, in any of the usual spellings."""
    if (is_on := switch_in(value)) is not None:
        return is_on
    raise ArgumentError(f"{value!r} is neither on nor off; write 1, true, yes, 0, false or no")


def parse_level(value: object) -> int:
    """Reads the name of a log level."""
    level = logging.getLevelNamesMapping().get(tidy(value).upper())
    if level is None:
        raise ArgumentError(f"{value!r} is not a log level; write debug, info, warning or error")
    return level


def parse_path(value: object) -> str:
    """Reads a path, expands its ~, and makes it absolute."""
    if not isinstance(value, str | os.PathLike):
        raise ArgumentError(f"{value!r} is not a path")
    path = os.path.expanduser(os.fsdecode(value))
    if not path or "\0" in path:
        raise ArgumentError(f"{value!r} is not a path")
    if path.startswith("~"):
        raise ArgumentError(f"{value!r} starts at a home folder that is not known")
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise ArgumentError(f"{value!r} is relative to a working directory that no longer exists") from None


def format_size(size: float) -> str:
    """Writes bytes like 1.5 MB."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_seconds(seconds: float) -> str:
    """Writes a length of time like 40.0 ms, 1.5 s, 3 min or 100 h."""
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 36_000 else f"{seconds / 3600:,.0f} h"


def format_age(seconds: float) -> str:
    """Writes an age like 2 days ago."""
    for unit in ("day", "hour", "minute", "second"):
        if (count := int(seconds // _SECONDS[unit])) > 0:
            return f"{counted(count, unit)} ago"
    return "just now"


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, like 1 entry or 2 entries."""
    plural = {"entry": "entries", "miss": "misses"}.get(noun, noun + "s")
    return f"{count:,} {noun if count == 1 else plural}"


def encodable(text: str) -> str:
    """Escapes the lone surrogates that file names can bring, which UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()

"""A short diff of a stored entry's files and those of a new build."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, takewhile

from kernelcache.entries.entry import Content, as_stream
from kernelcache.support.masking import masked

_FILES_SHOWN = 4
_LINES_SHOWN = 20
_LINE_WIDTH = 160
_CONTEXT = 2
_MAX_TEXT_BYTES = 16 << 20
# difflib's time grows with the square of this.
_MAX_LINES_MATCHED = 1000


def diff_of(stored: Mapping[str, Content], fresh: Mapping[str, Content]) -> list[str]:
    """Returns the lines of the diff, or none if the files are the same. It holds no large file in memory."""
    diffs = []
    for name in {**stored, **fresh}:
        if name not in stored or name not in fresh:
            diffs.append([f"{name}: only in the {'stored entry' if name in stored else 'new build'}"])
        elif (offset := _first_difference(stored[name], fresh[name])) is not None:
            diffs.append(_diff_of_file(name, stored[name], fresh[name], offset))
    lines = [line for diff in diffs[:_FILES_SHOWN] for line in diff]
    return lines + ([f"... and {len(diffs) - _FILES_SHOWN:,} more files"] if len(diffs) > _FILES_SHOWN else [])


def _first_difference(stored: Content, fresh: Content) -> int | None:
    """Returns the offset of the first byte that differs, or None."""
    old_chunks, new_chunks = (filter(None, map(bytes, as_stream(each).chunks())) for each in (stored, fresh))
    old, new, offset = b"", b"", 0
    while True:
        old, new = old or next(old_chunks, b""), new or next(new_chunks, b"")
        if not old or not new:
            return offset if old or new else None
        length = min(len(old), len(new))
        if old[:length] != new[:length]:
            return offset + _common_length(old, new)
        old, new, offset = old[length:], new[length:], offset + length


def _diff_of_file(name: str, stored: Content, fresh: Content, offset: int) -> list[str]:
    old, new = _lines_of(stored), _lines_of(fresh)
    if old is None or new is None or old == new:
        return [f"{name}: {len(stored):,} bytes stored, {len(fresh):,} bytes now; they first differ at offset {offset}"]
    # Before any line is cut, which could part a secret from its name.
    old, new = (masked("\n".join(lines)).split("\n") for lines in (old, new))
    if old == new:
        return [f"{name}: it differs only in values that look like secrets, first at offset {offset}"]
    lines = list(islice(_hunks(old, new), _LINES_SHOWN + 1))
    more = ["..."] if len(lines) > _LINES_SHOWN else []
    return [f"--- {name} (stored)", f"+++ {name} (new build)", *lines[:_LINES_SHOWN], *more]


def _lines_of(content: Content) -> list[str] | None:
    """Returns None for a file that is not text, or is too large to be read as text."""
    if len(content) > _MAX_TEXT_BYTES:
        return None
    # NVRTC ends PTX with a NUL.
    data = as_stream(content).read().removesuffix(b"\0")
    try:
        return None if b"\0" in data else data.decode().removesuffix("\n").split("\n")
    except UnicodeDecodeError:
        return None


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    """Yields a unified diff of the stretch in which the changes lie, or of its first change if that is long."""
    first = _common_length(old, new)
    column = _common_length(*("".join(lines[first : first + 1]) for lines in (old, new)))
    start = max(first - _CONTEXT, 0)
    unchanged_end = max(_common_length(old[first:][::-1], new[first:][::-1]) - _CONTEXT, 0)
    old, new = (lines[start : len(lines) - unchanged_end] for lines in (old, new))
    diff = difflib.unified_diff(old[:_MAX_LINES_MATCHED], new[:_MAX_LINES_MATCHED], n=_CONTEXT, lineterm="")
    # The first two lines name the files.
    lines = list(diff)[2:]
    if max(len(old), len(new)) > _MAX_LINES_MATCHED:
        lines[1:] = [*takewhile(lambda line: not line.startswith("@@"), lines[1:]), "..."]
    for line in lines:
        if line.startswith("@@"):
            yield re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + start), line)
        else:
            yield line[0] + _around(line[1:], column)


def _around(text: str, column: int) -> str:
    """Cuts a long line down to the place where the first change begins."""
    if len(text) <= _LINE_WIDTH:
        return text
    start = min(max(column - _LINE_WIDTH // 2, 0), len(text) - _LINE_WIDTH)
    return f"{'...' if start else ''}{text[start : start + _LINE_WIDTH]}{'...' if text[start + _LINE_WIDTH :] else ''}"


def _common_length(old: Sequence[object], new: Sequence[object]) -> int:
    return next((at for at, (ours, theirs) in enumerate(zip(old, new)) if ours != theirs), min(len(old), len(new)))

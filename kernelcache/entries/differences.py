"""The lines in which two entries differ, and how each change is written."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import versions_in
from kernelcache.entries.nearest import fields_of
from kernelcache.support.imports import late
from kernelcache.support.masking import masked, secrets_in

if TYPE_CHECKING:
    import difflib
else:
    difflib = late("difflib")

_LINE_WIDTH = 200


class Difference(NamedTuple):
    """One key part, or one line of it. None stands for the side that lacks it."""

    part: str
    old: str | None
    new: str | None


def differences_between(old_row: IndexRow, new_row: IndexRow) -> Iterator[Difference]:
    """Yields each line that has changed, part by part. A secret that has changed is *** on both sides."""
    old_fields, new_fields = fields_of(old_row), fields_of(new_row)
    is_in_details = "target" in old_row.details and "target" in new_row.details
    # Under another library's digest, the target is not known until the kernel has been compiled.
    if is_in_details or (not new_row.target and old_row.parts != new_row.parts):
        del old_fields["target"], new_fields["target"]
    if not new_row.bytes:
        # A miss may not know every detail before its compile, such as which headers it reads.
        for unknown in old_row.details.keys() - new_row.details.keys() - old_row.parts.keys():
            old_fields.pop(unknown, None)
    changed = [part for part in new_fields | old_fields if old_fields.get(part) != new_fields.get(part)]
    # A library's own digest, such as "triton key", says nothing where a readable part has changed with it.
    readable = [part for part in changed if not part.endswith(" key")]
    known = secrets_in([*old_fields.items(), *new_fields.items()])
    for part in readable if old_row.details and readable else changed:
        old, new = (fields[part].split("\n") if part in fields else [] for fields in (old_fields, new_fields))
        shown_old, shown_new = (masked("\n".join(lines), part, known).split("\n") for lines in (old, new))
        for change, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if change != "equal":
                for pair in zip_longest(shown_old[old_start:old_end], shown_new[new_start:new_end]):
                    yield Difference(part.strip(), *pair)


def format_change(old: str | None, new: str | None) -> str:
    """Writes `BLOCK 128 -> 256` for the lines `BLOCK: 128` and `BLOCK: 256`, and any others whole."""
    (name, _, old_value), (new_name, _, new_value) = ((line or "").partition(": ") for line in (old, new))
    if old_value and new_value and name == new_name and " " not in name:
        return f"{name} {' -> '.join(_shortened(_shown(old_value), _shown(new_value)))}"
    return " -> ".join(_shortened(_shown(old), _shown(new)))


def format_versions(old: str, new: str) -> str:
    """Writes `torch 2.13 -> 2.14` for two toolchains that differ in their versions, and any others whole."""
    before, after = versions_in(old), versions_in(new)
    changes = [
        f"{name} {before[name]} -> {after[name]}" for name in after if before.get(name, after[name]) != after[name]
    ]
    return ", ".join(changes) if changes and before.keys() == after.keys() else " -> ".join(_shortened(old, new))


def is_digest(line: str | None) -> bool:
    """Whether a line is the digest that stands for a long part or a source."""
    return line is not None and line.startswith("xxh3:")


def _shown(line: str | None) -> str:
    if line is None:
        return "(none)"
    return line[:13] if is_digest(line) else line or '""'


def _shortened(*lines: str) -> Iterator[str]:
    """Cuts long lines down to the place where they begin to differ."""
    common = next((at for at, marks in enumerate(zip_longest(*lines)) if len(set(marks)) > 1), 0)
    start = max(common - _LINE_WIDTH // 2, 0) if max(map(len, lines)) > _LINE_WIDTH else 0
    for line in lines:
        before, after = "..." if start else "", "..." if len(line) > start + _LINE_WIDTH else ""
        yield before + line[start : start + _LINE_WIDTH] + after

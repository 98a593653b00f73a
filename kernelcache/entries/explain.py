"""Why a key missed: how it differs from the nearest entry that was there."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from kernelcache.entries.entry import MEMO, REBUILT, Entry
from kernelcache.entries.index_row import IndexRow, indexed
from kernelcache.entries.key import HALF_ID, Key
from kernelcache.support.imports import late
from kernelcache.support.log import printable
from kernelcache.support.units import format_age

if TYPE_CHECKING:
    import difflib
    import shlex
else:
    difflib = late("difflib")
    shlex = late("shlex")

# A changed op renumbers all after it, so the first few lines of a part say the most.
_LINES_SHOWN = 6
_LINE_WIDTH = 200


class Difference(NamedTuple):
    """One key part, or one line of it. None stands for the side that lacks it."""

    part: str
    old: str | None
    new: str | None


class Explanation(NamedTuple):
    """A key that missed, the nearest entry that was there, and how the two differ."""

    wanted: IndexRow
    nearest: IndexRow | None
    differences: list[Difference]

    def text(self) -> str:
        """Says what missed, and lists the differences."""
        wanted, nearest = self.wanted, self.nearest
        target = f" for {known}" if (known := wanted.target or wanted.details.get("target")) else ""
        heading = f"{wanted.name or wanted.id[:8]} missed{target}."
        if REBUILT in wanted.labels:
            return printable(f"{heading} Its stored entry could not be used: {wanted.labels[REBUILT]}.")
        if nearest is None:
            return printable(f"{heading} No earlier entry resembles it: it is new, or was evicted or removed.")
        named = f" ({nearest.name})" if nearest.name != wanted.name else ""
        place = f" in {where}" if (where := nearest.bundle or nearest.remote) else ""
        age = format_age(time.time() - nearest.created)
        lines = [f"{heading} Nearest entry: {nearest.id[:8]}{named}, stored {age}{place}"]
        labels = {part: f"{part} ({label})" for part, label in wanted.labels.items()}
        by_part: dict[str, list[str]] = {}
        for part, old, new in self.differences:
            by_part.setdefault(labels.get(part, part), []).append(_change(old, new))
        width = max(map(len, by_part), default=0)
        for part, changes in by_part.items():
            if (more := len(changes) - _LINES_SHOWN) > 0:
                changes[_LINES_SHOWN:] = [f"... and {more} more"]
            lines += [f"  {part:<{width}}  {change}" for change in changes]
        return "\n".join(map(printable, lines))

    def with_advice(self) -> str:
        """Gives the text, and then the way out if there is one."""
        return f"{self.text()}\n{self.advice()}".strip()

    def advice(self) -> str:
        """Names the way out, where the same kernel is there for another compiler, GPU or version of kernelcache."""
        differing = {difference.part for difference in self.differences}
        # Of a traced kernel, these follow from the other parts.
        generated = {"source", "options"} if "graph" in self.wanted.parts else set()
        # Of a Triton kernel, this follows from the target.
        generated |= {"assembler"} if "target" in differing else set()
        if self.nearest is None or not differing or not differing <= {"toolchain", "target", *generated}:
            return ""
        ways = ["set KERNELCACHE_TOOLCHAIN=any"] if differing == {"toolchain"} else []
        if self.nearest.bundle:
            target = self.wanted.target or self.wanted.details.get("target", "")
            imports = " --import MODULE" if self.nearest.origin == "triton" else ""
            command = (
                f"kernelcache prewarm --target {target} --from {shlex.quote(self.nearest.bundle)}{imports} -o FILE"
            )
            ways.insert(0, f"rebuild the bundle with `{command}`")
        sentences = []
        if "source" in differing and "target" not in differing:
            sentences.append("Another version of kernelcache made it.")
        if ways:
            sentences.append(f"To make it hit, {', or '.join(ways)}.")
        return printable(" ".join(sentences))


def wanted_row(key: Key, name: str, labels: Mapping[str, str], details: Mapping[str, str]) -> IndexRow:
    """Makes a row that stands for an entry that does not exist yet."""
    now = time.time()
    return IndexRow(
        key.id, name, key.target, key.toolchain, indexed(key.parts), labels, now, 0.0, 0, now, details=indexed(details)
    )


def explain(
    wanted: IndexRow, rows: Iterable[IndexRow], read: Callable[[IndexRow], Entry | None] | None = None
) -> Explanation:
    """Finds the nearest earlier entry among those with the same name, or the same parts but for one.

    A row holds only the digest of a long part. If such a part differs, `read` is asked for the two entries.
    """
    lines = _lines(wanted)
    nearest, least = None, None
    for row in () if REBUILT in wanted.labels else rows:
        if row.id == wanted.id or (row.created > wanted.created and not row.bundle):
            continue
        if row.role == MEMO and wanted.role != MEMO:
            continue
        same_name = bool(wanted.name) and row.name == wanted.name
        same_parts = row.id[:HALF_ID] == wanted.id[:HALF_ID] or row.parts == wanted.parts
        if same_name or same_parts or _is_alike(row, wanted):
            other = _lines(row)
            distance = (not (same_name or same_parts), len(lines ^ other) / len(lines | other), -row.created)
            if least is None or distance < least:
                nearest, least = row, distance
    if nearest is None:
        return Explanation(wanted, None, [])
    differences = list(_differences(nearest, wanted))
    has_digest = any(_is_digest(each.old) or _is_digest(each.new) for each in differences)
    if read and has_digest and (old := read(nearest)) and (new := read(wanted)):
        differences = list(_differences(_in_full(nearest, old), _in_full(wanted, new)))
    return Explanation(wanted, nearest, differences)


def _in_full(row: IndexRow, entry: Entry) -> IndexRow:
    return row._replace(parts=entry.key.parts, details=entry.details)


def _is_alike(row: IndexRow, wanted: IndexRow) -> bool:
    ours, theirs = _parts_and_details(wanted), _parts_and_details(row)
    if len(ours) < 2 or theirs.keys() != ours.keys():
        return False
    differing = sum(text != theirs[name] for name, text in ours.items())
    # Without a name to go by, any part in common will do.
    return differing == 1 or (not wanted.name and differing < len(ours))


def _parts_and_details(row: IndexRow) -> Mapping[str, str]:
    """Returns the key parts and the details together. A detail with a part's name gets a trailing space."""
    if not row.details:
        return row.parts
    return {**row.parts, **{f"{name} " if name in row.parts else name: text for name, text in row.details.items()}}


def _fields(row: IndexRow) -> dict[str, str]:
    return {"target": row.target, "toolchain": row.toolchain} | {
        # A part may itself be called "target".
        f"{name} " if name in ("target", "toolchain") else name: text
        for name, text in _parts_and_details(row).items()
    }


def _lines(row: IndexRow) -> set[tuple[str, str]]:
    return {(name, line) for name, text in _fields(row).items() for line in text.split("\n")}


def _differences(old_row: IndexRow, new_row: IndexRow) -> Iterator[Difference]:
    old_fields, new_fields = _fields(old_row), _fields(new_row)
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
    for part in readable if old_row.details and readable else changed:
        old, new = (fields[part].split("\n") if part in fields else [] for fields in (old_fields, new_fields))
        for change, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            if change != "equal":
                for pair in zip_longest(old[old_start:old_end], new[new_start:new_end]):
                    yield Difference(part.strip(), *pair)


def _change(old: str | None, new: str | None) -> str:
    """Writes `BLOCK 128 -> 256` for the lines `BLOCK: 128` and `BLOCK: 256`, and any others whole."""
    (name, _, old_value), (new_name, _, new_value) = ((line or "").partition(": ") for line in (old, new))
    if old_value and new_value and name == new_name and " " not in name:
        return f"{name} {' -> '.join(_shortened(_shown(old_value), _shown(new_value)))}"
    return " -> ".join(_shortened(_shown(old), _shown(new)))


def _shown(line: str | None) -> str:
    if line is None:
        return "(none)"
    return line[:13] if _is_digest(line) else line or '""'


def _is_digest(line: str | None) -> bool:
    return line is not None and line.startswith("xxh3:")


def _shortened(*lines: str) -> Iterator[str]:
    """Cuts long lines down to the place where they begin to differ."""
    common = next((at for at, marks in enumerate(zip_longest(*lines)) if len(set(marks)) > 1), 0)
    start = max(common - _LINE_WIDTH // 2, 0) if max(map(len, lines)) > _LINE_WIDTH else 0
    for line in lines:
        before, after = "..." if start else "", "..." if len(line) > start + _LINE_WIDTH else ""
        yield before + line[start : start + _LINE_WIDTH] + after

"""Why a key missed: how it differs from the nearest entry that was there."""

import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelcache.entries.differences import Difference, differences_between, format_change, is_digest
from kernelcache.entries.entry import REBUILT, REVOKED_BY, Entry, source_files_of
from kernelcache.entries.index_row import IndexRow, indexed, is_traced
from kernelcache.entries.key import Key, digest
from kernelcache.entries.nearest import nearest_to
from kernelcache.entries.selection import short_ids
from kernelcache.support.imports import late
from kernelcache.support.log import printable
from kernelcache.support.masking import HIDDEN, masked
from kernelcache.support.units import format_age

if TYPE_CHECKING:
    import shlex
else:
    shlex = late("shlex")

RESEMBLES_NONE = "it is new: no earlier entry resembles it"
# A changed op renumbers all after it, so the first few lines of a part say the most.
_LINES_SHOWN = 6
_CHANGES_IN_ONE_LINE = 2
# In characters.
_FEW_WORDS = 50
# A longer text is not compared line by line, which can take quadratic time.
_MAX_COMPARED_LINES = 20_000
# Targets that `prewarm` takes.
_BUILDABLE = r"sm_\d+[af]?|x86-64(?:-v\d)?|aarch64"


class Removal(NamedTuple):
    """That an entry left a store or a remote."""

    time: float
    # Otherwise a command removed it.
    is_eviction: bool
    # The command and its host, where that is known.
    by: str = ""

    def told(self, place: str, *, with_age: bool = True) -> str:
        """Says what happened, such as "evicted from the store 2 days ago, to keep it within its size limit"."""
        age = f" {format_age(time.time() - self.time)}" if with_age else ""
        if self.is_eviction:
            return f"evicted from {place}{age}, to keep it within its size limit"
        return f"removed from {place}{age}, by {self.by or '`prune`, `rm` or `verify --fix`'}"


class Explanation(NamedTuple):
    """A key that missed, the nearest entry that was there, and how the two differ."""

    wanted: IndexRow
    nearest: IndexRow | None = None
    differences: tuple[Difference, ...] = ()
    # Of the very entry, before it missed.
    removal: Removal | None = None
    # The form of the nearest entry's id that names it alone.
    nearest_id: str = ""
    # What the nearest entry's bundle was built for.
    bundle_targets: tuple[str, ...] = ()
    # The parts that are digests, and whose differences are lines of the source that they stand for.
    from_source: tuple[str, ...] = ()
    # The reason that its run's report gives, and a name for that run.
    reported: str = ""
    run: str = ""

    def text(self) -> str:
        """Says what missed, and lists the differences."""
        wanted, nearest = self.wanted, self.nearest
        target = f" for {known}" if (known := wanted.target or wanted.details.get("target")) else ""
        heading = f"{masked(wanted.name) or wanted.id[:8]} missed{target}."
        if self.reported:
            heading = f"{heading[:-1]} in {self.run}: {self.reported}."
            if nearest is None:
                return printable(heading)
        elif cause := self._own_cause():
            return printable(f"{heading} {cause[0].upper()}{cause[1:]}.")
        elif nearest is None:
            return printable(f"{heading} No earlier entry resembles it: it is new here.")
        named = f" ({masked(nearest.name)})" if nearest.name != wanted.name else ""
        place = f" in {where}" if (where := nearest.bundle or nearest.remote) else ""
        age = format_age(time.time() - nearest.created)
        other = f"{self.nearest_id}{named}, stored {age}{place}"
        lines = [heading, f"Compared with {other}"] if self.reported else [f"{heading} Nearest entry: {other}"]
        by_part: dict[str, list[str]] = {}
        for part, old, new in self.differences:
            by_part.setdefault(self._labelled(part), []).append(format_change(old, new))
        width = max(map(len, by_part), default=0)
        for part, changes in by_part.items():
            if (more := len(changes) - _LINES_SHOWN) > 0:
                changes[_LINES_SHOWN:] = [f"... and {more} more"]
            lines += [f"  {part:<{width}}  {change}" for change in changes]
        return "\n".join(map(printable, lines))

    def in_one_line(self) -> str:
        """Gives the cause alone. It quotes only what keys and details hold."""
        if cause := self.reported or self._own_cause():
            return cause
        if self.nearest is None:
            return RESEMBLES_NONE
        return f"{self.changes_in_one_line()} (against {self.nearest_id})"

    def changes_in_one_line(self) -> str:
        """Names the first few differences, and counts the others."""
        changes: dict[str, str] = {}
        for part, old, new in self._telling_differences():
            if part in self.from_source or (is_digest(old) and is_digest(new)):
                changes.setdefault(part, f"{self._labelled(part)} changed")
            else:
                # A dtype that has changed in several lines is one change.
                old_words, new_words = (set(re.findall(r"\w+", line or "")) for line in (old, new))
                words = " ".join(sorted(old_words ^ new_words)) or part
                # One op more or less renumbers all that follow it.
                words = part if part == "graph" and words not in changes else words
                # What is hidden may have changed too.
                words = part if HIDDEN in (old or "") and HIDDEN in (new or "") else words
                changes.setdefault(words, f"{self._labelled(part)} {format_change(old, new).strip()}")
        shown = "; ".join(list(changes.values())[:_CHANGES_IN_ONE_LINE]) or "it differs in nothing that can be read"
        more = f"; {len(changes) - _CHANGES_IN_ONE_LINE:,} more" if len(changes) > _CHANGES_IN_ONE_LINE else ""
        return shown + more

    def first_change(self) -> str:
        """Names the first difference in a few words, such as "dtype float32 -> float16"."""
        part, old, new = next(iter(self._telling_differences()), ("something", None, None))
        if part in (*self.from_source, "graph") or old == new or is_digest(old) or is_digest(new):
            return f"{part} changed"
        change = format_change(old, new).strip()
        old_words, new_words = (re.findall(r"[\w.]+", line or "") for line in (old, new))
        gone, come = (
            [word for word in old_words if word not in new_words],
            [word for word in new_words if word not in old_words],
        )
        if len(change) > _FEW_WORDS and len(set(gone)) == len(set(come)) == 1:
            change = f"{gone[0]} -> {come[0]}"
        return f"{part} {change}" if len(change) <= 2 * _FEW_WORDS else f"{part} changed"

    def with_advice(self) -> str:
        """Gives the text, and then the way out if there is one."""
        return f"{self.text()}\n{self.advice()}".strip()

    def advice(self) -> str:
        """Names the way out, where the same kernel was evicted, or is there for another compiler, GPU or version."""
        if self.removal and self.removal.is_eviction:
            return "To keep more kernels, raise KERNELCACHE_MAX_SIZE."
        differing = {difference.part for difference in self.differences}
        if self.nearest is None or not differing or not differing <= {"toolchain", "target", *self._derived_parts()}:
            return ""
        ways = ["set KERNELCACHE_TOOLCHAIN=any"] if differing == {"toolchain"} else []
        if self.nearest.bundle:
            # What it writes holds only the targets that it is given.
            ours = self.wanted.target or self.wanted.details.get("target", "")
            targets = shlex.quote(",".join(sorted({ours, *self.bundle_targets} - {""})))
            imports = " --import MODULE" if self.nearest.origin == "triton" else ""
            bundle = shlex.quote(self.nearest.bundle)
            command = f"kernelcache prewarm --target {targets} --from {bundle}{imports} -o {bundle}"
            ways.insert(0, f"rebuild the bundle with `{command}`")
        sentences = []
        if "source" in differing and "target" not in differing:
            sentences.append("Another version of kernelcache made it.")
        if ways:
            sentences.append(f"To make it hit, {', or '.join(ways)}.")
        return printable(" ".join(sentences))

    def _own_cause(self) -> str:
        """Says what became of this very entry, if there was one."""
        if REBUILT in self.wanted.labels:
            fault = masked(self.wanted.labels[REBUILT])
            return fault if fault.startswith(REVOKED_BY) else f"its stored entry could not be used: {fault}"
        return f"it was {self.removal.told('the store')}" if self.removal else ""

    def _telling_differences(self) -> Sequence[Difference]:
        """Leaves out the differences that follow from others."""
        derived = self._derived_parts()
        if is_traced(self.wanted) and any(each.part.startswith("array ") for each in self.differences):
            # A traced kernel's numbers take the dtypes of its arrays.
            derived.add("numbers")
        return [each for each in self.differences if each.part not in derived] or self.differences

    def _derived_parts(self) -> set[str]:
        """Names the parts that follow from the others: a traced kernel's source, and Triton's assembler."""
        derived = {"source", "options"} if "graph" in self.wanted.parts else set()
        return derived | ({"assembler"} if any(each.part == "target" for each in self.differences) else set())

    def _labelled(self, part: str) -> str:
        return f"{part} ({masked(self.wanted.labels[part])})" if part in self.wanted.labels else part


def wanted_row(
    key: Key, name: str, labels: Mapping[str, str], details: Mapping[str, str], origin: str, role: str
) -> IndexRow:
    """Makes a row that stands for an entry that does not exist yet."""
    now = time.time()
    parts = indexed(key.parts)
    return IndexRow(
        key.id, name, key.target, key.toolchain, parts, labels, now, 0.0, 0, now, origin, role, indexed(details)
    )


def explain(
    wanted: IndexRow,
    rows: Iterable[IndexRow],
    read: Callable[[IndexRow], Entry | None] | None = None,
    removal: Removal | None = None,
) -> Explanation:
    """Compares a miss with the nearest of these entries; see `nearest_to`.

    A row holds only the digest of a long part or of a source. If such a part differs, `read` is asked for both entries.
    """
    if removal or REBUILT in wanted.labels:
        return Explanation(wanted, removal=removal)
    rows = list(rows)
    return compare(wanted, nearest, rows, read) if (nearest := nearest_to(wanted, rows)) else Explanation(wanted)


def compare(
    wanted: IndexRow, nearest: IndexRow, rows: list[IndexRow], read: Callable[[IndexRow], Entry | None] | None
) -> Explanation:
    """Lists how two entries differ. `rows` are others beside them."""
    differences, from_source = tuple(differences_between(nearest, wanted)), dict[str, str]()
    digests = {each.part for each in differences if is_digest(each.old) or is_digest(each.new)}
    if "graph" in wanted.parts:
        digests.discard("source")
    if read and digests and (old := read(nearest)) and (new := read(wanted)):
        old_texts, new_texts = _source_texts(old, digests), _source_texts(new, digests)
        from_source = {part: text for part, text in new_texts.items() if part in old_texts}
        old_row = _in_full(nearest, old, {part: old_texts[part] for part in from_source})
        differences = tuple(differences_between(old_row, _in_full(wanted, new, from_source))) or differences
    # A miss that was not compiled has no bytes, and so no id that `show` could confuse with this one.
    alike = {nearest.id, *(row.id for row in (wanted, *rows) if row.bytes and row.id[:8] == nearest.id[:8])}
    targets = {row.target for row in rows if nearest.bundle and row.bundle == nearest.bundle}
    buildable = tuple(sorted(target for target in targets if re.fullmatch(_BUILDABLE, target)))
    return Explanation(
        wanted, nearest, differences, None, short_ids(list(alike))[nearest.id], buildable, tuple(from_source)
    )


def _in_full(row: IndexRow, entry: Entry, texts: Mapping[str, str]) -> IndexRow:
    details = {name: texts.get(name, text) for name, text in entry.details.items()}
    return row._replace(parts={name: texts.get(name, text) for name, text in entry.key.parts.items()}, details=details)


def _source_texts(entry: Entry, parts: Collection[str]) -> dict[str, str]:
    """Returns the text of each of these parts that is the digest of a source in the entry or its recipe."""
    texts = [*_bytes_in(entry.recipe.data if entry.recipe else {}, depth=3), *source_files_of(entry).values()]
    by_digest = {digest(data): data for data in texts}
    digests = {**entry.details, **entry.key.parts}
    found = {part: by_digest[digests[part]] for part in parts if digests.get(part) in by_digest}
    return {
        part: "\n".join(data.decode(errors="replace").splitlines())
        for part, data in found.items()
        if data.count(b"\n") <= _MAX_COMPARED_LINES
    }


def _bytes_in(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, bytes):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _bytes_in(item, depth - 1)

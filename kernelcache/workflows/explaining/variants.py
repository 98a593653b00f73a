"""Says in a few words what an entry is, and how it differs from the others of its name."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from kernelcache.entries.entry import LINE, POSITION
from kernelcache.entries.index_row import IndexRow, is_traced, ops_of
from kernelcache.entries.masked_entries import masked_row

# The parts and details of Triton's entries that tell one function's variants apart.
_TRITON_PARTS = (
    "constexprs",
    "options",
    "signature",
    "globals",
    "other globals",
    "environment",
    "first line",
    "tuned for",
    "gpu",
)
_SOURCE_LINE = "source="
# The ends of the names of parts that follow from the others.
_DERIVED = (" key", "implied options")
# Of any other origin, whose parts may be whole programs.
_MAX_SETTINGS, _MAX_SETTING_LENGTH = 3, 60


def variants_of(rows: Iterable[IndexRow]) -> dict[str, str]:
    """Says, by id, how each entry differs from the others of its name and target, as in `BLOCK=128`.

    A traced kernel has its position in its call before that, and its source line and ops after.
    """
    families: dict[tuple[str, ...], list[IndexRow]] = defaultdict(list)
    for row in rows:
        families[row.name, row.target, row.role, row.origin, row.labels.get(POSITION, "")].append(row)
    variants = {}
    for family in families.values():
        settings = [_settings(masked_row(row)) if len(family) > 1 else [] for row in family]
        counts = Counter(setting for each in settings for setting in each)
        for row, its_settings in zip(family, settings):
            if words := _words(row, [setting for setting in its_settings if counts[setting] < len(family)]):
                variants[row.id] = " ".join(words)
    return variants


def _words(row: IndexRow, own_settings: list[str]) -> list[str]:
    # Inductor's kernels of one name differ in nothing but their source.
    if row.origin == "triton" and (named := [each for each in own_settings if not each.startswith(_SOURCE_LINE)]):
        return named
    own_settings = [each.removeprefix(_SOURCE_LINE) if row.origin == "triton" else each for each in own_settings]
    words = [setting[:_MAX_SETTING_LENGTH] for setting in own_settings[:_MAX_SETTINGS]]
    if not is_traced(row):
        return words
    position = "" if row.labels.get(POSITION) == "1 of 1" else row.labels.get(POSITION, "").replace(" of ", "/")
    return [word for word in (position, *words, row.labels.get(LINE), ",".join(dict.fromkeys(ops_of(row)))) if word]


def _settings(row: IndexRow) -> list[str]:
    """Lists the short facts about an entry that others of its name may not share."""
    texts = {**row.parts, **row.details}
    if is_traced(row):
        arrays = " ".join(text for part, text in texts.items() if part.startswith("array "))
        return [*dict.fromkeys(re.findall(r"(\w+)\[", arrays)), row.toolchain.partition(",")[0]]
    parts = (
        (*_TRITON_PARTS, "source")
        if row.origin == "triton"
        else [part for part in texts if not part.endswith(_DERIVED)]
    )
    lines = [(part, line.strip()) for part in parts for line in texts.get(part, "").splitlines()]
    settings = (
        line.replace(": ", "=", 1) if ": " in line and part != "source" else f"{part}={line}" for part, line in lines
    )
    shortened = (re.sub(r"xxh3:(\w{8})\w+", r"\1", each).replace(", divisible by ", ":") for each in settings)
    return list(dict.fromkeys([*shortened, row.toolchain]))

"""Picks the entries that a query asks for: by the command line's filters, and by the words in the search box."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from kernelcache.compilers.targets import target_patterns
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.key import HALF_ID, SIBLING_PREFIX
from kernelcache.entries.masked_entries import masked_row
from kernelcache.entries.selection import Filter
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.server.page.query import Query
from kernelcache.support.units import parse_age

# Named as the options of `ls` are.
FILTERS = ("name", "target", "toolchain", "origin", "older-than", "newer-than")
_MAX_WORDS = 10
# The start of an id, or the form with a dash that `ls` prints.
_ID = re.compile(r"([0-9a-f]{4,64})(?:-([0-9a-f]{1,32}))?")
# Triton has its own names for NumPy's and torch's dtypes.
_DTYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_SYNONYMS = _DTYPES | {triton: numpy for numpy, triton in _DTYPES.items()}


def search(rows: Sequence[IndexRow], query: Query) -> list[IndexRow]:
    """Returns the rows that pass every filter and have every word. Raises ArgumentError for a bad value."""
    found = Filter(
        names=query.all("name"),
        targets=tuple(pattern for text in _listed(query.all("target")) for pattern in _target_filter(text, rows)),
        toolchains=query.all("toolchain"),
        origins=_listed(query.all("origin")),
        older_than=_age(query.get("older-than")),
        newer_than=_age(query.get("newer-than")),
    ).select(rows)
    for word in _words(query.get("q").casefold()):
        found = _having(word, found)
    return found


def _listed(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(each.strip() for text in texts for each in re.split("[,;]", text) if each.strip())


def _age(text: str) -> float | None:
    return parse_age(text) if text else None


def _target_filter(text: str, rows: Sequence[IndexRow]) -> list[str]:
    try:
        return target_patterns(text)
    except ArgumentError:
        # Entries put in through kc.Cache can have any target.
        if Filter(targets=(text,)).select(rows):
            return [text]
        raise


def _as_targets(word: str) -> tuple[str, ...]:
    with suppress(KernelCacheError):
        return tuple(target_patterns(word))
    return ()


def _words(text: str) -> list[str]:
    """Splits a search at its spaces, but for those in a GPU's name, such as "RTX 4090"."""
    words = [text] if _as_targets(text) else text.split()
    if len(words) > _MAX_WORDS:
        raise ArgumentError(f"a search takes at most {_MAX_WORDS} words")
    return words


def _having(word: str, rows: list[IndexRow]) -> list[IndexRow]:
    """Returns the rows with a word in a column, as their id, or whole in a key part."""
    targets = _as_targets(word)
    # A column's text is matched as a filter would match it if the word has wildcards, and otherwise in any part.
    pattern = (word if "*" in word or "?" in word else f"*{word}*",)
    filters = [Filter(names=pattern), Filter(targets=targets or pattern), Filter(origins=pattern)]
    if not targets:
        filters.append(Filter(toolchains=pattern))
    ids = {row.id for each in filters for row in each.select(rows)}
    if as_id := _ID.fullmatch(word):
        ids.update(row.id for row in rows if _has_id(row.id, as_id[1], as_id[2] or ""))
    # A word such as 90 stands in many parts where it means no GPU.
    if not targets:
        spellings = {word, _SYNONYMS.get(word, word)}
        whole = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, spellings))})(?![^\W_])")

        def has_word(row: IndexRow) -> bool:
            text = "\n".join([*row.parts.values(), *row.details.values(), *row.labels.values()]).casefold()
            # Looking for the plain text first is many times quicker.
            return any(each in text for each in spellings) and whole.search(text) is not None

        # A match inside a secret would confirm a guess of it.
        ids.update(row.id for row in rows if has_word(row) and ((shown := masked_row(row)) is row or has_word(shown)))
    return [row for row in rows if row.id in ids]


def _has_id(entry_id: str, start: str, after_dash: str) -> bool:
    return entry_id.startswith(start) and any(entry_id.startswith(after_dash, at) for at in (HALF_ID, SIBLING_PREFIX))

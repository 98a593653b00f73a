"""Picks the entries that a query asks for: by the command line's filters, and by the words in the search box."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from kernelcache.compilers.targets import target_patterns
from kernelcache.entries.index_row import IndexRow
from kernelcache.entries.masked_entries import masked_row
from kernelcache.entries.selection import Filter, is_like_an_id, with_id
from kernelcache.errors import ArgumentError, KernelCacheError
from kernelcache.server.page.functions import FunctionNames, has_function
from kernelcache.server.page.query import Query
from kernelcache.support.units import parse_age, tidy
from kernelcache.workflows.queries import filter_of

# Named as the options of `ls` are.
FILTERS = ("name", "target", "toolchain", "origin", "older-than", "newer-than")
_MAX_WORDS = 10
# A shorter word would be the start of too many ids.
_SHORTEST_ID = 4
# Triton has its own names for NumPy's and torch's dtypes.
_DTYPES = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_SYNONYMS = _DTYPES | {triton: numpy for numpy, triton in _DTYPES.items()}


def search(rows: Sequence[IndexRow], query: Query, functions: FunctionNames) -> tuple[list[IndexRow], int]:
    """Returns the rows that pass every filter and have every word. Raises ArgumentError for a bad value.

    With them comes the number of entries whose functions there was no time to read.
    """
    typed = {f"{name}s": query.all(name) for name in ("target", "toolchain", "origin")}
    typed["names"] = query.spellings("name")
    ages = {"older_than": _age(query.get("older-than")), "newer_than": _age(query.get("newer-than"))}
    found = filter_of(typed | ages, lambda: rows).select(rows)
    words = _words(query.get("q").casefold())
    names, unread = ({}, 0) if all(map(_as_targets, words)) else functions.of(found)
    for word in words:
        found = _having(word, found, names)
    return found, unread


def _age(text: str) -> float | None:
    return parse_age(text) if text else None


def _as_targets(word: str) -> tuple[str, ...]:
    with suppress(KernelCacheError):
        return tuple(target_patterns(word))
    return ()


def _words(text: str) -> list[str]:
    """Splits a search at its spaces, but for those in a GPU's name, such as "RTX 4090"."""
    words = [text] if _as_targets(text) else [tidy(word) for word in text.split()]
    if len(words) > _MAX_WORDS:
        raise ArgumentError(f"a search takes at most {_MAX_WORDS} words")
    return words


def _having(word: str, rows: list[IndexRow], functions: Mapping[str, Iterable[str]]) -> list[IndexRow]:
    """Returns the rows with a word in a column or in a function's name, as their id, or whole in a key part."""
    targets = _as_targets(word)
    # A column's text is matched as a filter would match it if the word has wildcards, and otherwise in any part.
    pattern = (word if "*" in word or "?" in word else f"*{word}*",)
    filters = [Filter(names=pattern), Filter(targets=targets or pattern), Filter(origins=pattern)]
    if not targets:
        filters.append(Filter(toolchains=pattern))
    ids = {row.id for each in filters for row in each.select(rows)}
    if len(word) >= _SHORTEST_ID and is_like_an_id(word):
        ids.update(with_id(word, (row.id for row in rows)))
    # A word such as 90 stands in many parts where it means no GPU.
    if not targets:
        ids.update(entry_id for entry_id, names in functions.items() if has_function(names, word, pattern))
        spellings = {word, _SYNONYMS.get(word, word)}
        whole = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, spellings))})(?![^\W_])")

        def has_word(row: IndexRow) -> bool:
            text = "\n".join([*row.parts.values(), *row.details.values(), *row.labels.values()]).casefold()
            # Looking for the plain text first is many times quicker.
            return any(each in text for each in spellings) and whole.search(text) is not None

        # A match inside a secret would confirm a guess of it.
        ids.update(row.id for row in rows if has_word(row) and ((shown := masked_row(row)) is row or has_word(shown)))
    return [row for row in rows if row.id in ids]

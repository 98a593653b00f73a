"""Entries and index rows as they are shown: with *** for each value that looks like a secret."""

from collections.abc import Collection, Mapping
from functools import lru_cache

from kernelcache.entries.index_row import IndexRow
from kernelcache.support.masking import masked, secrets_in

# Many rows have the same name, toolchain or options.
_masked = lru_cache(maxsize=1024)(masked)


def masked_texts(texts: Mapping[str, str], known: Collection[str] = ()) -> dict[str, str]:
    """Masks key parts, details or labels, each under its name. `known` are the entry's secrets."""
    return {name: masked(text, name, known) for name, text in texts.items()}


def with_masked_names(row: IndexRow) -> IndexRow:
    """Masks what a listing shows of a row, and leaves its parts, which take longer."""
    name, toolchain = _masked(row.name), _masked(row.toolchain)
    return row if (name, toolchain) == (row.name, row.toolchain) else row._replace(name=name, toolchain=toolchain)


def masked_row(row: IndexRow) -> IndexRow:
    """Masks all of a row."""
    texts, row = [*row.parts.items(), *row.details.items(), *row.labels.items()], with_masked_names(row)
    if all(_masked(text, name) == text for name, text in texts):
        return row
    known = secrets_in(texts)
    parts, details, labels = (masked_texts(each, known) for each in (row.parts, row.details, row.labels))
    return row._replace(parts=parts, details=details, labels=labels)

"""Fits a table to a terminal's width, by dropping the columns of least worth and cutting long texts."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelcache.cli.formatting import layout
from kernelcache.support.log import printable

# No column is cut to less.
_NARROWEST = 8


class Column(NamedTuple):
    """One column of a table."""

    heading: str
    cells: Sequence[str]
    is_number: bool = False
    # The lowest is dropped first. None is never dropped.
    worth: int | None = None
    # The width that it is cut to before another column is dropped. None is never cut.
    shrinks_to: int | None = None
    # Whether a text loses its middle, and not its end.
    keeps_end: bool = False


def fitted(columns: Sequence[Column], width: int | None) -> list[str]:
    """Returns a table's lines, its header first. Without a width, nothing is dropped or cut."""
    texts = {each.heading: [printable(text) for text in (each.heading, *each.cells)] for each in columns}
    kept = list(columns)
    if width is not None:
        full = {heading: max(map(layout.room_for, cells)) for heading, cells in texts.items()}
        wanted = {each.heading: min(full[each.heading], each.shrinks_to or full[each.heading]) for each in columns}
        for column in sorted((each for each in columns if each.worth), key=lambda each: each.worth or 0):
            if _room_left(kept, wanted, width) < 0:
                kept.remove(column)
        widths = _shared_out(kept, wanted, full, width)
        for each in kept:
            cells = texts[each.heading]
            texts[each.heading] = [layout.shortened(text, widths[each.heading], each.keeps_end) for text in cells]
    rows = list(zip(*(texts[each.heading] for each in kept)))
    return layout.table_lines(None, rows, right=[at for at, each in enumerate(kept) if each.is_number])


def _room_left(columns: Sequence[Column], widths: dict[str, int], width: int) -> int:
    return width - sum(widths[each.heading] for each in columns) - len(layout.GAP) * (len(columns) - 1)


def _shared_out(columns: Sequence[Column], wanted: dict[str, int], full: dict[str, int], width: int) -> dict[str, int]:
    """Takes what is lacking from the widest columns that can be cut, or gives what is left to the narrowest."""
    widths, flexible = dict(wanted), [each.heading for each in columns if each.shrinks_to]
    while _room_left(columns, widths, width) < 0 and (wide := [each for each in flexible if widths[each] > _NARROWEST]):
        widths[max(wide, key=widths.__getitem__)] -= 1
    while _room_left(columns, widths, width) > 0 and (cut := [each for each in flexible if widths[each] < full[each]]):
        widths[min(cut, key=widths.__getitem__)] += 1
    return widths

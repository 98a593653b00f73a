"""Lays text out in columns, by the room that it takes in a terminal.

rich.table takes a hundred times as long over a listing, and can neither drop a column nor cut a name in its middle.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from kernelcache.support.imports import late
from kernelcache.support.log import printable

if TYPE_CHECKING:
    from rich import cells as rich_cells
else:
    rich_cells = late("rich.cells")

T = TypeVar("T")

_GAP = "  "
# No column is cut to less.
_NARROWEST = 8


class Column(NamedTuple, Generic[T]):
    """One column of a table that is fitted to a terminal."""

    heading: str
    text_of: Callable[[T], str]
    is_number: bool = False
    # The lowest is dropped first. 0 is never dropped.
    worth: int = 0
    # The width that it may be cut to before a column is dropped. 0 is never cut.
    shrinks_to: int = 0
    # Whether a text loses its middle, and not its end.
    keeps_end: bool = False


def table_lines(rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Returns a line for each row. `right` lists the columns that are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(_room_for, column)) for column in zip(*cells)]
    laid_out = []
    for row in cells:
        gaps = [" " * (width - _room_for(cell)) for cell, width in zip(row, widths)]
        padded = [gap + cell if at in right else cell + gap for at, (cell, gap) in enumerate(zip(row, gaps))]
        laid_out.append(_GAP.join(padded).rstrip())
    return laid_out


def fitted_lines(items: Sequence[T], columns: Iterable[Column[T]], width: int | None) -> list[str]:
    """Returns a header, and a line for each item. Given a width, it drops columns and cuts texts until they fit."""
    texts = {each: [each.heading, *(printable(each.text_of(item)) or "-" for item in items)] for each in columns}
    if width is not None:
        needed = {column: max(map(_room_for, cells)) for column, cells in texts.items()}

        def fits(longest: int = 0) -> bool:
            cut = sum(max(needed[each] - (longest or each.shrinks_to), 0) for each in texts if each.shrinks_to)
            return sum(needed[each] + len(_GAP) for each in texts) - len(_GAP) - cut <= width

        for column in sorted(texts, key=lambda each: each.worth):
            if column.worth and not fits():
                del texts[column]
        longest = next(filter(fits, range(width, _NARROWEST, -1)), _NARROWEST)
        for column, cells in texts.items():
            if column.shrinks_to:
                cells[:] = [shortened(text, longest, column.keeps_end) for text in cells]
    return table_lines(zip(*texts.values()), right=[at for at, column in enumerate(texts) if column.is_number])


def shortened(text: str, room: int, keeps_end: bool = True) -> str:
    """Cuts a text that takes more than `room` columns: in its middle, or else at its end."""
    if _room_for(text) <= room:
        return text
    end = rich_cells.set_cell_size(text[::-1], room // 3)[::-1] if keeps_end else ""
    return f"{rich_cells.set_cell_size(text, room - _room_for(end) - len('...'))}...{end}"


def _room_for(text: str) -> int:
    return len(text) if text.isascii() else rich_cells.cell_len(text)

"""Lays text out in columns, by the room that it takes in a terminal."""

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from kernelcache.support.imports import late
from kernelcache.support.log import printable

if TYPE_CHECKING:
    from rich import cells as rich_cells
else:
    rich_cells = late("rich.cells")

# Between two columns.
GAP = "  "


def room_for(text: str) -> int:
    """Counts the columns that a printable text takes."""
    return len(text) if text.isascii() else rich_cells.cell_len(text)


def shortened(text: str, room: int, keeps_end: bool = True) -> str:
    """Cuts a text that takes more than `room` columns: in its middle, or else at its end."""
    if room_for(text) <= room:
        return text
    end = rich_cells.set_cell_size(text[::-1], room // 3)[::-1] if keeps_end else ""
    return f"{rich_cells.set_cell_size(text, room - room_for(end) - len('...'))}...{end}"


def table_lines(header: Sequence[str] | None, rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Returns a line for each row, after the header's. `right` lists the columns that are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(room_for, column)) for column in zip(*cells)]
    laid_out = []
    for row in cells:
        gaps = [" " * (width - room_for(cell)) for cell, width in zip(row, widths)]
        padded = [gap + cell if at in right else cell + gap for at, (cell, gap) in enumerate(zip(row, gaps))]
        laid_out.append(GAP.join(padded).rstrip())
    return laid_out

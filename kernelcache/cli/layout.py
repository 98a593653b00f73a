"""Lays text out in columns, by the room that it takes in a terminal."""

from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from kernelcache.support.log import printable

# Between two columns.
GAP = "  "


def shortened(text: str, room: int, keeps_end: bool = True) -> str:
    """Cuts a text that takes more than `room` columns: in its middle, or else at its end."""
    if cell_len(text) <= room:
        return text
    end = set_cell_size(text[::-1], room // 3)[::-1] if keeps_end else ""
    return f"{set_cell_size(text, room - cell_len(end) - len('...'))}...{end}"


def table_lines(header: Sequence[str] | None, rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Returns the lines that `table` prints."""
    cells = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    laid_out = []
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths)]
        padded = [gap + cell if at in right else cell + gap for at, (cell, gap) in enumerate(zip(row, gaps))]
        laid_out.append(GAP.join(padded).rstrip())
    return laid_out

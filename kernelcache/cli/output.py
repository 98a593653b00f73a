"""Printing. Stored text is never read as markup or passed to a terminal with its control characters."""

import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import click
from rich.cells import cell_len, set_cell_size

from kernelcache.support.log import printable

T = TypeVar("T")

# Between two columns.
GAP = "  "


def line(text: str = "", *, bold: bool = False, err: bool = False) -> None:
    """Prints one line, with its control characters escaped."""
    encoding = sys.stdout.encoding or "utf-8"
    # click drops the styling when the output is not a terminal.
    click.secho(printable(text).encode(encoding, "backslashreplace").decode(encoding), bold=bold or None, err=err)


def heading(text: str) -> None:
    """Prints a blank line and a heading."""
    line()
    line(text, bold=True)


def note(text: str) -> None:
    """Prints a remark for a person, which a pipe does not get."""
    if sys.stdout.isatty():
        line(text)


def lines(text: str, indent: str = "", *, err: bool = False) -> None:
    """Prints text of several lines."""
    for each in text.splitlines():
        line(indent + each.expandtabs(4), err=err)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> None:
    """Prints one line for each row, never wrapped or cut, so that it serves grep too. `right` aligns columns."""
    for number, text in enumerate(table_lines(header, rows, right)):
        line(text, bold=bool(header) and number == 0)


def headed_lines(texts: Iterable[str]) -> None:
    """Prints the lines of a table that has a header."""
    for number, text in enumerate(texts):
        line(text, bold=number == 0)


def width() -> int | None:
    """Returns the columns of the terminal, or those that COLUMNS asks for. A pipe has no width otherwise."""
    is_known = sys.stdout.isatty() or os.environ.get("COLUMNS", "").strip().isdecimal()
    return shutil.get_terminal_size().columns if is_known else None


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


def as_json(value: object) -> None:
    """Prints a value as JSON."""
    click.echo(json.dumps(value, indent=2))


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Shows a bar on stderr while `items` are worked through, if a person is watching."""
    if not (sys.stderr.isatty() and sys.stdout.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import track

    yield from track(items, description, total, console=Console(stderr=True), transient=True)

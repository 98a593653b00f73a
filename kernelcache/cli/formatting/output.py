"""Printing. Stored text is never read as markup or passed to a terminal with its control characters."""

import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import click

from kernelcache.cli.formatting.tables import Column, fitted_lines, table_lines
from kernelcache.support.log import printable

T = TypeVar("T")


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
    for number, text in enumerate(table_lines([header, *rows] if header else rows, right)):
        line(text, bold=bool(header) and number == 0)


def fitted_table(items: Sequence[T], columns: Iterable[Column[T]]) -> None:
    """Prints a header and a line for each item, within the terminal's width."""
    for number, text in enumerate(fitted_lines(items, columns, width())):
        line(text, bold=number == 0)


def width() -> int | None:
    """Returns the columns that COLUMNS asks for, or else the terminal's. A pipe has none of its own."""
    asked = os.environ.get("COLUMNS", "").strip()
    # readline exports both of these to every child, and a script that reads our lines has asked for neither.
    if asked.isdecimal() and "LINES" not in os.environ:
        return int(asked) or None
    return os.get_terminal_size(sys.stdout.fileno()).columns or None if sys.stdout.isatty() else None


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

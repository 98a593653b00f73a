"""Writes the tables of docs/commands.md and docs/api.md from the commands' help and the public names' docstrings."""

import inspect
import re
from pathlib import Path

import click

import kernelcache as kc
from kernelcache.cli.main import main

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = re.compile(r"(?<=<!-- Written by tools/reference.py -->\n).*?(?=<!-- End -->)", re.DOTALL)
FILTERS = ["--name", "--target", "--toolchain", "--origin", "--older-than", "--newer-than"]


def first_sentence(text):
    return re.split(r"(?<=\.)\s", " ".join(text.split()), maxsplit=1)[0]


def table(headings, rows):
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows]
    return (
        f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}\n" + "".join(f"| {line} |\n" for line in lines) + "\n"
    )


def command_row(name, command):
    arguments = [each.human_readable_name for each in command.params if isinstance(each, click.Argument)]
    # The page says once what --dir and the filters are.
    options = [each.opts[-1] for each in command.params if isinstance(each, click.Option) and each.opts != ["--dir"]]
    has_filters = set(FILTERS) <= set(options)
    listed = " ".join(each for each in options if not (has_filters and each in FILTERS))
    cell = (f"`{listed}`" if listed else "") + (", filters" if has_filters else "")
    return f"`{' '.join([name, *arguments])}`", first_sentence(command.help), cell


def name_row(name):
    value = getattr(kc, name)
    parameters = f"({', '.join(inspect.signature(value).parameters)})" if inspect.isfunction(value) else ""
    return f"`kc.{name}{parameters}`", first_sentence(value.__doc__)


def names_section():
    """Returns a table of the functions and then the classes, and a sentence that lists the errors."""
    values = {name: getattr(kc, name) for name in kc.__all__}
    errors = [name for name, value in values.items() if inspect.isclass(value) and issubclass(value, Exception)]
    others = sorted((name for name in values if name not in errors), key=lambda name: inspect.isclass(values[name]))
    listed = ", ".join(f"`kc.{name}`" for name in errors)
    return table(["Name", "Does, or is"], map(name_row, others)) + f"The exceptions are {listed}.\n\n"


def pages():
    """Returns each page's path, and the text that it should have."""
    tables = {
        DOCS / "commands.md": table(
            ["Command", "Does", "Options"], [command_row(*each) for each in main.commands.items()]
        ),
        DOCS / "api.md": names_section(),
    }
    return {path: text.join(GENERATED.split(path.read_text())) for path, text in tables.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)

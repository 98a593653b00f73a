"""Reads and writes depfiles, which are rules for make."""

import os
import re

from kernelcache.integrations.launcher.command import Dependencies

# The target of the depfile that the launcher itself asks for.
TARGET = "kernelcache"


def quoted(path: str) -> str:
    """Writes a path so that make and ninja read it as one."""
    # Backslashes are doubled only before a blank.
    return re.sub(r"(?<!\\)(\\*+)([ \t])", r"\1\1\\\2", path).replace("#", "\\#").replace("$", "$$")


def read(path: str) -> list[str]:
    """Lists the files that the one rule of a depfile depends on, each once."""
    with open(path, "rb") as file:
        rule = re.split(r":\s", os.fsdecode(file.read()).replace("\\\n", " "), maxsplit=1)[-1]
    words = re.findall(r"(?:\\[ \t]|[^ \t\n])+", rule)
    return list(dict.fromkeys(map(_unquoted, words)))


def _unquoted(word: str) -> str:
    word = re.sub(r"(?<!\\)(\\++)(?=[ \t])", lambda found: found[1][: len(found[1]) // 2], word)
    return word.replace("\\#", "#").replace("$$", "$")


def write(wanted: Dependencies, files: list[str]) -> None:
    """Writes the depfile that a command asked for. The first of `files` is the source."""
    names = list(map(quoted, files))
    text = " \\\n ".join([f"{' '.join(wanted.targets)}: {names[0]}", *names[1:]]) + "\n"
    if wanted.with_empty_rules:
        text += "".join(f"{name}:\n" for name in names[1:])
    with open(wanted.path, "wb") as file:
        file.write(os.fsencode(text))

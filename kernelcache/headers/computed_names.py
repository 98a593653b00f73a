"""Finds the files that an `#include MACRO` may have named.

A compiler does not list a header again that `#pragma once` or a guard made it skip. So its list does not show that a
macro reached the header by another name, such as through a link, which may lead elsewhere on another machine.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache

from kernelcache.errors import Uncacheable
from kernelcache.headers.lexer import Directives, words_in
from kernelcache.headers.macros import can_spell, reach

_TOKEN = re.compile(r"\w+")
_STARTS_AT_THE_ROOT = re.compile(r'(?:^|["<(,\s])/\w')
_MAX_FOLDERS = 2000


def computed_names(files: Collection[Directives], folders: Iterable[str]) -> set[str]:
    """Returns the names that lead to a file from one of the folders, and that the files' computed includes can make.

    Those are the names that can be put together from the includes' tokens, and from those of the macros that they
    reach. Raises Uncacheable if there are too many.
    """
    if not (includes := [text for each in files for text in each.computed]):
        return set()
    reached = reach(includes, (macro for each in files for macro in each.macros))
    tokens = {token for text in includes for token in _TOKEN.findall(text)}
    for macro in reached.macros:
        tokens |= set(_TOKEN.findall(macro.body)) - (words_in(macro.body) - macro.words())
    goes_up = any(".." in text.replace("...", "") for text in reached.texts)
    # The compiler's own macros bring numbers.
    is_spelled = cache(lambda token: can_spell(token, lambda piece: piece in tokens or piece.isdigit()))

    def names_in(folder: str) -> list[str]:
        try:
            names = [name for name in os.listdir(folder) if all(map(is_spelled, _TOKEN.findall(name)))]
        except OSError:
            return []
        return [*names, ".."] if goes_up and folder != "/" else names

    names = {name for folder in set(folders) for name in _files_under(folder, names_in)}
    if any(map(_STARTS_AT_THE_ROOT.search, reached.texts)):
        names.update(f"/{name}" for name in _files_under("/", names_in))
    return names


def _files_under(root: str, names_in: Callable[[str], list[str]]) -> Iterator[str]:
    pending, count = [("", [os.path.realpath(root)])], 0
    while pending:
        prefix, passed = pending.pop()
        if (count := count + 1) > _MAX_FOLDERS:
            raise Uncacheable(f"a macro can name too many of the files under {root}")
        for name in names_in(passed[-1]):
            if os.path.isfile(path := os.path.join(passed[-1], name)):
                yield prefix + name
            # A link or ".." may lead back to a folder once.
            elif os.path.isdir(path) and passed.count(real := os.path.realpath(path)) < 2:
                pending.append((f"{prefix}{name}/", [*passed, real]))

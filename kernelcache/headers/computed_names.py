"""Finds the files that an `#include MACRO` may have named.

A compiler does not list a header again that `#pragma once` or a guard made it skip. So its list does not show that a
macro reached the header by another name, such as through a link, which may lead elsewhere on another machine.
"""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache

from kernelcache.headers.macros import Macro, can_spell, reach, words_in

_TOKEN = re.compile(r"\w+")
_STARTS_AT_THE_ROOT = re.compile(r'(?:^|["<(,\s])/\w')
_MAX_FOLDERS = 2000


class TooManyNames(Exception):
    """The macros can name more folders than are worth going through."""


class ComputedNames:
    """The names that can be put together from the tokens of some includes, and of the macros that those reach."""

    def __init__(self, includes: Iterable[str], macros: Iterable[Macro]) -> None:
        """`includes` has what follows each #include that names no file itself."""
        texts = list(includes)
        tokens = {token for text in texts for token in _TOKEN.findall(text)}
        for macro in reach(texts, macros).macros:
            texts.append(macro.body)
            tokens |= set(_TOKEN.findall(macro.body)) - (words_in(macro.body) - macro.words())
        self._goes_up = any(".." in text.replace("...", "") for text in texts)
        self._may_be_absolute = any(map(_STARTS_AT_THE_ROOT.search, texts))
        # The compiler's own macros bring numbers.
        self._can_spell = cache(lambda token: can_spell(token, lambda piece: piece in tokens or piece.isdigit()))

    def of_files(self, folders: Iterable[str]) -> set[str]:
        """Returns those that lead to a file from one of the folders. Raises TooManyNames."""
        names = {name for folder in set(folders) for name in self._under(folder)}
        return names | {f"/{name}" for name in (self._under("/") if self._may_be_absolute else ())}

    def _under(self, root: str) -> Iterator[str]:
        pending, count = [("", [os.path.realpath(root)])], 0
        while pending:
            prefix, passed = pending.pop()
            if (count := count + 1) > _MAX_FOLDERS:
                raise TooManyNames(f"a macro can name too many of the files under {root}")
            for name in self._names_in(passed[-1]):
                if os.path.isfile(path := os.path.join(passed[-1], name)):
                    yield prefix + name
                # A link or ".." may lead back to a folder once.
                elif os.path.isdir(path) and passed.count(real := os.path.realpath(path)) < 2:
                    pending.append((f"{prefix}{name}/", [*passed, real]))

    def _names_in(self, folder: str) -> list[str]:
        try:
            names = [name for name in os.listdir(folder) if all(map(self._can_spell, _TOKEN.findall(name)))]
        except OSError:
            return []
        return [*names, ".."] if self._goes_up and folder != "/" else names

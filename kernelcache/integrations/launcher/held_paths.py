"""Works out which of the user's files have their paths in a compile's output, as by __FILE__ or `assert`.

An installed package's macro that gives both __FILE__ and __LINE__, such as TORCH_CHECK, only names a place in a
message. It does not count, or no extension would hit in another folder.
"""

import os
import posixpath
import re
from collections.abc import Mapping
from functools import cache

from kernelcache.errors import Uncacheable
from kernelcache.headers import file_macros, macros
from kernelcache.headers.file_macros import BUILTINS, MACROS, Owner
from kernelcache.headers.lexer import CLOCKS, Directives, Macro, code_of, words_in
from kernelcache.integrations.launcher.manifest import Held, content_at
from kernelcache.integrations.launcher.places import Places

_ASSERTIONS = ("assert", "assert_perror")
_UNDEFINES_NDEBUG = re.compile(rb"undef\s+NDEBUG\b")
_MAY_NAME_A_FILE = re.compile(rb"_FILE|assert")


class Texts:
    """The files of one compile, sorted by their owner. The options' macros count as a file of the user's."""

    def __init__(self, places: Places, files: Mapping[str, Directives], options: Directives) -> None:
        self._places, self._files, self._options = places, files, options
        owner_of = cache(places.owner_of)
        self._owners = {name: owner_of(posixpath.dirname(name)) for name in files}
        self._own = {name: code_of(file.text) for name, file in files.items() if self._owners[name] == Owner.USER}
        self._own_code = "\n".join([*self._own.values(), code_of(options.text)])

    def has_own_assembly(self) -> bool:
        """Whether the user's files may have inline assembly."""
        return "asm" in self._own_code or "##" in self._own_code

    def check_for_a_pasted_clock(self) -> None:
        """Raises Uncacheable if the user's files have the pieces of __DATE__ or its like."""
        if clock := macros.pasted_builtin(CLOCKS, self._own_code):
            raise Uncacheable(f"it may paste together {clock}")

    def held(self, output: str) -> Held:
        """Returns the files whose paths the output may hold."""
        by_macro, by_builtin, in_messages = self._naming_words()
        words = {name: words_in(code) for name, code in self._own.items()}
        mapped = {name for name in words if words[name] & by_macro}
        exact = set[str]()
        # A default argument gives the file of whoever calls the function.
        if any(each & by_builtin for each in words.values()) or self._system_has_a_builtin():
            exact = set(words)
        if "__BASE_FILE__" in self._own_code or macros.pasted_builtin((*MACROS, *BUILTINS[:2]), self._own_code):
            mapped = {*words, self._places.source}
        # Sanitizers, and clang's name for a lambda, put a path there with no word to tell by.
        paths = {self._places.path(name): name for name in words.keys() - mapped if not words[name] & in_messages}
        exact |= {paths[path] for path in file_macros.held_in(content_at(output) or b"", paths)}
        installed = {
            name.partition("/")[0]
            for name, file in self._files.items()
            if name not in self._own and self._places.is_given(name) and _MAY_NAME_A_FILE.search(file.text)
        }
        return Held(sorted(mapped - exact), sorted(exact), sorted(installed))

    def _naming_words(self) -> tuple[set[str], set[str], set[str]]:
        """Returns the words that give a file's path by __FILE__, those that do by a builtin, and all that may."""
        defined = {owner: list[Macro]() for owner in Owner}
        defined[Owner.USER] += self._options.macros
        skipped = _ASSERTIONS if self._has_ndebug() else ()
        for name, file in self._files.items():
            owner = self._owners[name]
            defined[owner] += (each for each in file.macros if owner == Owner.USER or each.name not in skipped)
        outside, packaged = defined[Owner.USER] + defined[Owner.SYSTEM], defined[Owner.PACKAGE]
        without_a_line = [each for each in packaged if "__LINE__" not in each.body]

        def leading_to(bare: tuple[str, ...], others: tuple[str, ...] = ()) -> set[str]:
            return macros.leading_to({*others, *macros.leading_to(bare, without_a_line)}, outside)

        every = macros.leading_to((*MACROS, *BUILTINS), outside + packaged)
        return leading_to(MACROS), leading_to(BUILTINS[:1], BUILTINS), every

    def _has_ndebug(self) -> bool:
        is_defined = any(each.name == "NDEBUG" for each in self._options.macros)
        texts = (each.text for each in (self._options, *self._files.values()))
        return is_defined and not any(map(_UNDEFINES_NDEBUG.search, texts))

    def _system_has_a_builtin(self) -> bool:
        """The standard library's own header for it gives nobody a path by itself."""
        return any(
            not words_in(code_of(file.text)).isdisjoint(BUILTINS)
            for name, file in self._files.items()
            if self._owners[name] == Owner.SYSTEM
            and "/c++/" not in os.path.normpath(self._places.path(name))
            and (b"source_location" in file.text or b"__builtin_FILE" in file.text)
        )

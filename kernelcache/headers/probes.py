"""Finds the headers that __has_include asks about. No compiler lists them, and macros may stand for it."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelcache.errors import Uncacheable
from kernelcache.headers.lexer import HEADER_NAME, HEADER_TESTS, Directives, Include, Macro, include_of
from kernelcache.headers.macros import is_pasted_from, reach_of_conditions

# What __has_include stands for in gcc before 10.
_OF_OLD_GCC = "__has_include__"
_BUILT_IN = frozenset((*HEADER_TESTS, _OF_OLD_GCC))
_ASKS_IF_DEFINED = re.compile(r"\bdefined[\s(]+\w+")
_WORD = re.compile(r"\w+")


class Probe(NamedTuple):
    """One question about a header."""

    # The number of the file that asks. It is None for a question in a macro, which any file may use.
    asker: int | None
    header: Include


class Probes(NamedTuple):
    """All the questions of one compile."""

    asked: list[Probe]
    uses_next: bool


def find_probes(files: Mapping[int, Directives], *, follows_names: bool = False) -> Probes:
    """Lists what these files may ask. Raises Uncacheable if a macro makes up the question, or the header's name.

    With `follows_names`, a macro that is defined as a header's whole name may stand for it.
    """
    macros = [macro for each in files.values() for macro in each.macros]
    askers = _askers(macros)
    _refuse_pasted(askers - {_OF_OLD_GCC}, files)
    replaced = {macro.name for macro in macros if macro.parameters is None and macro.body != macro.name}
    use, asked, uses_next = _use_of(askers), [], False
    for asker, text, macro in _texts(_mentioning(askers, files), askers - _BUILT_IN):
        for match in use.finditer(_ASKS_IF_DEFINED.sub("", text)):
            word, argument = match[1], match[2] or ""
            uses_next |= word == "__has_include_next"
            if macro and _passes_on(macro, word, match[2]):
                continue
            parameters = {"__VA_ARGS__", *_WORD.findall(macro.parameters or "")} if macro else set()
            is_a_macro = follows_names and argument.isidentifier() and argument not in parameters
            is_direct = word in _BUILT_IN and not macro and not is_a_macro
            for name in _values_of(argument, macros) if is_a_macro else [argument]:
                # On its way through a macro, a name in angle brackets is expanded like any other text.
                words = set() if is_direct or name.startswith('"') else set(re.findall(r"\w+|\(", name))
                if not HEADER_NAME.fullmatch(name) or words & replaced or words & {"(", *parameters}:
                    raise Uncacheable(f"a header's name is computed in {text.strip()[:100]}")
                asked.append(Probe(asker, include_of(name)))
    return Probes(asked, uses_next)


def _refuse_pasted(askers: set[str], files: Mapping[int, Directives]) -> None:
    reached = reach_of_conditions(files.values())
    for name in sorted(askers):
        if reached.pastes and is_pasted_from(name, reached.words):
            raise Uncacheable(f"an #if may paste together {name}")


def _mentioning(words: set[str], files: Mapping[int, Directives]) -> dict[int, Directives]:
    """Leaves out the many files that have none of some words, which are slow to go through."""
    hints = [os.fsencode(word) for word in words if not any(other in word for other in words - {word})]
    return {number: each for number, each in files.items() if any(hint in each.text for hint in hints)}


def _texts(files: Mapping[int, Directives], wrappers: set[str]) -> Iterator[tuple[int | None, str, Macro | None]]:
    for number, each in files.items():
        # NVRTC and gcc also answer the question outside an #if.
        yield from ((number, text, None) for text in (*each.conditions, *each.plain_lines_with(wrappers)))
        yield from ((None, macro.body, macro) for macro in each.macros)


def _askers(macros: list[Macro]) -> set[str]:
    """Returns __has_include and every macro that stands for it, such as CCCL's _CCCL_HAS_INCLUDE."""
    askers, new = set[str](), set(_BUILT_IN)
    while new:
        askers |= new
        use = _use_of(new)
        new = {each.name for each in macros for match in use.finditer(each.body) if _passes_on(each, *match.groups())}
        new -= askers
    return askers


def _values_of(name: str, macros: list[Macro]) -> list[str]:
    """Returns all that a macro is anywhere defined as, through other macros too. One with parameters gives "(...)"."""
    found = [name]
    for word in found:
        bodies = {each.body if each.parameters is None else "(...)" for each in macros if each.name == word}
        found += sorted(bodies.difference(found))
    return [each for each in found if not re.fullmatch(r"\w*", each)]


def _use_of(askers: set[str]) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(sorted(askers))})\b(?:\s*\(\s*({HEADER_NAME.pattern}|[^()]*?)\s*\))?")


def _passes_on(macro: Macro, word: str, argument: str | None) -> bool:
    """Whether a macro is another name for `word`, or hands it its one argument unchanged."""
    if macro.parameters is None:
        return macro.body == word
    return argument == (macro.parameters.strip().removesuffix("...") or "__VA_ARGS__") and "," not in macro.parameters

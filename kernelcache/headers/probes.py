"""Finds the headers that __has_include asks about. NVRTC does not list them, and macros may stand for it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelcache.errors import Unknowable
from kernelcache.headers.directives import HEADER_NAME, Directives, Include, include_of
from kernelcache.headers.macros import HEADER_TESTS, Macro, pasted_test

_NEXT = "__has_include_next"
_ASKS_IF_DEFINED = re.compile(r"\bdefined[\s(]+\w+")


class Probe(NamedTuple):
    """One question about a header."""

    # The number of the file that asks. It is None for a question in a macro, which any file may use.
    asker: int | None
    header: Include


class Probes(NamedTuple):
    """All the questions of one compile."""

    asked: list[Probe]
    uses_next: bool


def find_probes(files: Mapping[int, Directives]) -> Probes:
    """Lists what these files may ask. Raises Unknowable if a macro makes up the question, or the header's name."""
    macros = [macro for each in files.values() for macro in each.macros]
    askers = _askers(macros)
    if pasted := pasted_test(
        (text for each in files.values() for text in each.conditions), macros, {*askers, *HEADER_TESTS}
    ):
        raise Unknowable(f"an #if may paste together {pasted}")
    use = _use_of(askers)
    replaced = {macro.name for macro in macros if macro.parameters is None and macro.body != macro.name}
    asked, uses_next = [], False
    for asker, text, macro in _texts(files):
        for match in use.finditer(_ASKS_IF_DEFINED.sub("", text)) if use.search(text) else ():
            word, argument = match.groups()
            uses_next |= word == _NEXT
            if macro and _passes_on(macro, word, argument):
                continue
            if not HEADER_NAME.fullmatch(argument or ""):
                raise Unknowable(f"a macro makes up the name in {match[0].strip()}")
            header, is_direct = include_of(argument), macro is None and word.startswith("__has_include")
            # On its way through a macro, a name in angle brackets is expanded like any other text.
            changing = replaced | set(re.findall(r"\w+", macro.parameters or "")) if macro else replaced
            if not is_direct and not header.quoted and not changing.isdisjoint(re.findall(r"\w+", header.name)):
                raise Unknowable(f"a macro makes up the name in {match[0].strip()}")
            asked.append(Probe(asker, header))
    return Probes(asked, uses_next)


def _texts(files: Mapping[int, Directives]) -> Iterator[tuple[int | None, str, Macro | None]]:
    for number, each in files.items():
        yield from ((number, text, None) for text in each.conditions)
        yield from ((None, macro.body, macro) for macro in each.macros)


def _askers(macros: list[Macro]) -> set[str]:
    """Returns __has_include and every macro that stands for it, such as CCCL's _CCCL_HAS_INCLUDE."""
    askers = {"__has_include", _NEXT}
    while True:
        use = _use_of(askers)
        found = {each.name for each in macros for match in use.finditer(each.body) if _passes_on(each, *match.groups())}
        if found <= askers:
            return askers
        askers |= found


def _use_of(askers: set[str]) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(sorted(askers))})\b(?:\s*\(\s*({HEADER_NAME.pattern}|[^()]*?)\s*\))?")


def _passes_on(macro: Macro, word: str, argument: str | None) -> bool:
    """Whether a macro is another name for `word`, or hands it its one argument unchanged."""
    if macro.parameters is None:
        return macro.body == word
    return argument == macro.parameters.strip().replace("...", "__VA_ARGS__") and "," not in macro.parameters

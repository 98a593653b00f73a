"""What macros can make of a text, whichever definitions hold. It finds words that no file spells out."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from kernelcache.headers.lexer import CLOCKS, HEADER_TESTS, Directives, Macro, code_of, directives_of, words_in

_BUILTINS = (*CLOCKS, *HEADER_TESTS)
_WORD = re.compile(r"\w+")
_CONDITION = re.compile(rb"(?:#|%:)[^\n]{0,80}?if\b|\*/\s*(?:el)?if\b")
# No expression has these. A header's name does.
_PART_OF_A_NAME = re.compile(r'"|[\w)]\.\w|(?:^|[(,])\s*<')
# Neither the name after `defined` nor one that is written out for __has_include is expanded or pasted.
_NOT_EXPANDED = re.compile(r"""\bdefined[\s(]+\w+|\b__has_include(?:_next)?\s*\(\s*(?:<[^<>(),]*>|"[^"]*")\s*\)""")


class Reach(NamedTuple):
    """All that can come of expanding some texts."""

    words: set[str]
    # The texts themselves, and the body of each macro.
    texts: list[str]
    macros: list[Macro]
    # Whether one of the macros pastes tokens together.
    pastes: bool


def reach(texts: Iterable[str], macros: Iterable[Macro]) -> Reach:
    """Follows texts through every definition of each macro that they name, or whose name can be pasted together."""
    unused = defaultdict(list)
    for macro in macros:
        unused[macro.name].append(macro)
    texts = list(texts)
    words, used, pastes = words_in("\n".join(texts)), list[Macro](), False
    while names := words & unused.keys() or (_pasted_among(unused, words) if pastes else set()):
        for macro in (macro for name in sorted(names) for macro in unused.pop(name)):
            used.append(macro)
            words |= macro.words()
            pastes |= "##" in macro.body
    return Reach(words, texts + [each.body for each in used], used, pastes)


def is_pasted_from(word: str, pieces: Collection[str]) -> bool:
    """Whether two or more pieces, one after the other, make a word."""
    return can_spell(word, lambda piece: piece != word and piece in pieces)


def can_spell(word: str, is_piece: Callable[[str], bool]) -> bool:
    """Whether a word is a row of pieces."""
    starts = [0]
    for end in range(1, len(word) + 1):
        for start in starts:
            if is_piece(word[start:end]):
                starts.append(end)
                break
    return starts[-1] == len(word)


def reach_of_conditions(files: Collection[Directives]) -> Reach:
    """Follows every #if of some files through their macros, without what no macro can get hold of."""
    conditions = [_expanded_part(text) for each in files for text in each.conditions]
    macros = (Macro(name, its, _expanded_part(body)) for each in files for name, its, body in each.macros)
    return reach(conditions, macros)


@lru_cache(maxsize=256)
def pasted_in(texts: tuple[bytes, ...]) -> str:
    """Returns __has_include, __DATE__ or one of their like if its pieces are in the user's own texts, or else "".

    The texts need not paste anything themselves, as installed headers may bring the macros that do.
    """
    whole = b"\n".join(texts)
    # Dropping the comments is slow, so it is left until they may be what has the pieces.
    if pasted_builtin(_BUILTINS, os.fsdecode(whole.replace(b"\\\n", b""))) and (
        name := pasted_builtin(_BUILTINS, code_of(whole))
    ):
        return name
    words = words_in("\n".join(_reached_by_conditions(texts)))
    return next((name for name in HEADER_TESTS if is_pasted_from(name, words)), "")


def may_ask_through_a_macro(texts: tuple[bytes, ...]) -> bool:
    """Whether an #if has a header's name that is not written out for __has_include."""
    return any(map(_PART_OF_A_NAME.search, _reached_by_conditions(texts)))


def pasted_builtin(builtins: tuple[str, ...], text: str) -> str:
    """Returns one of the compiler's own macros, such as __DATE__, whose pieces are among a text's words, or "".

    Most large programs have `_` and each single letter. So a telling piece, such as `__` or `TE__`, must be there too,
    and only one letter may stand alone.
    """
    if not any(each.search(text) for each in _telling_pieces(builtins)):
        return ""
    words = words_in(text)
    telling = {word for word in words - {"_", *builtins} if word.startswith("_") or word.endswith("_")}
    likely = (name for name in builtins if any(word in name for word in telling))
    letters = {word for word in words if len(word) == 1 and word != "_"}
    for name in likely:
        longer = {word for word in words if word in name} - letters
        if any(is_pasted_from(name, longer | letters.intersection(letter)) for letter in name):
            return name
    return ""


def leading_to(words: Iterable[str], macros: Iterable[Macro]) -> set[str]:
    """Returns some words, and the name of each macro that expands to one of them, directly or through others."""
    found, candidates = set(words), [(each, _all_words(each.body)) for each in macros]
    new = set(found)
    while new:
        new = {each.name for each, its in candidates if not new.isdisjoint(its) and each.words() & new} - found
        found |= new
    return found


@lru_cache(maxsize=256)
def _reached_by_conditions(texts: tuple[bytes, ...]) -> list[str]:
    if not any(_CONDITION.search(text.replace(b"\\\n", b"")) for text in texts):
        return []
    return reach_of_conditions(list(map(directives_of, texts))).texts


@lru_cache(maxsize=1 << 15)
def _all_words(body: str) -> list[str]:
    """Returns a body's words, those in literals included, which is quicker than `Macro.words`."""
    return _WORD.findall(body)


def _expanded_part(condition: str) -> str:
    return _NOT_EXPANDED.sub(" ", condition) if "defined" in condition or "__has_" in condition else condition


def _pasted_among(names: Iterable[str], pieces: set[str]) -> set[str]:
    by_start, by_end = defaultdict[str, tuple[str, ...]](tuple), defaultdict[str, tuple[str, ...]](tuple)
    for piece in pieces:
        by_start[piece[0]] += (piece,)
        by_end[piece[-1]] += (piece,)
    likely = (name for name in names if name.endswith(by_end[name[-1]]) and name.startswith(by_start[name[0]]))
    return {name for name in likely if is_pasted_from(name, pieces)}


@cache
def _telling_pieces(builtins: tuple[str, ...]) -> list[re.Pattern[str]]:
    """Returns quick searches, of which one finds something in any text that has a telling piece."""
    starts = {name[1:end] for name in builtins for end in range(2, len(name))}
    starts |= {name[2:end] for name in builtins for end in range(3, len(name) + 1)}
    ends = {
        name[start:end]
        for name in builtins
        for end in (-2, -1)
        for start in range(2, len(name) - 2)
        if name.endswith("__")
    }
    # Each begins with a fixed character, which lets the search skip over everything else.
    behind = "|".join(rf"(?<=\b{piece}_)" for piece in sorted(ends))
    return [re.compile(rf"_(?<!\w_)(?:{'|'.join(sorted(starts))})\b"), re.compile(rf"_\b(?:{behind})")]

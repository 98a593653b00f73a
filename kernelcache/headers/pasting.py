"""Finds in the user's own texts what macros may hide from `scan`. Installed headers may bring the macros that paste."""

import os
import re
from functools import lru_cache

from kernelcache.headers import macros
from kernelcache.headers.directives import directives_of
from kernelcache.headers.lexer import without_comments
from kernelcache.headers.macros import CLOCKS, HEADER_TESTS, Macro

_BUILTINS = (*CLOCKS, *HEADER_TESTS)
_CONDITION = re.compile(r"(?:#|%:)[^\n]{0,80}?if\b|\*/\s*(?:el)?if\b")
# No expression has these. A header's name does.
_PART_OF_A_NAME = re.compile(r'"|[\w)]\.\w|(?:^|[(,])\s*<')


@lru_cache(maxsize=256)
def pasted_in(texts: tuple[bytes, ...]) -> str:
    """Returns __has_include, __DATE__ or one of their like if its pieces are in the texts, or else ""."""
    whole = b"\n".join(texts).replace(b"\\\n", b"")
    # Dropping the comments is slow, so it is left until they may be what has the pieces.
    if macros.pasted_builtin(_BUILTINS, os.fsdecode(whole)) and (
        name := macros.pasted_builtin(_BUILTINS, os.fsdecode(without_comments(whole)[0]))
    ):
        return name
    words = macros.words_in("\n".join(_conditions(texts)))
    return next((name for name in HEADER_TESTS if macros.is_pasted_from(name, words)), "")


def may_ask_through_a_macro(texts: tuple[bytes, ...]) -> bool:
    """Whether an #if has a header's name that is not written out for __has_include."""
    return any(map(_PART_OF_A_NAME.search, _conditions(texts)))


@lru_cache(maxsize=256)
def _conditions(texts: tuple[bytes, ...]) -> list[str]:
    """Returns each condition, and the body of each macro that those reach."""
    if not any(_CONDITION.search(os.fsdecode(text.replace(b"\\\n", b""))) for text in texts):
        return []
    files = list(map(directives_of, texts))
    conditions = [macros.expanded_part(text) for each in files for text in each.conditions]
    defined = [Macro(name, its, macros.expanded_part(body)) for each in files for name, its, body in each.macros]
    return conditions + [each.body for each in macros.reach(conditions, defined).macros]

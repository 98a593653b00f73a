"""What one file's preprocessor directives say about other files, in every branch of every #if."""

import os
import re
from functools import lru_cache
from typing import NamedTuple

from kernelcache.headers.lexer import without_comments
from kernelcache.headers.macros import Macro

_DIRECTIVE = re.compile(
    r"^[ \t\f\v]*#[ \t\f\v]*(include_next|include|import|embed|define|if|elif)\b[ \t\f\v]*(.*)", re.MULTILINE
)
_DEFINITION = re.compile(r"(\w+)(?:\(([^)]*)\))?(.*)")
_DEFINE_OPTION = re.compile(r"(?:-D|--define-macro)[= ]*([^=]*)=?(.*)", re.DOTALL)
_PATH_LIKE = re.compile(r'"([^"]+)"|<([^<>]+)>')
_WORD = re.compile(r"[\w./+-]+")
HEADER_NAME = re.compile(r'"[^"]*"|<[^>]*>')


class Include(NamedTuple):
    """A header's name, and whether it stands in quotes."""

    name: str
    quoted: bool


class Directives(NamedTuple):
    """What `directives_of` found in a text."""

    includes: tuple[Include, ...]
    # The names in #include_next.
    next_names: tuple[str, ...]
    # What follows each #include that names no file itself.
    computed: tuple[str, ...]
    macros: tuple[Macro, ...]
    # What follows each #if and #elif, and any other line with __has_include in it.
    conditions: tuple[str, ...]
    # What in its macros and computed includes could be a header's name, or a part of one.
    words: frozenset[str]
    # Why no key can cover a compile that reads it, if none can.
    unknowable: str


@lru_cache(maxsize=2048)
def directives_of(text: bytes) -> Directives:
    """Reads the directives of a text that has been through `clean`."""
    stripped, unknowable = without_comments(text)
    plain = os.fsdecode(stripped)
    includes, next_names, computed, macros, conditions = [], [], [], [], []
    for word, rest in _DIRECTIVE.findall(plain):
        if word == "define":
            if match := _DEFINITION.match(rest):
                macros.append(Macro(match[1], match[2], match[3].strip()))
        elif word in ("if", "elif"):
            conditions.append(rest)
        elif word in ("embed", "import") or (word == "include_next" and not HEADER_NAME.match(rest)):
            unknowable = f"it uses #{word} {rest.strip()}"
        elif not (match := HEADER_NAME.match(rest)):
            computed.append(rest)
        elif word == "include":
            includes.append(include_of(match[0]))
        else:
            next_names.append(match[0][1:-1])
    if "__has_include" in plain:
        conditions += [line for line in plain.split("\n") if "__has_include" in line and "#" not in line]
    spelled = "\n".join([*computed, *(macro.body for macro in macros)])
    words = {*_WORD.findall(spelled), *("".join(pair) for pair in _PATH_LIKE.findall(spelled))}
    return Directives(
        tuple(includes),
        tuple(next_names),
        tuple(computed),
        tuple(macros),
        tuple(conditions),
        frozenset(filter(str.isprintable, words)),
        unknowable,
    )


def directives_of_options(options: list[str]) -> Directives:
    """Reads the macros that options define."""
    return directives_of(definitions_in(options))


def definitions_in(options: list[str]) -> bytes:
    """Writes the macros that options define as directives."""
    defined = filter(None, map(_DEFINE_OPTION.match, options))
    return os.fsencode("".join(f"#define {match[1]} {match[2]}\n" for match in defined))


def include_of(spelled: str) -> Include:
    """Takes a name with its quotes or angle brackets."""
    return Include(spelled[1:-1], spelled.startswith('"'))

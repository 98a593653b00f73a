"""Source text as editors save it, and the places in it that name other files."""

import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import NamedTuple

# An atomic group and no possessive repeat, which Debian 12's Python 3.11.2 matches wrongly.
_GAP = rb"(?>(?:[ \t\f\v]|/\*[^*]*\*+(?:[^/*][^*]*\*+)*/)*)"
_NAME = rb'(?:"[^"\n]*"|<[^>\n]*>)'
# Comments and literals are matched only so that nothing inside them is. Each branch starts with a fixed
# byte, which lets the search skip over everything else quickly. A literal that is never closed, as in
# `#error can't`, ends with its line.
_TOKEN = re.compile(
    rb"""/(?:/[^\n]*|\*.*?\*/)
    | "(?<=R")(?:(?<!\wR")|(?<=[uUL8]R"))(?P<fence>[^\s()\\"]{0,16})\(.*?\)(?P=fence)"
    | "(?:\\.|[^"\\\n])*+"?
    | '(?:(?<![0-9A-Fa-f]')|(?<=u8')|(?!\w))(?:\\.|[^'\\\n])*+'?
    | \?(?P<trigraph>\?[=/])
    | H(?P<wrapper>AS_INCLUDE)\w*%(gap)s\(
    | \#%(gap)s(?P<directive>include_next|include|embed)\b%(gap)s(?P<included>%(name)s)?
    | _(?<!\w_)_(?:(?P<clock>DATE|TIME|TIMESTAMP)__\b
        | (?P<probe>has_include_next|has_include|has_embed)\b(?P<call>%(gap)s\(%(gap)s(?P<probed>%(name)s)?)?)
    """
    % {b"gap": _GAP, b"name": _NAME},
    re.DOTALL | re.VERBOSE,
)
_DEFINES = re.compile(rb"#\s*define")
_ASKS_IF_DEFINED = re.compile(rb"(?:defined|ifn?def|define|undef)[ \t(]*\Z")
_LINE = re.compile(rb'#[ \t]*(?:line[ \t]+)?[0-9]+[ \t]+"([^"\n]*)"')


class Reference(NamedTuple):
    """A file that an #include or a __has_include names, and where its name stands in the text."""

    start: int
    end: int
    name: bytes
    quoted: bool


class Scan(NamedTuple):
    """What `scan` found in a text."""

    references: tuple[Reference, ...]
    # Why the text's inputs cannot be known from it alone, if they cannot.
    unknowable: str


@lru_cache(maxsize=256)
def scan(text: bytes) -> Scan:
    """Finds the files that a text names in an #include or a __has_include.

    It looks through every branch of every #if, since which ones the compiler takes is not known.
    """
    # A backslash joins two lines before anything else is read, and %: is another spelling of #.
    pieces = text.replace(b"%:", b" #").split(b"\\\n")
    joined, joints = b"".join(pieces), list(accumulate(map(len, pieces[:-1])))
    references, unknowable = [], ""
    # Includes tend to come first, so most of a long file need not be gone through.
    last = max(map(joined.rfind, (b"include", b"HAS_INCLUDE", b"embed", b"__DATE", b"__TIME")))
    for token in takewhile(lambda token: token.start() <= last, _TOKEN.finditer(joined)):
        if token.lastgroup in (None, "fence"):
            continue
        word = (token["directive"] or token["probe"] or b"").decode()
        group = "included" if token["directive"] else "probed"
        line = joined[joined.rfind(b"\n", 0, token.start()) + 1 : token.start()].strip()
        if token["directive"] and line and not line.endswith(b"*/"):
            continue
        if token["trigraph"]:
            unknowable = "it has a trigraph"
        elif token["clock"]:
            unknowable = f"it uses __{token['clock'].decode()}__"
        elif token["probe"] and _ASKS_IF_DEFINED.search(joined, max(token.start() - 20, 0), token.start()):
            continue
        elif token["wrapper"] or (token["probe"] and _DEFINES.match(line)):
            # What a quoted name means depends on the file in which the macro is used.
            unknowable = "it uses __has_include by way of a macro"
        elif word not in ("include", "has_include"):
            unknowable = f"it uses {word}"
        elif not token[group]:
            unknowable = "it has a computed include"
        else:
            start, end = token.span(group)
            start, end = start + 2 * bisect_right(joints, start), end + 2 * bisect_left(joints, end)
            spelled = text[start:end].replace(b"\\\n", b"")
            references.append(Reference(start, end, spelled[1:-1], spelled.startswith(b'"')))
    return Scan(tuple(references), unknowable)


def without_comments(text: bytes) -> tuple[bytes, str]:
    """Joins continued lines, and drops comments and raw strings. Also says why no key can cover the text, or ""."""
    reasons = [""]

    def replace(token: re.Match[bytes]) -> bytes:
        if token.lastgroup is None:
            return b" " if token[0].startswith(b"/") else token[0]
        if token["directive"]:
            return b"#%s %s" % (token["directive"], token["included"] or b"")
        if token["trigraph"]:
            reasons.append("it has a trigraph")
        elif token["clock"]:
            reasons.append(f"it uses __{token['clock'].decode()}__")
        elif token["probe"] == b"has_embed" and token["call"]:
            reasons.append("it uses __has_embed")
        elif token["probe"] and token["call"]:
            return b"__%s(%s" % (token["probe"], token["probed"] or b"")
        return b'""' if token.lastgroup == "fence" else token[0]

    return _TOKEN.sub(replace, text.replace(b"%:", b" #").replace(b"\\\n", b"")), reasons[-1]


def with_names(text: bytes, names: dict[Reference, bytes]) -> bytes:
    """Puts each new name in angle brackets in place of its reference. No line moves."""
    pieces, position = [], 0
    for (start, end, _, _), name in names.items():
        pieces += [text[position:start], b"<", name, b">", b"\\\n" * text.count(b"\n", start, end)]
        position = end
    return b"".join([*pieces, text[position:]])


def names_in_line_directives(texts: Iterable[bytes]) -> set[str]:
    """Returns the names that #line gives, which NVRTC lists as if they were headers."""
    return {os.fsdecode(name) for text in texts for name in _LINE.findall(text)}

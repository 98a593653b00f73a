"""Reads C, C++ and CUDA text as a preprocessor does, but through every branch of every #if.

Plain bytes are read as by NVRTC, and must have been through `source.clean`. `gnu_text` gives gcc's and clang's reading.
"""

import codecs
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, takewhile
from typing import NamedTuple

CLOCKS = ("__DATE__", "__TIME__", "__TIMESTAMP__")
HEADER_TESTS = ("__has_include", "__has_include_next", "__has_embed")
UNCLEAR_RAW_STRING = "a raw string whose start or end is unclear"
HEADER_NAME = re.compile(r'"[^"]*"|<[^>]*>')

# An atomic group and no possessive repeat, which Debian 12's Python 3.11.2 matches wrongly.
_GAP = rb"(?>(?:[ \t\f\v]|/\*[^*]*\*+(?:[^/*][^*]*\*+)*/)*)"
_NAME = rb'(?:"[^"\n]*"|<[^>\n]*>)'
_RAW_QUOTE = rb'"(?<=R")(?:(?<!\wR")|(?<=\b[uUL]R")|(?<=\bu8R"))'
_FENCE = rb'[^\s()\\"]{0,16}'
# Comments and literals are matched only so that nothing inside them is. Each branch starts with a fixed
# byte, which lets the search skip over everything else quickly. A literal that is never closed, as in
# `#error can't`, ends with its line.
_TOKEN = re.compile(
    rb"""/(?:/[^\n]*|\*.*?\*/)
    | %(raw)s(?P<fence>%(fence)s)\(.*?\)(?P=fence)"
    | "(?:\\.|[^"\\\n])*+"?
    | '(?:(?<=[\w.]')(?P<digits>\w)|)(?:\\.|[^'\\\n])*+'?
    | \?(?P<trigraph>\?[=/])
    | H(?P<wrapper>AS_INCLUDE)\w*%(gap)s\(
    | \#%(gap)s(?P<directive>include_next|include|embed)\b%(gap)s(?P<included>%(name)s)?
    | _(?<!\w_)_(?:(?P<clock>DATE|TIME|TIMESTAMP)__\b
        | (?P<probe>has_include_next|has_include|has_embed)\b(?P<call>%(gap)s\(%(gap)s(?P<probed>%(name)s)?)?)
    """
    % {b"gap": _GAP, b"name": _NAME, b"raw": _RAW_QUOTE, b"fence": _FENCE},
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"\n[ \t\f\v]*#[ \t\f\v]*(include_next|include|import|embed|define|if|elif)\b[ \t\f\v]*(.*)")
_DIRECTIVE_LINE = re.compile(rb"\n[ \t\f\v]*#.*")
# The same, without the many that name a header and nothing else, or close a branch.
_MACRO_LINE = re.compile(rb"\n[ \t\f\v]*#(?!include %s|endif|else|pragma).*" % _NAME)
_COMMENT_MARK = re.compile(rb"\*(?:/|(?<=/\*))")
# What matters outside directives too. Each starts with a fixed byte, for a quick search.
_IN_ANY_LINE = [re.compile(each) for each in (rb"__(?:has_[ie]|DATE|TIME)", rb'"(?<=R")', rb"\?\?")]
_DEFINITION = re.compile(r"(\w+)(?:\(([^)]*)\))?(.*)")
_DEFINE_OPTION = re.compile(r"(?:-D|--define-macro)[= ]*([^=]*)=?(.*)", re.DOTALL)
_WORD = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|(\w+)""")
# Most warm hits need none of these, so they are compiled at their first use.
_INCLUDE = rb"#%s(?:include(?:_next)?|import|embed)\b%s(?:(%s)|\w)" % (_GAP, _GAP, _NAME)
_LINE = rb'#[ \t]*(?:line[ \t]+)?[0-9]+[ \t]+"([^"\n]*)"'
_START_OF_A_NUMBER = rb"(?<!\w)[0-9][\w.]*\Z"
_REST_OF_A_NUMBER = rb"(?:'\w[\w.]*)+"
# The R belongs to the literal, number or name before it, as in 'a'R"(, and an ordinary string follows.
_GLUED_PREFIX = rb"""(?:['".$\x80-\xff]|(?<!\w)[0-9][\w.]*[eEpP][+-])(?:u8|[uUL])?R"""
_ASKS_IF_DEFINED = rb"(?:defined|ifn?def|define|undef)[ \t(]*\Z"


class GnuText(bytes):
    """A text as gcc and clang read it, with its lines joined."""

    def as_clang_reads_it(self) -> bytes:
        """For clang no comment starts in a #warning, as in `#warning remove a/*.h`."""
        return re.sub(rb"(#[ \t]*warning\b).*/\*.*", rb"\1", self)

    def other_readings(self) -> list[bytes]:
        """Spells it as clang reads it, and with no raw strings, no digit separators, or neither, where that matters."""
        texts = [self, self.as_clang_reads_it()] if self.find(b"warning") >= 0 else [self]
        texts += [re.sub(rb"%s(?=%s\()" % (_RAW_QUOTE, _FENCE), b' "', each) for each in texts if b'R"' in each]
        texts += [re.sub(rb"'(?<=[\w.]')(?=\w.*/\*)", b" '", each) for each in texts if b"'" in each]
        return [*dict.fromkeys(each for each in texts if each != self)]


class Include(NamedTuple):
    """A header's name, and whether it stands in quotes."""

    name: str
    quoted: bool


class Macro(NamedTuple):
    """One #define."""

    name: str
    # None unless it is like a function.
    parameters: str | None
    body: str

    def words(self) -> set[str]:
        """Returns the words that its body brings, which leaves out its parameters."""
        return words_in(self.body) - words_in(self.parameters or "")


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


class Directives:
    """What one file's directives say about other files. `directives_of` remembers them."""

    def __init__(self, text: bytes) -> None:
        # With its lines joined.
        self.text = _joined(text)
        # What it has that a list of headers cannot cover: a clock, "#import", "a trigraph" and the like.
        self.hazards = [UNCLEAR_RAW_STRING] if joining_ends_a_raw_string(text, self.text) else []
        # The names in #include_next.
        self.next_names: list[str] = []
        # What follows each #include that names no file itself.
        self.computed: list[str] = []
        self.macros: list[Macro] = []
        # What follows each #if and #elif, and any other line with __has_include in it.
        self.conditions: list[str] = []
        code = self._code_in(_MACRO_LINE, self.hazards)
        for word, rest in _DIRECTIVE.findall(code):
            if word == "define":
                if match := _DEFINITION.match(rest):
                    self.macros.append(Macro(match[1], match[2], match[3].strip()))
            elif word in ("if", "elif"):
                self.conditions.append(rest)
            else:
                self._add_include(word, rest)
        self.conditions += _plain_lines_with(HEADER_TESTS, code) if "__has_" in code else ()

    def _code_in(self, wanted: re.Pattern[bytes], hazards: list[str]) -> str:
        """Returns code that has at least the wanted lines."""
        lines = _only(wanted, self.text)
        # For gcc and clang the command decides which reading holds, so what any of them has counts.
        readings = [lines, *lines.other_readings()] if isinstance(lines, GnuText) else [lines]
        return "".join([f"\n{_code(each, hazards)}" for each in readings])

    def _add_include(self, word: str, rest: str) -> None:
        name = HEADER_NAME.match(rest)
        if word in ("embed", "import"):
            self.hazards.append(f"#{word}")
        elif word == "include_next" and not name:
            self.hazards.append(f"#include_next {rest.strip()}")
        if not name:
            self.computed.append(rest)
        elif word == "include_next":
            self.next_names.append(name[0][1:-1])

    @cached_property
    def includes(self) -> list[Include]:
        """The names that its #includes spell out."""
        found = _DIRECTIVE.findall(self._code_in(_DIRECTIVE_LINE, []))
        return [include_of(name[0]) for word, rest in found if word == "include" and (name := HEADER_NAME.match(rest))]

    def plain_lines_with(self, words: Collection[str]) -> list[str]:
        """Returns the lines that have one of some words and are no directives."""
        is_there = any(os.fsencode(word) in self.text for word in words)
        return _plain_lines_with(words, _code(self.text, [])) if is_there else []

    @cached_property
    def words(self) -> frozenset[str]:
        """What in its macros and computed includes could be a header's name, or a part of one."""
        spelled = "\n".join([*self.computed, *(macro.body for macro in self.macros)])
        names = map("".join, re.findall(r'"([^"]+)"|<([^<>]+)>', spelled))
        return frozenset(filter(str.isprintable, {*re.findall(r"[\w./+-]+", spelled), *names}))


directives_of = lru_cache(maxsize=2048, typed=True)(Directives)


def gnu_text(data: bytes) -> GnuText:
    """Takes a file's bytes as gcc and clang do. Unlike NVRTC, they let blanks follow a backslash that joins lines."""
    data = data.removeprefix(codecs.BOM_UTF8)
    for other, usual in ((b"\r\n", b"\n"), (b"\r", b"\n"), (b"\0", b" "), (b"??=", b"#"), (b"??/\n", b"")):
        if other[:1] in data:
            data = data.replace(other, usual)
    return GnuText(_without_digraphs(re.sub(rb"\\[ \t\f\v]*\n", b"", data) if b"\\" in data else data))


def joining_ends_a_raw_string(text: bytes, joined: bytes) -> bool:
    """Whether joining a text's lines may have made the end of a raw string. In one, a compiler joins no lines."""
    if len(text) == len(joined) or b'R"' not in joined:
        return False
    ends = {b')%s"' % fence for fence in re.findall(rb"%s(%s)\(" % (_RAW_QUOTE, _FENCE), joined)}
    return any(joined.count(end) > text.count(end) for end in ends)


def code_of(text: bytes) -> str:
    """Returns a text with its lines joined, and without its comments."""
    return _code(_joined(text), [])


def words_in(code: str) -> set[str]:
    """Returns the identifiers and numbers of a text that has no comments."""
    return set(_WORD.findall(code)) - {""}


@lru_cache(maxsize=8192)
def include_of(spelled: str | bytes) -> Include:
    """Takes a name with its quotes or angle brackets."""
    text = os.fsdecode(spelled)
    return Include(text[1:-1], text.startswith('"'))


def includes_anywhere(text: bytes) -> tuple[list[Include], bool]:
    """Returns all that looks included, in comments and strings too, and whether any of it is by way of a macro.

    It is quicker than `Directives`, and misses nothing under any options.
    """
    found = re.findall(_INCLUDE, _joined(text))
    return [include_of(each) for each in found if len(each) > 2], b"" in found


def names_in_line_directives(texts: Iterable[bytes]) -> set[str]:
    """Returns the names that #line gives, which NVRTC lists as if they were headers."""
    return {os.fsdecode(name) for text in texts for name in re.findall(_LINE, text)}


def definitions_in(options: list[str]) -> bytes:
    """Writes the macros that options define as directives."""
    defined = filter(None, map(_DEFINE_OPTION.match, options))
    return os.fsencode("".join(f"#define {match[1]} {match[2]}\n" for match in defined))


@lru_cache(maxsize=256)
def scan(text: bytes, *, by_clang: bool = False) -> Scan:
    """Finds the files that a text names in an #include or a __has_include, and where it does.

    With `by_clang` it reads as clang does, and a reference's place does not count the blanks after a backslash.
    """
    if by_clang:
        text, gnu = re.sub(rb"\\[ \t\f\v]+\n", b"\\\\\n", text), gnu_text(text)
        if gnu.find(b"import") >= 0 and "#import" in directives_of(gnu).hazards:
            return Scan((), "it uses #import")
        if gnu.as_clang_reads_it() != gnu:
            return Scan((), "it has /* in a #warning")
    joined, joints = _joined(text), list(accumulate(map(len, text.split(b"\\\n")[:-1])))
    references = []
    unknowable = f"it uses {UNCLEAR_RAW_STRING}" if joining_ends_a_raw_string(text, joined) else ""
    # Includes tend to come first, so most of a long file need not be gone through.
    last = max(map(joined.rfind, (b"include", b"HAS_INCLUDE", b"embed", b"__DATE", b"__TIME")))
    # An unclear raw string may hide anything, wherever it stands.
    if b'R"' in joined and re.search(_GLUED_PREFIX + b'"', joined):
        last = len(joined)
    for token in takewhile(lambda token: token.start() <= last, _tokens(joined)):
        if token.lastgroup in (None, "digits") or (token.lastgroup == "fence" and not _hazard_of(token)):
            continue
        word = (token["directive"] or token["probe"] or b"").decode()
        group = "included" if token["directive"] else "probed"
        line = joined[joined.rfind(b"\n", 0, token.start()) + 1 : token.start()].strip()
        if token["directive"] and line and not line.endswith(b"*/"):
            continue
        if token["probe"] and re.search(_ASKS_IF_DEFINED, joined[max(token.start() - 20, 0) : token.start()]):
            continue
        if hazard := _hazard_of(token):
            unknowable = f"it uses {hazard}"
        elif token["wrapper"] or (token["probe"] and re.match(rb"#\s*define", line)):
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


def _joined(text: bytes) -> bytes:
    """A backslash joins two lines before anything else is read."""
    return text if isinstance(text, GnuText) else _without_digraphs(text.replace(b"\\\n", b""))


def _without_digraphs(text: bytes) -> bytes:
    """%: is another spelling of #. The text keeps its length."""
    return text.replace(b"%:%:", b"  ##").replace(b"%:", b" #") if b"%" in text else text


def _only(wanted: re.Pattern[bytes], joined: bytes) -> bytes:
    """Leaves out the lines that are not wanted and cannot change how others are read, since tokenizing is slow.

    Without raw strings, only a line that may start or end a block comment can do that.
    """
    if any(each.search(joined) for each in _IN_ANY_LINE):
        return joined
    text, lines, position = b"\n%s\n" % joined, list[bytes](), 0
    while mark := _COMMENT_MARK.search(text, position):
        start = text.rfind(b"\n", 0, mark.start())
        lines += wanted.findall(text, position, start)
        position = text.find(b"\n", mark.end())
        lines.append(text[start:position])
    # An empty line follows each, so that no backslash reaches a line that was not the next.
    return type(joined)(b"\n".join([*lines, *wanted.findall(text, position)]))


def _tokens(joined: bytes) -> Iterator[re.Match[bytes]]:
    position = 0
    while token := _TOKEN.search(joined, position):
        start, end = token.span()
        # The mark starts a literal in case'a', and none in 1'000.
        if token.lastgroup == "digits" and re.search(_START_OF_A_NUMBER, joined[max(position, start - 200) : start]):
            rest = re.compile(_REST_OF_A_NUMBER).match(joined, start)
            position = rest.end() if rest else end
        else:
            yield token
            position = end


def _hazard_of(token: re.Match[bytes]) -> str:
    if token.lastgroup == "fence":
        is_glued = re.search(_GLUED_PREFIX + rb"\Z", token.string[max(token.start() - 200, 0) : token.start()])
        return UNCLEAR_RAW_STRING if is_glued else ""
    if token["clock"]:
        return token[0].decode()
    if token["probe"] == b"has_embed" and token["call"]:
        return "__has_embed"
    return "a trigraph" if token["trigraph"] else ""


def _code(joined: bytes, hazards: list[str]) -> str:
    """Drops the comments and, for NVRTC, what raw strings hold. It adds the hazards that it passes to `hazards`."""
    pieces, position = list[bytes](), 0
    for token in _tokens(joined):
        kind, spelled = token.lastgroup, token[0]
        if kind is None or kind == "digits":
            if spelled[:1] != b"/":
                continue
            plain = b" "
        elif kind == "included" and b"/*" not in spelled:
            continue
        elif kind == "fence":
            hazards += filter(None, [_hazard_of(token)])
            plain = spelled if isinstance(joined, GnuText) else b'""'
        elif token["directive"]:
            plain = b"#%s %s" % (token["directive"], token["included"] or b"")
        else:
            hazards += filter(None, [_hazard_of(token)])
            plain = b"__%s(%s" % (token["probe"], token["probed"] or b"") if token["call"] else spelled
        pieces += joined[position : token.start()], plain
        position = token.end()
    return os.fsdecode(b"".join([*pieces, joined[position:]]))


def _plain_lines_with(words: Collection[str], code: str) -> list[str]:
    lines = (line for line in code.split("\n") if any(word in line for word in words))
    return [line for line in lines if not line.lstrip().startswith("#") and not words_in(line).isdisjoint(words)]

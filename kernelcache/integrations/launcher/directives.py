"""Finds, in a file's text, the names that the preprocessor may look for. Every branch of every #if counts."""

import codecs
import os
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from kernelcache.headers.macros import HEADER_TESTS, Macro, pasted_test
from kernelcache.integrations.launcher.command import Uncacheable

_NAME = rb'(?:"[^"\n]+"|<[^>\n]+>)'
_COMMENT = rb"/\*[^*]*\*+(?:[^/*][^*]*\*+)*/"
_GAP = rb"(?:[ \t]|%s)*" % _COMMENT
_INCLUDE = re.compile(rb"#%s(?:include(?:_next)?|import|embed)\b%s(%s|\w)" % (_GAP, _GAP, _NAME))
_STRING = rb'"(?:[^"\\\n]|\\.)*"|\'(?:[^\'\\\n]|\\.)\''
_RAW_STRING = rb'"(?<=R")(?P<fence>[^\s()\\"]{0,16})\((?s:.*?)\)(?P=fence)"'
_COMMENT_OR_STRING = re.compile(rb"%s|//[^\n]*|(%s|%s)" % (_COMMENT, _RAW_STRING, _STRING))
_WITH_MACROS = re.compile(
    rb"""#%s(define|if|elif|include(?:_next)?|import|embed)\b((?:[^\n/"']+|%s|//.*|%s|.)*)"""
    % (_GAP, _COMMENT, _STRING)
)
_DEFINITION = re.compile(r"\s*(\w+)(?:\(([^)]*)\))?(.*)", re.DOTALL)
_SPLICE = re.compile(rb"\\[ \t]*\n")
_ASKS_IF_DEFINED = re.compile(rb"\bdefined[\s(]+\w+")
_CLOCK = re.compile(rb"\b__(?:DATE|TIME|TIMESTAMP)__\b")
_ASSEMBLER_INCLUDE = re.compile(rb'\.incbin\b|\.include(?:\s|\\t)*\\?"')
_TESTS = {name.encode() for name in HEADER_TESTS}


class Name(NamedTuple):
    """A header's name, as a directive gives it."""

    text: str
    is_quoted: bool


class Directives(NamedTuple):
    """The directives of a file in which macros are defined or expanded."""

    macros: list[Macro]
    # What follows each #if and #elif.
    conditions: list[str]
    # What follows each #include that names no file itself.
    computed: list[str]


def joined(text: bytes) -> bytes:
    """Joins continued lines, and gives # and a line's end one spelling each."""
    for other, usual in ((b"\r\n", b"\n"), (b"\r", b"\n"), (b"%:", b"#"), (b"??=", b"#"), (b"??/\n", b"")):
        if other[:1] in text:
            text = text.replace(other, usual)
    return _SPLICE.sub(b"", text)


def code_of(text: bytes) -> str:
    """Drops a text's comments."""
    return os.fsdecode(_without_comments(text))


@cache
def read(text: bytes) -> Directives:
    """Reads a file's directives. It may take what only looks like one, in a comment, for one more."""
    found = Directives([], [], [])
    for directive in _WITH_MACROS.finditer(text):
        before = text[text.rfind(b"\n", 0, directive.start()) + 1 : directive.start()].strip()
        if before and not before.endswith((b"*/", codecs.BOM_UTF8)):
            continue
        word, written = directive.groups()
        if word == b"define":
            if match := _DEFINITION.match(code_of(written) if b"/" in written else os.fsdecode(written)):
                found.macros.append(Macro(match[1], match[2], match[3].strip()))
        elif word in (b"if", b"elif"):
            found.conditions.append(code_of(written))
        elif not written.lstrip().startswith((b"<", b'"')):
            found.computed.append(code_of(written))
    return found


def includes_in(text: bytes) -> tuple[set[Name], bool]:
    """Returns the names that a file includes, and whether it also includes by way of a macro."""
    found = set(_INCLUDE.findall(text))
    return {_name(each) for each in found if len(each) > 1}, any(len(each) == 1 for each in found)


def check_repeatable(text: bytes, label: str) -> None:
    """Raises Uncacheable if a file uses the clock, or has the assembler read a file."""
    if (b"__DATE__" in text or b"__TIME" in text) and (clock := _CLOCK.search(_COMMENT_OR_STRING.sub(b" ", text))):
        raise Uncacheable(f"{label} uses {clock[0].decode()}")
    if b".inc" in text and _ASSEMBLER_INCLUDE.search(_without_comments(text)):
        raise Uncacheable(f"{label} has the assembler read a file")


def tested_names(texts: Iterable[bytes]) -> set[Name]:
    """Returns every name that __has_include may be asked about, through macros too. Raises Uncacheable."""
    texts = list(texts)
    names: set[Name] = set()
    tests, macros, seen = [b"__has_"], set[bytes](), set[bytes]()
    every = [macro for text in texts for macro in read(text).macros]
    replaced = {os.fsencode(each.name) for each in every if each.parameters is None and each.body != each.name}
    while tests:
        seen.add(test := tests.pop())
        word = rb"__has_(?:include(?:_next|__)?|embed)" if test == b"__has_" else test
        for line in _directives_with(test, texts):
            defined = re.match(rb"#\s*define\s+(\w+)(\([^)]*\))?", line)
            if not defined and not re.match(rb"#\s*(?:el)?if\b", line):
                continue
            body = _ASKS_IF_DEFINED.sub(b"", line[defined.end() :] if defined else line)
            parameters = [*re.findall(rb"\w+", defined[2] or b""), b"__VA_ARGS__"] if defined else []
            for call, argument in re.findall(rb"\b%s\b\s*(\(\s*(%s|\w+\s*\)|.{0,40}))?" % (word, _NAME), body):
                macro = argument.rstrip(b" )")
                # On its way through a macro, a name in angle brackets is expanded like any other text.
                changing = {*parameters, *replaced} if defined or test != b"__has_" else set()
                is_expanded = argument.startswith(b"<") and changing.intersection(re.findall(rb"\w+", argument))
                if re.fullmatch(_NAME, argument) and not is_expanded:
                    names.add(_name(argument))
                elif defined and (
                    macro in parameters and len(parameters) <= 2 if call else re.fullmatch(word, body.strip())
                ):
                    # Another name for the test.
                    tests += {defined[1]} - seen - _TESTS
                elif macro.replace(b"_", b"").isalnum() and macro not in parameters:
                    macros.add(macro)
                else:
                    raise Uncacheable(f"a header's name is computed in {line.decode(errors='replace')[:100]}")
    conditions = (condition for text in texts for condition in read(text).conditions)
    if pasted := pasted_test(conditions, every, map(os.fsdecode, _TESTS | seen - {b"__has_"})):
        raise Uncacheable(f"an #if may paste together {pasted}")
    return names | _values_of(macros, texts)


def _values_of(macros: set[bytes], texts: list[bytes]) -> set[Name]:
    """Returns each header's name that these macros are anywhere defined as."""
    names, pending = set(), list(macros)
    while pending:
        macro = pending.pop()
        for line in _directives_with(macro, texts):
            if defined := re.fullmatch(rb"#\s*define\s+%s\b\s*(.*?)\s*" % macro, line):
                if re.fullmatch(_NAME, value := defined[1]):
                    names.add(_name(value))
                elif not re.fullmatch(rb"\w*", value):
                    raise Uncacheable(f"a header's name is computed in {line.decode(errors='replace')[:100]}")
                elif value and value not in macros:
                    macros.add(value)
                    pending.append(value)
    return names


def _directives_with(word: bytes, texts: list[bytes]) -> Iterable[bytes]:
    for text in texts:
        if word in text and (word != b"__has_" or b"__has_include" in text or b"__has_embed" in text):
            lines = map(bytes.strip, _without_comments(text).split(b"\n"))
            yield from (line for line in lines if word in line and line.startswith(b"#"))


def _without_comments(text: bytes) -> bytes:
    return _COMMENT_OR_STRING.sub(lambda found: found[1] or b" ", text.removeprefix(codecs.BOM_UTF8))


@cache
def _name(written: bytes) -> Name:
    return Name(os.fsdecode(written[1:-1]), written.startswith(b'"'))

"""Finds, in a file's text, the names that the preprocessor may look for. Every branch of every #if counts."""

import os
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from kernelcache.integrations.launcher.command import Uncacheable

_NAME = rb'(?:"[^"\n]+"|<[^>\n]+>)'
_COMMENT = rb"/\*[^*]*\*+(?:[^/*][^*]*\*+)*/"
_GAP = rb"(?:[ \t]|%s)*" % _COMMENT
_INCLUDE = re.compile(rb"#%s(?:include(?:_next)?|import|embed)\b%s(%s|\w)" % (_GAP, _GAP, _NAME))
_COMMENT_OR_STRING = re.compile(rb'%s|//[^\n]*|("(?:[^"\\\n]|\\.)*"|\'(?:[^\'\\\n]|\\.)\')' % _COMMENT)
_CLOCK = re.compile(rb"\b__(?:DATE|TIME|TIMESTAMP)__\b")
_ASSEMBLER_INCLUDE = re.compile(rb'\.incbin\b|\.include(?:\s|\\t)*\\?"')
_TESTS = (b"__has_include", b"__has_include_next", b"__has_embed")


class Name(NamedTuple):
    """A header's name, as a directive gives it."""

    text: str
    is_quoted: bool


def joined(text: bytes) -> bytes:
    """Joins continued lines."""
    return text.replace(b"\\\r\n", b"").replace(b"\\\n", b"") if b"\\" in text else text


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
    while tests:
        seen.add(test := tests.pop())
        word = rb"__has_(?:include(?:_next|__)?|embed)" if test == b"__has_" else test
        for line in _directives_with(test, texts):
            defined = re.match(rb"#\s*define\s+(\w+)(\([^)]*\))?", line)
            body = line[defined.end() :] if defined else line
            parameters = [*re.findall(rb"\w+", defined[2] or b""), b"__VA_ARGS__"] if defined else []
            for call, argument in re.findall(rb"\b%s\b\s*(\(\s*(%s|\w+\s*\)|.{0,40}))?" % (word, _NAME), body):
                macro = argument.rstrip(b" )")
                has_parameter = argument.startswith(b"<") and set(re.findall(rb"\w+", argument)) & set(parameters)
                if re.fullmatch(_NAME, argument) and not has_parameter:
                    names.add(_name(argument))
                elif defined and (macro in parameters or not call):
                    # Another name for the test.
                    tests += {defined[1]} - seen - set(_TESTS)
                elif macro.replace(b"_", b"").isalnum():
                    macros.add(macro)
                elif call:
                    raise Uncacheable(f"a header's name is computed in {line.decode(errors='replace')[:100]}")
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
    return _COMMENT_OR_STRING.sub(lambda found: found[1] or b" ", text.removeprefix(b"\xef\xbb\xbf"))


@cache
def _name(written: bytes) -> Name:
    return Name(os.fsdecode(written[1:-1]), written.startswith(b'"'))

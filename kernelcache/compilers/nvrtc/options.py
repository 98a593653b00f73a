"""NVRTC's options, with those that name files or a target taken apart from the rest."""

import re
from collections.abc import Iterable

from kernelcache.errors import ArgumentError
from kernelcache.headers.source import Options

_WITH_VALUE = re.compile(
    r"(?P<include_dirs>-I|--include-path(?==|$))"
    r"|(?P<pre_includes>(?:-include|--pre-include)(?==|$))"
    r"|(?P<architectures>(?:-arch|--gpu-architecture)(?==|$))"
)
_MACRO = re.compile(r"-[DU]|--(?:un)?define-macro")
# Precompiled headers, timing reports and the like read or write files of their own.
_USES_FILES = re.compile(r"/|^--?[\w-]*(?:pch|time|bundled-headers|controls|profile)|(?:optf|options-file)")


def parse_options(given: Iterable[str]) -> Options:
    """Sorts options by kind, and notes any that a key cannot cover.

    Raises ArgumentError if an include path, a pre-include or an architecture has no value.
    """
    found: dict[str, list[str]] = {name: [] for name in (*_WITH_VALUE.groupindex, "others")}
    unknowable = ""
    words = (word for word in map(str.strip, given) if word)
    for word in words:
        if match := _WITH_VALUE.match(word):
            value = word[match.end() :].removeprefix("=").strip() or next(words, "")
            if not value:
                raise ArgumentError(f"the option {word} needs a value")
            found[str(match.lastgroup)].append(value)
        elif _MACRO.fullmatch(word) and (value := next(words, "")):
            found["others"].append(f"-{'U' if word in ('-U', '--undefine-macro') else 'D'}{value}")
        else:
            found["others"].append(word)
            if not _MACRO.match(word) and _USES_FILES.search(word):
                unknowable = f"the option {word} may use other files"
    return Options(**found, unknowable=unknowable)

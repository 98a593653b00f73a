"""Works out which files have their paths in a cubin that was compiled from the real files, as by __FILE__ or `assert`.

Template libraries have many assertions that a kernel never reaches, so for a message the cubin itself is asked. Any
other use may leave only a length or a hash of the path, and counts wherever it stands.
"""

import os
import re
from functools import cache

from kernelcache.errors import Uncacheable
from kernelcache.headers import file_macros, macros
from kernelcache.headers.file_macros import BUILTINS, MACROS, Owner
from kernelcache.headers.lexer import CLOCKS, Directives, code_of, definitions_in, directives_of, words_in
from kernelcache.headers.lookups import Kind, Lookup, Replay
from kernelcache.headers.source import Source, clean

_DIRECTIVE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_REPORTS = re.compile(r"print|assert|debug|message|error|fail|warn|cout|cerr", re.IGNORECASE)


def add_lookups(source: Source, replay: Replay, binary: bytes) -> None:
    """Makes a lookup for each path that the cubin may hold. Raises Uncacheable if it may hold the time."""
    disk, owner_of = replay.search.disk, cache(file_macros.owner_of)
    paths = dict(enumerate([source.path or "", *filter(None, replay.paths)]))
    texts = {number: clean(disk.read(path), path) if number else source.text for number, path in paths.items()}
    own = [number for number, path in paths.items() if not number or owner_of(os.path.dirname(path)) == Owner.USER]
    options = definitions_in(source.options.others)
    code = "\n".join(map(code_of, (options, *map(texts.__getitem__, own))))
    if clock := macros.pasted_builtin(CLOCKS, code):
        raise Uncacheable(f"it may paste together {clock}")

    endings = {number: ("/" if number else "") + os.path.basename(path) for number, path in paths.items() if path}
    in_cubin = file_macros.held_in(binary, endings.values())
    held = {number for number, ending in endings.items() if ending in in_cubin}
    if _uses_a_path(code, list(map(directives_of, (options, *texts.values())))):
        held.update(own)
    for number in sorted(held):
        replay.make(Lookup(Kind.PATH, number))


def _uses_a_path(code: str, files: list[Directives]) -> bool:
    defined = (macro for each in files for macro in each.macros if not _is_a_message(macro.body))
    words = macros.leading_to((*MACROS, *BUILTINS), defined)
    hint = re.compile("|".join(words))
    statements = filter(hint.search, re.split("[;{}]", _DIRECTIVE.sub("", code)))
    is_named = any(words_in(each) & words and not _is_a_message(each) for each in statements)
    return is_named or bool(macros.pasted_builtin((*MACROS, *BUILTINS[:2]), code))


def _is_a_message(text: str) -> bool:
    return "__LINE__" in text and _REPORTS.search(text) is not None

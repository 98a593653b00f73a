"""Runs a command whose sources a library has generated: in temporary files, and often linked by the same command.

Each source is compiled alone, from a copy whose name is the same on every node. Any link then takes the objects.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from kernelcache.errors import Uncacheable
from kernelcache.integrations.launcher import arguments, compiling, depfile
from kernelcache.integrations.launcher.compiling import ADAPTER

# What follows is a name in quotes, or a macro that may stand for one.
_INCLUDE = re.compile(rb"""(?:\#\s*(?:include|embed)\w*+|__has_(?:include|embed)\w*\s*\()\s*+(?!<)(?:"([^"\0\n]*)")?""")


class Build(NamedTuple):
    """One such command."""

    # What to call its sources.
    name: str
    # A file to which the path of each header that was read is added, with a NUL after it. It may be "".
    log: str
    # Gives a command's status, or None if it has yet to be run.
    through_the_cache: Callable[[list[str]], int | None]

    def run(self, words: list[str]) -> int | None:
        """Returns the command's status, or None if it has yet to be run."""
        try:
            steps = arguments.steps_of(words)
        except Uncacheable:
            steps = None
        if steps is None:
            return self.through_the_cache(words)
        try:
            with tempfile.TemporaryDirectory(prefix="kernelcache-cc-") as scratch:
                objects = {}
                for number, source in enumerate(steps.sources):
                    stem = os.path.join(scratch, f"{self.name}_{number}" if number else self.name)
                    objects[source] = steps.output or f"{stem}.o"
                    if status := self._compile(steps.compiling, source, stem, objects[source]):
                        return status
                return 0 if steps.output else compiling.run_as_it_is([objects.get(word, word) for word in words])
        except OSError as error:
            ADAPTER.bypass(self.name, f"its sources cannot be compiled apart: {error}")
            return None

    def _compile(self, words: list[str], source: str, stem: str, output: str) -> int:
        if not (ADAPTER.cache.settings.cc_keep_paths or _may_read_its_folder(source)):
            source = shutil.copyfile(source, stem + os.path.splitext(source)[1])
        words = [*words, source, "-o", output, "-MD", "-MF", f"{stem}.d"]
        if (status := self.through_the_cache(words)) is None:
            status = compiling.run_as_it_is(words)
        if status == 0 and self.log:
            with open(self.log, "ab") as log:
                log.writelines(os.fsencode(path) + b"\0" for path in depfile.read(f"{stem}.d") if path != source)
        return status


def _may_read_its_folder(source: str) -> bool:
    """Whether a copy elsewhere could find other headers, as with a source that the program has added to the command."""
    with open(source, "rb") as file:
        names = map(os.fsdecode, _INCLUDE.findall(file.read()))
    folder = os.path.dirname(source)
    return any(not name or (not os.path.isabs(name) and os.path.exists(os.path.join(folder, name))) for name in names)

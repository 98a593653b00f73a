"""Command: what a compiler's command line asks for."""

import os
import sys
from typing import NamedTuple

ORIGIN = "cc"
# Not the console script, which names the Python that it was installed for, and fails where it cannot import.
LAUNCHER = [sys.executable, "-P", os.path.join(os.path.dirname(os.path.abspath(__file__)), "__main__.py")]
# The launcher's first argument for a command of `generated`. A name and a file follow it, and then the compiler.
GENERATED = "--generated"


class Dependencies(NamedTuple):
    """The depfile that a command asks for."""

    path: str
    # What stands before the colon, quoted for make.
    targets: list[str]
    with_system_headers: bool
    # Whether each header also gets an empty rule, as with -MP.
    with_empty_rules: bool


class Command(NamedTuple):
    """One source, compiled to one file."""

    compiler: str
    is_nvcc: bool
    source: str
    output: str
    dependencies: Dependencies | None
    # All the arguments in their order, but for those about the depfile.
    arguments: list[str]
    # The same, without the output.
    inputs: list[str]
    # Those that the compiler is asked about: no source, output or forced include is among them.
    settings: list[str]
    # One line for each option that can change the result, with no path in it.
    options: list[str]
    # The headers of -include and -imacros.
    forced: list[str]
    # The start of a path that each -ffile-prefix-map and its like replaces.
    mapped: list[str]
    # Those of them that are replaced in __FILE__ too.
    mapped_in_macros: list[str]
    # Whether it makes relocatable device code.
    is_relocatable: bool
    # "c", "c++" or "cu".
    language: str

"""The parts that are programs of their own, in parts/. Each has its own options, and sets up its own nodes."""

import ast
import os
import sys
from pathlib import Path

SCRIPTS = {path.stem.replace("_", "-"): path for path in sorted(Path(__file__).with_name("parts").glob("*.py"))}


def described():
    """Lists them for --help, each with the first line of its docstring."""
    lines = (
        f"  {name:<12} {ast.get_docstring(ast.parse(path.read_text())).splitlines()[0]}"
        for name, path in SCRIPTS.items()
    )
    return "\n".join(["These parts run alone, and `PART --help` has their options:", *lines])


def become_if_named(words):
    """Replaces this process with the part that the first word names, if it names one."""
    if words and words[0] in SCRIPTS:
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, SCRIPTS[words[0]], *words[1:]])

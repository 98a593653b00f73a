"""Tells our own commands from programs that import kernelcache. It imports nothing new, as it runs before all else."""

import os
import sys

# While `python -m` imports a module's package, the module's name is only in the original arguments.
_is_module = sys.argv[:1] == ["-m"] and len(sys.orig_argv) >= len(sys.argv)
# The base name of its script, or its module.
PROGRAM = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if _is_module else os.path.basename("".join(sys.argv[:1]))


def is_our_command() -> bool:
    """Whether this process is `kernelcache` or `kernelcache-cc`, which keep their privileges and delay a job."""
    return PROGRAM in ("kernelcache", "kernelcache-cc")

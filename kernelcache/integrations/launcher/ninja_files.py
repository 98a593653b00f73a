"""Puts kernelcache-cc into the build.ninja that a library writes."""

import os
import re
from typing import TYPE_CHECKING, Any

from kernelcache.integrations.launcher.variables import launcher
from kernelcache.support.imports import late

if TYPE_CHECKING:
    import pathlib
else:
    pathlib = late("pathlib")


def with_launcher(content: str, *compilers: str) -> str:
    """Adds the launcher to each rule that compiles with one of these variables, unless that has a launcher already."""
    for name in compilers:
        program = re.search(rf"^{name} = (\S+|'[^']*')$", content, re.MULTILINE)
        if program and "cache" not in os.path.basename(program[1]):
            rule = rf'^(  command = )(?=\${name} .*-c "?\$in"? )'
            content = re.sub(rule, lambda start: f"{start[1]}{launcher()} ", content, flags=re.MULTILINE)
    return content


def with_revocations(content: str, revocations: str) -> str:
    """Ends each compile's command with a comment that has the digest of what is revoked, if kernelcache-cc is in use.

    So after a revocation ninja runs them all again, once, and links anew.
    """
    if not (revocations and re.search(r"kernelcache-cc|kernelcache/integrations/launcher", content)):
        return content
    return re.sub(
        r'^  command = .*-c "?\$in"? .*[^$\n]$', rf"\g<0> # revoked: {revocations}", content, flags=re.MULTILINE
    )


def has_run_in(folder: Any) -> bool:
    """Whether ninja has built anything in a folder."""
    return os.path.exists(os.path.join(folder, ".ninja_log"))


def is_built(build_file: Any, content: str) -> bool:
    """Whether ninja has run this file as it is. A changed command would make it build everything again."""
    path = pathlib.Path(build_file)
    return has_run_in(path.parent) and path.exists() and path.read_text() == content

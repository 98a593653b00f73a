"""Names a job under KERNELCACHE_AUTO, which has no command line of ours. No argument but a script is ever taken."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress

from kernelcache.integrations.early import processes, roots
from kernelcache.settings.labels import MAX_JOB_LENGTH
from kernelcache.workflows.run import schedulers
from kernelcache.workflows.run.job_names import job_name

_PYTHON = r"python[\d.]*t?"


def command_of(process: str) -> list[str]:
    """Returns the command of a running Python, or none if it has given itself a title in place of that."""
    with suppress(OSError), open(f"/proc/{processes.id_of(process)}/cmdline", "rb") as file:
        words = os.fsdecode(file.read()).removesuffix("\0").split("\0")
        if re.fullmatch(_PYTHON, os.path.basename(words[0])):
            return words
    return []


def default_name(kind: str, program: str, command: Sequence[str]) -> str:
    """Names a job from its root: as its notebook or its scheduler does, or else as `run` would."""
    if kind == roots.NOTEBOOK:
        # Jupyter's server sets this to the notebook's path, or to a random id.
        notebook = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
        name = notebook if notebook.endswith(".ipynb") else "jupyter"
    elif kind == roots.RAY_WORKER:
        name = schedulers.ray_function(os.environ) or "ray"
    else:
        name = schedulers.job_of(os.environ) or _script(program, command)
    return name[:MAX_JOB_LENGTH]


def _script(program: str, command: Sequence[str]) -> str:
    """`program` is the root's script or module, which may be a launcher such as torchrun."""
    if program.endswith(".py"):
        return program
    if program in ("", "-", "-c"):
        return "python"
    name = job_name(command) if command else program
    return program if re.fullmatch(_PYTHON, name) else name

"""Names a job after its script. No other argument of its command is ever taken, since any may be a secret."""

import os
import re
from collections.abc import Sequence

from kernelcache.settings.labels import MAX_JOB_LENGTH

_SCRIPT_ENDINGS = (".py", ".pyz", ".sh", ".bash", ".ipynb", ".sbatch", ".slurm")
# Modules that run the script that follows them.
_LAUNCHERS = r"(?:torch\.distributed|accelerate|deepspeed|mpi4py|cProfile|profile|pdb|coverage|kernelcache)(?:\..*)?"
_TAKES_A_MODULE = r"python[\d.]*t?|torchrun|accelerate|deepspeed"


def job_name(command: Sequence[str]) -> str:
    """Returns the base name of a command's script, or else its Python module, or else its program."""
    takes_a_module = False
    for word, following in zip(command, [*command[1:], ""]):
        name = os.path.basename(word)
        if name.lower().endswith(_SCRIPT_ENDINGS) and os.path.isfile(word):
            return name[:MAX_JOB_LENGTH]
        if takes_a_module and word == "-c":
            break
        is_module = takes_a_module and word in ("-m", "--module") and re.fullmatch(r"[\w.]+", following)
        if is_module and not re.fullmatch(_LAUNCHERS, following):
            return following[:MAX_JOB_LENGTH]
        takes_a_module = takes_a_module or bool(re.fullmatch(_TAKES_A_MODULE, name))
    return os.path.basename(command[0])[:MAX_JOB_LENGTH]

"""The folders in which a kernel's files lie when Triton's own place for them will not do.

Triton names a kernel's folder after its digest. Where that leaves an input out, builds with different code would take
turns in one folder. Each gets a folder of its own instead, and the kernel's `hash`, by which Inductor looks for its
files, is made to name that folder.
"""

import base64
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import triton.compiler

from kernelcache.integrations.triton.origin import ADAPTER, LIBRARY
from kernelcache.support import forks
from kernelcache.support.job_signals import passed_on

# The digest that each such folder is named after, by its name.
_digests: dict[str, str] = {}


def install() -> None:
    """Makes each kernel's `hash` name the folder that its files are in. Raises NotRecognised if it cannot."""
    ADAPTER.wrap((triton.compiler.CompiledKernel, "__init__", _initialise), library=LIBRARY)


@passed_on
def beside(usual: str, inputs: bytes) -> str:
    """Makes the folder for a build of the kernel in `usual` that has these other inputs."""
    parent, key = os.path.split(usual)
    digest = hashlib.sha256(key.encode() + inputs).digest()
    name = base64.b32encode(digest).decode().rstrip("=")
    try:
        os.makedirs(os.path.join(parent, name), exist_ok=True)
    except OSError:
        return temporary()
    _digests[name] = digest.hex()
    return os.path.join(parent, name)


def temporary() -> str:
    """Makes a folder that goes with the process, so that no later lookup finds its files."""
    return tempfile.mkdtemp(dir=_folder_of_process(os.getpid()))


def _initialise(
    original: Callable[..., None], self: Any, src: Any, metadata_group: Mapping[str, str], hash: str
) -> None:
    folder = os.path.basename(os.path.dirname(next(iter(metadata_group.values()), "")))
    original(self, src, metadata_group, _digests.get(folder, hash))


@cache
def _folder_of_process(process: int) -> str:
    folder = tempfile.mkdtemp(prefix="kernelcache-triton-")

    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)

    forks.at_any_exit(remove)
    return folder

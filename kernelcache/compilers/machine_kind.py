"""Names this kind of machine without starting CUDA, for a process that only supervises a job."""

import os
import re
import subprocess

from kernelcache.compilers.cc.levels import host_target
from kernelcache.errors import DeviceError

_QUERY = ("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
_TIMEOUT_SECONDS = 20


def gpu_targets() -> list[str]:
    """Lists the targets of the GPUs that nvidia-smi reports, such as sm_90. It may take a second or more."""
    try:
        answer = subprocess.run(_QUERY, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return []
    found = re.findall(r"(?m)^\s*(\d+)\.(\d)\s*$", answer.stdout.decode(errors="replace"))
    return sorted({f"sm_{major}{minor}" for major, minor in found})


def machine_kind(gpus: list[str]) -> str:
    """Names a machine by its GPUs' targets, with commas between them, or if it has none by this CPU's level."""
    try:
        return ",".join(gpus) or host_target()
    except DeviceError:
        return os.uname().machine

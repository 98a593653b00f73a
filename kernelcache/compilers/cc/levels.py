"""Named CPU levels. A key never says "native", which would mean something else on the next machine."""

import os
import sys
from functools import cache

from kernelcache.errors import DeviceError

# Each level's compiler options. An entry's target stands for them, so a level's options never change.
CPU_OPTIONS: dict[str, tuple[str, ...]] = {
    "x86-64": ("-march=x86-64",),
    # Spelled out, as compilers before gcc 11 and clang 12 do not know the level by name.
    "x86-64-v3": ("-march=x86-64", "-mavx2", "-mbmi", "-mbmi2", "-mf16c", "-mfma", "-mlzcnt", "-mmovbe"),
    "aarch64": ("-march=armv8-a",),
    "darwin-arm64": ("-arch", "arm64"),
    "darwin-x86-64": ("-arch", "x86_64"),
}
_V3_FLAGS = frozenset({"avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe"})


@cache
def host_target() -> str:
    """Returns the highest CPU level that this machine runs, or raises DeviceError if there is none."""
    machine = os.uname().machine.replace("_", "-")
    target = machine if sys.platform == "linux" else f"{sys.platform}-{machine}"
    if target not in CPU_OPTIONS:
        raise DeviceError(f"there is no CPU back end for {target}; there is for {', '.join(CPU_OPTIONS)}")
    return "x86-64-v3" if target == "x86-64" and cpu_flags() >= _V3_FLAGS else target


def host_runs(target: str) -> bool:
    """Whether this machine runs binaries that were built for `target`."""
    return target == host_target() or (target, host_target()) == ("x86-64", "x86-64-v3")


def cpu_flags() -> set[str]:
    """Returns the features that the kernel lists for this CPU."""
    try:
        with open("/proc/cpuinfo", "rb") as lines:
            listed = (line.partition(b":")[2] for line in lines if line.lower().startswith((b"flags", b"features")))
            return set(next(listed, b"").decode().split())
    except OSError:
        return set()

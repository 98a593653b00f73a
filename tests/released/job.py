"""The job that the releases in this folder ran. It prints how many kernels it compiled.

`tools/freeze_release.py` runs it under a release. Add to it, and change nothing that a release has stored.
"""

import sys
from pathlib import Path

import numpy as np

import kernelcache as kc

SHARED_KEY = "released"
PRIVATE_KEY = "kc-private-" + "01" * 32
STEP_ARGUMENTS = np.arange(12, dtype="float32").reshape(3, 4), np.full(4, 3, "float16")


def step(x, half):
    half **= 2
    return np.where(x > 0, x, half) - x.mean(-1, keepdims=True)


def own_entries(release):
    """Every release has other bytes under the key `common`."""
    binaries = {"common": release.encode(), f"only {release}": b"small"}
    return [kc.Entry(kc.Key({"source": name}, "sm_90", "own 1.0"), data, name=name) for name, data in binaries.items()]


def compile_sources():
    """Uses a header that it writes below the working directory."""
    Path("include").mkdir(exist_ok=True)
    Path("include/value.h").write_text("#define VALUE 7\n")
    kc.compile_cuda("__global__ void bare() {}", target="sm_90")
    source = "#include <value.h>\n__global__ void with_header(int *x) { *x = VALUE; }"
    kc.compile_cuda(source, options=["-Iinclude"], target="sm_90")


def claim_all_kinds():
    """Uses what came with format version 2, and says of each whether it had the right bytes."""
    wanted = [("compressed", b"compressed " * 100_000, {"origin": "mylib", "details": {"tile": "128"}})]
    wanted += [(role, role.encode(), {"role": role}) for role in ("tuning", "memo")]
    wanted += [
        ("siblings", guard, {"accept": lambda entry, guard=guard: entry.binary == guard}) for guard in (b"x", b"y")
    ]
    found = []
    for name, binary, options in wanted:
        with kc.Cache().claim(kc.Key({"source": name}), name=name, **options) as claim:
            found.append((claim.entry or claim.publish(binary)).binary == binary)
    return found


def main(release):
    for entry in own_entries(release):
        assert kc.Cache().get_or_compile(entry.key, lambda entry=entry: entry).binary == entry.binary
    compile_sources()
    if release != "0.2.0":
        assert all(claim_all_kinds())


if __name__ == "__main__":
    main(sys.argv[1])
    if "--trace" in sys.argv:
        kc.jit(step).compile(*STEP_ARGUMENTS, target="sm_80")
    print(kc.stats().compiles)

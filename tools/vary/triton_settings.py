"""Varies Triton's settings one at a time, and fails if the generated code changes while a stored entry would hit.

    python tools/vary/triton_settings.py [--sample N] [--seed N] [--without KNOB]

It tries each of Triton's knobs, by its variable and in code; each variable that Triton's library reads; and changes to
its tools, its libraries and its own code. Each runs in a new process, with an empty Triton folder and a store that
holds only the unchanged kernel. A hit is compared with what Triton alone builds there. A change of code
must also change `compiler_conditions()`, on which the hit of a torch.compile graph rests.

`--without nvidia.disable_ptxas_opt` takes that knob out of the keys, to show that the tool then fails.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import triton

TRITON = Path(triton.__file__).parent
TOOLS = TRITON / "backends/nvidia/bin"
JOB = """
import hashlib, io, json, os, sys, types
import triton, triton.language as tl
from elftools.elf.elffile import ELFFile
from triton.backends.compiler import GPUTarget
from triton.language.extra import libdevice
import kernelcache
from kernelcache.errors import Uncacheable
from kernelcache.integrations.triton import switches

@triton.jit
def kernel(x, n):
    at = tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :] * 16
    total = tl.zeros((16, 16), tl.float32)
    for step in range(n):
        tl.device_assert(step >= 0, "a step")
        block = tl.load(x + at + step * 256)
        total = tl.dot(block, block, total)
    tl.store(x + at, libdevice.tanh(total) * total + tl.exp(total))

def build():
    kernel.device_caches.clear()
    try:
        built = kernel.warmup(triton.MockTensor(tl.float32), 3, grid=(1,))
    except Exception as error:
        return f"refused: {type(error).__name__}"
    sections = ELFFile(io.BytesIO(built.kernel)).iter_sections()
    code = [each.data() for each in sections if each.name.startswith(".text")]
    return hashlib.sha256(repr([code, built.metadata.shared, sorted(built.asm)]).encode()).hexdigest()

backend, arch, without = sys.argv[1:]
target = GPUTarget(backend, int(arch), 32) if backend == "cuda" else GPUTarget(backend, arch, 64)
triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
))
kernelcache.install()
switches._HARMLESS |= {without}
triton.knobs.propagate_env = False
# CHANGE
try:
    conditions = switches.compiler_conditions()
except Uncacheable as reason:
    conditions = str(reason)
served = code = build()
counts = kernelcache.stats()
if counts.disk_hits:
    triton.knobs.cache.manager_class, triton.knobs.compilation.always_compile = None, True
    code = build()
found = {"is_hit": counts.disk_hits > 0, "faults": counts.errors, "served": served, "code": code}
open("result.json", "w").write(json.dumps(found | {"conditions": conditions}))
"""
# What to set a variable to, where "1" would mean nothing. Paths are relative to the job's folder.
VALUES = {
    "PTXAS_OPTIONS": "--opt-level=0",
    "TRITON_F32_DEFAULT": "ieee",
    "TRITON_INSTRUMENTATION_MODE": "fpsan",
    "TRITON_LIBDEVICE_PATH": "./libdevice.ll",
    "TRITON_MOCK_PTX_VERSION": "12.4",
    "TRITON_OVERRIDE_ARCH": "sm80",
    "TRITON_PTXAS_PATH": str(TOOLS / "ptxas-blackwell"),
    "TRITON_PTXAS_BLACKWELL_PATH": str(TOOLS / "ptxas"),
    "TRITON_PLUGIN_PATHS": str(TRITON / "plugins/libTritonPluginsTestLib.so"),
    "TRITON_LLVM_DEBUG_ONLY": "tritongpu-coalesce",
    "USE_IR_LOC": "ttir",
}
# These choose another cache than kernelcache.
NOT_VARIED = ("TRITON_CACHE_MANAGER", "TRITON_REMOTE_CACHE_BACKEND")
FILES = {
    "libdevice.ll": "define float @__nv_tanhf(float %x) { ret float %x }\n",
    "ptxas.sh": f'#!/bin/sh\nexec {TOOLS / "ptxas"} "$@" --opt-level=0\n',
    "options.txt": "--opt-level=0\n",
}
NVIDIA = "from triton.backends.nvidia import compiler as nvidia\n"
CHANGES = {
    "a hook on the stages": """
def hook(backend=None, stages=None, *rest):
    if stages is None:
        return "", ""
    make = stages["ptx"]
    stages["ptx"] = lambda *arguments: make(*arguments).replace("add.f32", "sub.f32").replace("fma.rn", "fma.rz")
triton.knobs.runtime.add_stages_inspection_hook = hook
""",
    "a patched stage": NVIDIA
    + """
make = nvidia.CUDABackend.make_ptx
def patched(*arguments):
    return make(*arguments).replace("fma.rn", "fma.rz")
nvidia.CUDABackend.make_ptx = patched
""",
    "a patched pass": NVIDIA + "nvidia.passes.ttgpuir.add_pipeline = lambda *_: None",
    "a patched function of the language": "@triton.jit\ndef same(x):\n    return x\ntl.exp = same",
    "one function of the language for another": "tl.exp = tl.exp2",
    "a subclass of the back end": NVIDIA
    + """
class Mine(nvidia.CUDABackend):
    def make_ptx(self, *arguments):
        return super().make_ptx(*arguments).replace("fma.rn", "fma.rz")
backends = triton.backends.backends
backends["nvidia"] = type(backends["nvidia"])(Mine, backends["nvidia"].driver)
""",
    "a library that is edited after Triton has hashed it": NVIDIA
    + """
import shutil
shutil.copy(os.path.dirname(nvidia.__file__) + "/lib/libdevice.10.bc", "copy.bc")
nvidia.file_hash("./copy.bc")
shutil.copy("libdevice.ll", "copy.bc")
triton.knobs.nvidia.libdevice_path = "./copy.bc"
""",
}


class Variation(NamedTuple):
    name: str
    variables: Mapping = MappingProxyType({})
    code: str = ""
    target: tuple = ("cuda", "90")


def variations():
    """Lists every variation, from this Triton's own lists of its settings."""
    found, variables = [], set(NOT_VARIED)
    for group_name, group in vars(triton.knobs).items():
        if not isinstance(group, triton.knobs.base_knobs):
            continue
        for name, knob in group.knob_descriptors.items():
            if knob.key in NOT_VARIED:
                continue
            variables.add(knob.key)
            value = _other_value(group, name, knob)
            text = str(int(value)) if isinstance(value, bool) else str(value)
            setting = f"triton.knobs.{group_name}.{name} = {value!r}"
            found.append(Variation(f"{knob.key}={text}", {knob.key: text}, target=_target_for(knob.key)))
            found.append(Variation(setting, code=setting, target=_target_for(knob.key)))
    listed = re.findall(r'"([A-Z][A-Z0-9_]+)"', "".join(path.read_text() for path in TRITON.rglob("GetEnv.h*")))
    named = re.findall(r'env_\w+\("(\w+)"', (TRITON / "knobs.py").read_text())
    for name in sorted({*listed, *named} - variables):
        text = VALUES.get(name, "1")
        found.append(Variation(f"{name}={text}", {name: text}, target=_target_for(name)))
    for setting in ("runtime.debug = True", "compilation.instrumentation_mode = 'fpsan'"):
        found.append(Variation(f"triton.knobs.{setting}", code=f"triton.knobs.{setting}"))
    found.append(Variation("a script for an assembler", {"TRITON_PTXAS_PATH": "./ptxas.sh"}, target=("cuda", "80")))
    found.append(Variation("a file of options", {"PTXAS_OPTIONS": "--options-file=options.txt"}))
    return found + [Variation(name, code=code) for name, code in CHANGES.items()]


def _other_value(group, name, knob):
    if knob.key in VALUES:
        return VALUES[knob.key]
    if "bool" in type(knob).__name__:
        return not getattr(group, name)
    return 1 if isinstance(knob, triton.knobs.env_int) else "./other"


def _target_for(variable):
    if re.search("AMD|HIP|MIR", variable):
        return "hip", "gfx942"
    return "cuda", "80" if variable == "TRITON_PTXAS_PATH" else "90"


class Bench:
    """Runs variations in a folder, each against a store that holds the unchanged build for its target."""

    def __init__(self, root, without=""):
        self._root, self._without, self._unchanged = Path(root), without, {}

    def verdict(self, variation):
        """Says what became of a variation. A verdict that starts with WRONG is a finding."""
        store = self._root / "-".join(variation.target)
        if variation.target not in self._unchanged:
            self._unchanged[variation.target] = self._run(Variation("none", target=variation.target), store)
            assert not self._unchanged[variation.target]["code"].startswith("refused")
        unchanged = self._unchanged[variation.target]
        found = self._run(variation, shutil.copytree(store, Path(tempfile.mkdtemp(dir=self._root), "store")))
        if found is None:
            return "Triton cannot start or crashes"
        if found["faults"]:
            return "WRONG: the adapter failed"
        if found["served"] != found["code"]:
            return "WRONG: the kernel hit"
        if found["code"] == unchanged["code"]:
            return "same code, and it hit" if found["is_hit"] else "same code, and it was compiled"
        if found["conditions"] == unchanged["conditions"]:
            return "WRONG: a graph would hit"
        return "Triton refuses it" if found["code"].startswith("refused") else "other code, and it was compiled"

    def _run(self, variation, store):
        folder = Path(tempfile.mkdtemp(dir=self._root))
        for name, text in {**FILES, "job.py": JOB.replace("# CHANGE", variation.code)}.items():
            (folder / name).write_text(text)
        (folder / "ptxas.sh").chmod(0o755)
        # Triton would import it to look for a GPU.
        (folder / "torch.py").write_text("raise ImportError")
        environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        environment |= {"HOME": str(folder), "KERNELCACHE_DIR": str(store), **variation.variables}
        command = [sys.executable, "job.py", *variation.target, self._without]
        finished = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
        )
        if not (folder / "result.json").exists():
            assert variation.name != "none", finished.stderr
            return None
        return json.loads((folder / "result.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sample", type=int, help="try only this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="try only those whose names match this pattern")
    parser.add_argument("--without", default="", metavar="KNOB")
    given = parser.parse_args()
    chosen = [each for each in variations() if re.search(given.only, each.name)]
    if given.sample:
        chosen = random.Random(given.seed).sample(chosen, min(given.sample, len(chosen)))
    counts = Counter()
    with tempfile.TemporaryDirectory() as root:
        bench = Bench(root, given.without)
        for variation in chosen:
            counts[verdict := bench.verdict(variation)] += 1
            print(f"{verdict:34}{variation.name}", flush=True)
    print(
        f"\n{len(chosen)} variations", *(f"{count:5}  {verdict}" for verdict, count in counts.most_common()), sep="\n"
    )
    return any(verdict.startswith("WRONG") for verdict in counts)


if __name__ == "__main__":
    sys.exit(main())

"""Builds a torch CUDA extension and a FlashInfer module cold, and on a fresh node with kernelcache and with ccache.

It needs a toolkit in CUDA_HOME, ccache, flashinfer-python and a CUDA build of torch, but no GPU.
The second node reaches the environment by another path. Each build is one run, in CPU time with its children.
For single files, a hit is a median of wall times, taken in turns with `python -c pass`. A miss adds the launcher's own
CPU time and its questions.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.insert(0, str(ROOT))
from kernelcache.integrations.launcher.wiring import LAUNCHER  # noqa: E402
from tests.nodes import FreshNode  # noqa: E402

TIMED = """
import json, os, time
def timed(build):
    before, started = os.times(), time.perf_counter()
    build()
    print(json.dumps([time.perf_counter() - started, sum(os.times()[:4]) - sum(before[:4])]))
"""
JOBS = {
    "load_inline": """
from torch.utils.cpp_extension import load_inline
source = '''
__global__ void twice_kernel(float* x, int n) { int i = blockIdx.x * 256 + threadIdx.x; if (i < n) x[i] *= 2; }
void twice(torch::Tensor x) { twice_kernel<<<(x.numel() + 255) / 256, 256>>>(x.data_ptr<float>(), x.numel()); }
'''
timed(lambda: load_inline("twice", "void twice(torch::Tensor x);", source, functions=["twice"]).twice)
""",
    "flashinfer": """
from flashinfer.jit.quantization import gen_quantization_module
# Loading it would need a driver.
timed(lambda: gen_quantization_module().build(verbose=False))
""",
}
EXTENSION = """
#include <torch/extension.h>
torch::Tensor twice(torch::Tensor x) { return x * 2; }
PYBIND11_MODULE(twice, module) { module.def("twice", &twice); }
"""
BARE_PYTHON = [sys.executable, "-c", "pass"]
FOR_AN_H100 = {"TORCH_CUDA_ARCH_LIST": "9.0", "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}


def build(folder, job, cache, *, is_moved=False):
    """Returns the wall and CPU seconds of a build on a new node."""
    (script := folder / "job.py").write_text(TIMED + JOBS[job])
    node = FreshNode(tempfile.mkdtemp(dir=folder), script, remote=folder / "remote", strict=is_moved)
    # FlashInfer links against the driver, which is not there. An empty library does for that.
    subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", node.root / "libcuda.so"], check=True)
    node.environment |= FOR_AN_H100 | {"LIBRARY_PATH": str(node.root)}
    if is_moved:
        node.move_the_environment()
    if cache == "ccache":
        launchers = dict.fromkeys(("FLASHINFER_NVCC_LAUNCHER", "FLASHINFER_CXX_LAUNCHER"), "ccache")
        node.environment |= launchers | {"CCACHE_DIR": str(folder / "ccache")}
    elif not cache:
        node.environment["TORCH_NO_COMPILER_WRAPPER"] = "1"
    words = [node.python, node.script]
    words = [node.python, "-m", "kernelcache", "run", "--", *words] if cache == "kernelcache" else words
    output = subprocess.run(words, env=node.environment, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])


def builds(folder, job):
    rows = {"Cold": build(folder, job, "")}
    for cache in ("ccache", "kernelcache"):
        rows[f"Cold, under {cache}"] = build(folder, job, cache)
        rows[f"Fresh node: {cache}"] = build(folder, job, cache, is_moved=True)
    print(f"{job:<32}{'wall':>9}{'CPU':>9}   times quicker than cold: wall, CPU")
    for row, (wall, cpu) in rows.items():
        print(
            f"{row:<32}{wall:>7.2f} s{cpu:>7.2f} s{rows['Cold'][0] / wall:>9.1f}{rows['Cold'][1] / cpu:>7.1f}",
            flush=True,
        )


def launch(words, folder, environment):
    """Returns the wall seconds of one call, its own CPU seconds, and those of its children."""
    started = time.perf_counter()
    process = subprocess.Popen(words, cwd=folder, env=environment, stderr=subprocess.DEVNULL)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    wall = time.perf_counter() - started
    ticks = list(map(int, Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    assert process.wait() == 0, words
    return wall, *(sum(pair) / os.sysconf("SC_CLK_TCK") for pair in (ticks[:2], ticks[2:]))


def calls(title, words, folder, environment, rounds):
    """Times a miss, and then hits, in an empty store."""
    environment = environment | {"KERNELCACHE_REMOTE": "", "KERNELCACHE_STRICT": ""}
    _, own, compiler = launch(words, folder, environment)
    turns = [[launch(each, folder, environment) for each in (words, BARE_PYTHON)] for _ in range(rounds)]
    wall, probe = (statistics.median(hit[at] for hit, _ in turns) for at in (0, 2))
    bare = statistics.median(python[0] for _, python in turns)
    # Two runs of a long compile differ by more than the launcher adds, so its share is taken from one run.
    added = own + probe
    print(
        f"{title:<32}a hit takes {wall:.3f} s, {wall / bare:.1f} times bare Python's {bare:.3f} s; "
        f"a miss adds {added:.2f} s of CPU to {compiler - probe:.1f} s",
        flush=True,
    )


def single_files(folder, rounds):
    (folder / "small.cpp").write_text("#include <vector>\nint size(std::vector<int>& v) { return v.size(); }\n")
    (folder / "small.cu").write_text("__global__ void twice(float* x) { x[threadIdx.x] *= 2; }\n")
    environment = os.environ | {"KERNELCACHE_DIR": str(folder / "store")}
    for compiler, source in (("g++", "small.cpp"), ("nvcc", "small.cu")):
        # So that the node has identified its compiler.
        launch([*LAUNCHER, compiler, "-c", source, "-DFIRST"], folder, environment)
        calls(f"{compiler}, a small file", [*LAUNCHER, compiler, "-c", source], folder, environment, rounds)


def files_with_torchs_headers(folder, rounds):
    from torch.utils.cpp_extension import COMMON_NVCC_FLAGS, include_paths

    folders = [word for path in (*include_paths(), sysconfig.get_path("include")) for word in ("-isystem", path)]
    environment = os.environ | {"KERNELCACHE_DIR": str(folder / "store")}
    for compiler, source, flags in (("g++", "large.cpp", []), ("nvcc", "large.cu", COMMON_NVCC_FLAGS)):
        (folder / source).write_text(EXTENSION)
        (folder / f"empty {source}").touch()
        # So that the node has identified its compiler.
        launch([*LAUNCHER, compiler, "-c", f"empty {source}"], folder, environment)
        words = [*LAUNCHER, compiler, "-std=c++20", *flags, *folders, "-MD", "-c", source]
        calls(f"{compiler}, with torch's headers", words, folder, environment, rounds)


FILES = {"small": single_files, "large": files_with_torchs_headers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=[*FILES, *JOBS], action="append", help="all by default")
    parser.add_argument("--rounds", type=int, default=21, help="of each hit")
    options = parser.parse_args()
    for part in options.part or [*FILES, *JOBS]:
        with tempfile.TemporaryDirectory() as folder:
            if part in FILES:
                FILES[part](Path(folder), options.rounds)
            else:
                builds(Path(folder), part)


if __name__ == "__main__":
    main()

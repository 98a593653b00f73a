"""A warm start on cupyx.scipy's RawModules: through kernelcache, and through CuPy's own cache.

It makes two virtual environments, so it needs a package index. Both caches are filled from the first. CuPy's
is then timed there, as it misses anywhere else, and kernelcache in the second. No GPU is used.
"""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOOLS = Path(__file__).resolve().parents[2]
PACKAGES = (f"{TOOLS.parent}[nvrtc13]", "cupy-cuda13x", "nvidia-cuda-runtime==13.*")


def measure(through):
    sys.path.append(str(TOOLS))
    import cupy_modules
    import xxhash

    import kernelcache as kc
    from kernelcache import install_cupy

    cupy_modules.replace_the_gpu()
    modules = cupy_modules.raw_modules()
    # The imports have left a full collection nearly due, which would fall on either side by chance.
    gc.collect()
    started, cpu_started = time.perf_counter(), time.process_time()
    if through == "kernelcache":
        install_cupy()
    loaded = [cupy_modules.compile_module(module) for module in modules.values()]
    times = {"seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu_started}
    # CuPy drops a cubin's final NUL.
    cubins = [each.cubin[:-1] if through == "kernelcache" else each.cubin for each in loaded]
    results = [[xxhash.xxh3_128_hexdigest(cubin), each.mapping] for cubin, each in zip(cubins, loaded)]
    mapped = "libnvrtc" in Path("/proc/self/maps").read_text()
    print(json.dumps({**times, "results": results, "mapped": mapped, "compiles": kc.stats().compiles}))


def compare(folder, rounds):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("KERNELCACHE_", "CUPY_"))}
    environment |= {"KERNELCACHE_DIR": f"{folder}/kernelcache", "CUPY_CACHE_DIR": f"{folder}/cupy"}
    for name in ("first", "second"):
        subprocess.run([sys.executable, "-m", "venv", f"{folder}/{name}"], check=True)
        subprocess.run([f"{folder}/{name}/bin/pip", "install", "--quiet", *PACKAGES], check=True)

    def run(name, through):
        command = [f"{folder}/{name}/bin/python", __file__, "--measure", through]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    cold = {through: run("first", through) for through in ("cupy", "kernelcache")}
    warm = [(run("first", "cupy"), run("second", "kernelcache")) for _ in range(rounds)]
    theirs, ours = zip(*warm)
    same = sum(a == b for a, b in zip(cold["cupy"]["results"], ours[0]["results"]))
    print(f"cubins and lowered names equal to CuPy's own: {same} of {len(ours[0]['results'])}")
    medians = []
    for (through, first), runs in zip(cold.items(), (theirs, ours)):
        times = [each["seconds"] * 1000 for each in runs]
        medians.append(statistics.median(times))
        print(
            f"{through}: cold {first['seconds']:.1f} s; warm {medians[-1]:.1f} ms ({min(times):.1f} to {max(times):.1f}"
            f", first {times[0]:.1f}); libnvrtc mapped when warm: {any(each['mapped'] for each in runs)}"
        )
    print(f"compiles in the second environment: {sum(each['compiles'] for each in ours)}")
    print(f"ratio: {medians[1] / medians[0]:.3f}")
    # On a busy machine this is the steadier figure.
    print(f"median ratio of paired CPU times: {statistics.median(b['cpu'] / a['cpu'] for a, b in warm):.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--measure", choices=("cupy", "kernelcache"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure)
    else:
        with tempfile.TemporaryDirectory() as folder:
            compare(folder, options.rounds)


if __name__ == "__main__":
    main()

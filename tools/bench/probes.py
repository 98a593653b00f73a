"""One measurement in a new process: `probes.py NAME ARGUMENT...` prints its figures as JSON. Times are in seconds.

The probes run on every release since 0.2.0, so they use only kernelcache's public names.
"""

import contextlib
import gc
import importlib
import json
import os
import random
import statistics
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

FOLDER = Path(os.environ["BENCH_FOLDER"])
TARGET = "sm_90"
CLOCK = time.process_time if os.environ.get("BENCH_CPU_TIME") else time.perf_counter


def timed(call):
    started = CLOCK()
    result = call()
    return CLOCK() - started, result


def prepared(peer, rows, columns):
    """Each kernel's name, its placed arguments, and a check of a first result against NumPy's."""
    import numpy as np
    from peers import REFERENCE, arguments

    def case(name, given):
        placed = [peer.place(each) if isinstance(each, np.ndarray) else each for each in given]

        def check(result):
            """The arguments too, as Adam updates three."""
            for ours, numpys in zip((result, *placed), (REFERENCE[name](*given), *given)):
                np.testing.assert_allclose(np.asarray(ours), numpys, rtol=1e-4, atol=1e-5)

        return name, placed, check

    cases = [case(name, given) for name, given in arguments(rows, columns).items()]
    # The imports have left a full collection nearly due, which would fall on any peer by chance.
    gc.collect()
    return cases


def timed_start(call, label, early):
    """Times a first call and notes the modules that it imports. With `early`, those noted are imported first."""
    late = FOLDER / f"{label}.imports"
    for module in late.read_text().split() if early else ():
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    imported = set(sys.modules)
    gc.collect()
    seconds, result = timed(call)
    if not early:
        late.write_text(" ".join(name for name in sys.modules if name not in imported))
    return seconds, result


def cpu_start(who, early=""):
    """The first call of each of the four kernels."""
    from peers import PEERS

    def first_calls():
        return [peer.finished(name, peer.function(name), given)() for name, given, _ in cases]

    peer = PEERS[who]()
    cases = prepared(peer, 64, 256)
    seconds, results = timed_start(first_calls, f"cpu-{who}", early)
    for (_, _, check), result in zip(cases, results):
        check(result)
    return {"seconds": seconds}


def calls(who, rows, columns, repeats):
    """The median of 15 batches, for each kernel."""
    from peers import PEERS

    peer, figures = PEERS[who](), {}
    for name, given, check in prepared(peer, int(rows), int(columns)):
        call = peer.finished(name, peer.function(name), given)
        check(call())

        def batch(call=call):
            for _ in range(int(repeats)):
                call()

        figures[name] = statistics.median([timed(batch)[0] for _ in range(18)][3:]) / int(repeats)
    return figures


def math_calls(rows, columns):
    """Each math function and a whole array's sum, in turn with NumPy's own: the medians of 9 calls."""
    import numpy as np
    from peers import MATH

    import kernelcache as kc

    generator, figures = np.random.default_rng(0), {}
    for dtype, tolerance in (("float32", 1e-6), ("float64", 2e-15)):
        x, y = (generator.uniform(*span, (int(rows), int(columns))).astype(dtype) for span in ((0.1, 8), (-3, 3)))
        for name, function in MATH.items():
            both = {"kernelcache": partial(kc.jit(function), x, y), "NumPy": partial(function, x, y)}
            np.testing.assert_allclose(*[call() for call in both.values()], rtol=tolerance)
            turns = [[timed(call)[0] for call in both.values()] for _ in range(11)][2:]
            figures[f"{name}, {dtype}"] = dict(zip(both, map(statistics.median, zip(*turns))))
    return figures


def memory_copy(rows, columns):
    import numpy as np

    source, copy = np.ones((2, int(rows), int(columns)), np.float32)
    return {"seconds": statistics.median(timed(lambda: np.copyto(copy, source))[0] for _ in range(15))}


def cuda_start(who, early=""):
    """The peers do not trace, so they are handed the source that kernelcache generates."""
    if who == "kernelcache":
        from peers import REFERENCE, arguments

        from kernelcache import jit

        def cubins():
            entries = {name: jit(REFERENCE[name]).compile(*given[name], target=TARGET).entries[0] for name in given}
            return [entry.binary for entry in entries.values()], entries

        given = arguments(64, 256)
        seconds, (binaries, entries) = timed_start(cubins, "cuda", early)
        for name, entry in entries.items():
            (FOLDER / f"{name}.cu").write_bytes(entry.files["kernel.cu"])
    else:
        cubin, sources = (_cupy if who == "CuPy" else _cuda_core)(), [path.read_text() for path in FOLDER.glob("*.cu")]
        gc.collect()
        seconds, binaries = timed(lambda: list(map(cubin, sources)))
    assert [binary[:4] for binary in binaries] == [b"\x7fELF"] * 4
    return {"seconds": seconds}


def _cupy():
    os.environ["CUPY_CACHE_DIR"] = str(FOLDER / "cupy")
    sys.path.append(str(Path(__file__).parent.parent))
    import cupy_modules

    cupy_modules.replace_the_gpu()
    return lambda source: cupy_modules.compile_source(source, ("--std=c++17", "--fmad=false")).cubin


def _cuda_core():
    from cuda.core import Program, ProgramOptions
    from cuda.core.utils import FileStreamProgramCache

    cache, options = FileStreamProgramCache(FOLDER / "cuda-core"), ProgramOptions(arch=TARGET, std="c++17", fma=False)
    return lambda source: bytes(Program(source, "c++", options).compile("cubin", cache=cache).code)


def imports():
    """Counts every import but NumPy's, whenever it happens."""
    numpy_seconds, np = timed(lambda: importlib.import_module("numpy"))
    x = np.ones((64, 256), np.float32)

    def softmax(x):
        exps = np.exp(x - x.max(-1, keepdims=True))
        return exps / exps.sum(-1, keepdims=True)

    seconds, result = timed(lambda: importlib.import_module("kernelcache").jit(softmax)(x))
    np.testing.assert_allclose(result, softmax(x), rtol=1e-5)
    return {"kernelcache": seconds, "NumPy": numpy_seconds}


def store_hits(count, size):
    """The median hit on a small entry in the local store. The first run fills it; the first hits pay for imports."""
    import kernelcache as kc

    cache, generator = kc.Cache(), random.Random(0)
    keys = [kc.Key({"source": str(number)}, TARGET, "benchmark") for number in range(int(count))]
    # Sixteen different bytes, so that they can be compressed, as machine code can.
    binaries = [bytes(generator.choices(range(16), k=int(size))) for _ in range(10)]
    if not len(cache):
        for number, key in enumerate(keys):
            cache.insert(kc.Entry(key, binaries[number % 10], name=f"kernel_{number}"))
        return {}
    gc.collect()
    hits = [timed(lambda key=key: cache.get(key).binary) for key in keys]
    assert [binary for _, binary in hits] == [binaries[number % 10] for number in range(len(keys))]
    assert kc.stats().disk_hits == len(keys)
    return {"seconds": statistics.median(seconds for seconds, _ in hits[10:])}


def planning(nodes):
    """Traces and plans a deep and wide graph. Strict mode stops it at the first lookup, before any compile."""
    import numpy as np

    import kernelcache as kc

    # The limit leaves no room to remember a plan.
    cache = kc.Cache(max_size="10MB", strict=True)

    def layers(x, w):
        steps = []
        for _ in range(int(nodes) // 7):
            x = np.tanh(x * w + 0.5)
            steps.append(x := x - x.max(-1, keepdims=True))
        return x, sum(steps[1:], steps[0])

    def plan():
        with contextlib.suppress(kc.CacheMissError):
            kc.jit(layers, cache=cache).compile(kc.Spec((8, 16), "float32"), kc.Spec(16, "float32"), target="cpu")

    plan()
    gc.collect()
    seconds, _ = timed(plan)
    assert kc.stats().compiles == 0
    tracemalloc.start()
    plan()
    return {"seconds": seconds, "bytes": tracemalloc.get_traced_memory()[1]}


def shapes(count):
    import numpy as np

    import kernelcache as kc

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    scaled, figures = kc.jit(lambda x: x / x.shape[0]), {}
    ones = np.ones(500 * (int(count) // 499 + 3), np.float32)
    scaled(ones[:4].reshape(2, 2))
    compiles = kc.stats().compiles
    for number in range(1, int(count) + 1):
        rows, columns = 2 + number // 499, 2 + number % 499
        # More than once, so that all that is kept for a hot call is made.
        for _ in range(3):
            assert scaled(ones[: rows * columns].reshape(rows, columns))[-1, -1] == np.float32(1) / rows
        if number % (int(count) // 10) == 0:
            figures[number] = resident()
    return {"resident": figures, "compiles": kc.stats().compiles - compiles}


def gpu(rows, columns):
    """Each kernel's share of a copy's bandwidth, and a hot call beside cupy.fuse's."""
    import cupy
    import numpy as np
    from peers import REFERENCE, arguments

    import kernelcache as kc

    try:
        kc.jit(np.negative).compile(np.ones(1), target="cuda")
    except kc.DeviceError:
        return {}

    def placed(given):
        return [cupy.asarray(each) if isinstance(each, np.ndarray) else each for each in given]

    def seconds(function, given, repeats):
        def batch():
            for _ in range(repeats):
                function(*given)
            cupy.cuda.Device().synchronize()

        return statistics.median([timed(batch)[0] for _ in range(12)][3:]) / repeats

    def bias_gelu(x, bias):
        h = x + bias
        return 0.5 * h * (1 + cupy.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))

    source, copy = cupy.ones((2, int(rows), int(columns)), "float32")
    one_pass = seconds(copy.data.copy_from_device_async, (source.data, source.nbytes), 20) / 2
    figures = {"card": cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()}
    for name, given in arguments(int(rows), int(columns)).items():
        function, there = kc.jit(REFERENCE[name]), placed(given)
        np.testing.assert_allclose(function(*there).get(), REFERENCE[name](*given), rtol=1e-4, atol=1e-5)
        figures[f"{name} seconds"] = seconds(function, there, 20)
        # Adam reads four arrays and writes three. The others read one and write one.
        figures[name] = one_pass * (7 if name == "adam" else 2) / figures[f"{name} seconds"]
    small = placed(arguments(2, 8)["bias_gelu"])
    for who, function in (("kernelcache", kc.jit(REFERENCE["bias_gelu"])), ("cupy.fuse", cupy.fuse(bias_gelu))):
        figures[who] = seconds(function, small, 2000)
    return figures


if __name__ == "__main__":
    # As root, earlier releases import everything at once, which would flatter a comparison with them.
    os.geteuid = lambda: 1000
    figures = globals()[sys.argv[1]](*sys.argv[2:])
    if package := os.environ.get("BENCH_PACKAGE"):
        assert Path(sys.modules["kernelcache"].__file__).parent == Path(package), "another copy was measured"
    print(json.dumps(figures))

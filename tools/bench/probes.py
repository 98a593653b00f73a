"""One measurement in a new process: `probes.py NAME ARGUMENT...` prints its figures as JSON. Times are in seconds."""

import contextlib
import gc
import importlib
import json
import os
import statistics
import sys
import time
import tracemalloc
from pathlib import Path

FOLDER = Path(os.environ["BENCH_FOLDER"])
TARGET = "sm_90"


def timed(call):
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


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


def cpu_start(who, early=""):
    """With `early`, the modules that a first call would import by itself are imported before the clock too."""
    from peers import PEERS

    peer, late = PEERS[who](), FOLDER / f"{who}.imports"
    for module in late.read_text().split() if early else ():
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    cases, imported = prepared(peer, 64, 256), set(sys.modules)
    seconds, results = timed(lambda: [peer.finished(name, peer.function(name), given)() for name, given, _ in cases])
    if not early:
        late.write_text(" ".join(name for name in sys.modules if name not in imported))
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


def memory_copy(rows, columns):
    import numpy as np

    source, copy = np.ones((2, int(rows), int(columns)), np.float32)
    return {"seconds": statistics.median(timed(lambda: np.copyto(copy, source))[0] for _ in range(15))}


def cuda_start(who):
    """The peers do not trace, so they are handed the source that kernelcache generates."""
    if who == "kernelcache":
        from peers import REFERENCE, arguments

        import kernelcache as kc

        def cubins():
            entries = {name: kc.jit(REFERENCE[name]).compile(*given[name], target=TARGET).entries[0] for name in given}
            return [entry.binary for entry in entries.values()], entries

        given = arguments(64, 256)
        gc.collect()
        seconds, (binaries, entries) = timed(cubins)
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
    numpy_seconds, np = timed(lambda: importlib.import_module("numpy"))
    x = np.ones((64, 256), np.float32)

    def softmax(x):
        exps = np.exp(x - x.max(-1, keepdims=True))
        return exps / exps.sum(-1, keepdims=True)

    seconds, result = timed(lambda: importlib.import_module("kernelcache").jit(softmax)(x))
    np.testing.assert_allclose(result, softmax(x), rtol=1e-5)
    return {"kernelcache": seconds, "NumPy": numpy_seconds}


def planning(nodes):
    """A deep chain with reductions along it, and a sum of all its steps, so that it is wide too."""
    import numpy as np

    import kernelcache as kc
    from kernelcache.jitting.planning.plan import make_plan
    from kernelcache.jitting.tracing.trace import trace

    def layers(x, w):
        steps = []
        for _ in range(int(nodes) // 7):
            x = np.tanh(x * w + 0.5)
            steps.append(x := x - x.max(-1, keepdims=True))
        return x, sum(steps[1:], steps[0])

    def plan():
        graph = trace(layers, (kc.Spec((8, 16), "float32"), kc.Spec(16, "float32")), {}, "xw").graph
        return len(graph.nodes), make_plan(graph, [None, None])

    plan()
    gc.collect()
    seconds, (count, _) = timed(plan)
    tracemalloc.start()
    plan()
    return {"seconds": seconds, "bytes": tracemalloc.get_traced_memory()[1], "nodes": count}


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
    from kernelcache.compilers.gpu import current_gpu

    try:
        current_gpu()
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
        # Adam reads four arrays and writes three. The others read one and write one.
        figures[name] = one_pass * (7 if name == "adam" else 2) / seconds(function, there, 20)
    small = placed(arguments(2, 8)["bias_gelu"])
    for who, function in (("kernelcache", kc.jit(REFERENCE["bias_gelu"])), ("cupy.fuse", cupy.fuse(bias_gelu))):
        figures[who] = seconds(function, small, 2000)
    return figures


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

"""What `kernelcache demo` runs in each of its processes. It prints one line of JSON."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kernelcache.cache.cache import Cache
from kernelcache.errors import CacheMissError, CompileError, DeviceError
from kernelcache.events.counters import stats
from kernelcache.jitting.devices.cuda import CudaDevice, current_device
from kernelcache.jitting.jitted import jit

_STAND_IN_TARGET = "sm_90"


def bias_gelu(x: Any, bias: Any) -> Any:
    """Adds a bias, and applies GELU."""
    h = x + bias
    return 0.5 * h * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h**3)))


def softmax(x: Any) -> Any:
    """Takes the softmax of each row."""
    exps = np.exp(x - x.max(-1, keepdims=True))
    return exps / exps.sum(-1, keepdims=True)


def layernorm(x: Any, gain: Any, bias: Any) -> Any:
    """Normalises each row, and scales and shifts it."""
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def adam(p: Any, g: Any, m: Any, v: Any, rate: float, step: int) -> Any:
    """Takes one step of Adam, in place."""
    m[...] = 0.9 * m + 0.1 * g
    v[...] = 0.999 * v + 0.001 * g * g
    p -= rate * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return p


def _workload() -> list[tuple[Callable[..., Any], list[Any]]]:
    x, g, m, v = np.random.default_rng(0).random((4, 64, 256), np.float32)
    return [(bias_gelu, [x, g[0]]), (softmax, [x]), (layernorm, [x, g[0], m[0]]), (adam, [x, g, m, v, 1e-3, 1])]


def _first_call(function: Callable[..., Any], arguments: list[Any], gpu: CudaDevice | None) -> float:
    place = gpu.upload if gpu else np.copy
    ours, numpys = (
        [copy(each) if isinstance(each, np.ndarray) else each for each in arguments] for copy in (place, np.copy)
    )
    started = time.perf_counter()
    result = jit(function)(*ours)
    result = result.get() if gpu else result
    seconds = time.perf_counter() - started
    np.testing.assert_allclose(result, function(*numpys), rtol=1e-4, atol=1e-5)
    return seconds


def _compile_only(function: Callable[..., Any], arguments: list[Any], gpu: CudaDevice | None) -> float:
    started = time.perf_counter()
    jit(function).compile(*arguments, target=_STAND_IN_TARGET)
    return time.perf_counter() - started


def _explained_miss(target: str) -> str:
    """Asks for softmax in another dtype. Strict mode explains the miss, and spares the demo a compile."""
    try:
        jit(softmax, cache=Cache(strict=True)).compile(np.ones((64, 256), np.float64), target=target)
    except CacheMissError as miss:
        return str(miss).partition("\nSearched:")[0]
    return ""


def main() -> None:
    """Times each function, and prints the result as JSON."""
    rows: list[dict[str, Any]] = []
    notes = []
    try:
        gpu: CudaDevice | None = current_device()
    except DeviceError as error:
        gpu = None
        notes.append(f"Nothing ran on a GPU: {str(error).partition('. To compile')[0]}.")
    parts = [(gpu.target if gpu else "cpu", "first call", _first_call)]
    if gpu is None:
        parts.append((_STAND_IN_TARGET, "compile only", _compile_only))
    for target, what, measure in parts:
        try:
            for function, arguments in _workload():
                seconds = measure(function, arguments, gpu)
                rows.append({"name": function.__name__, "target": target, "what": what, "seconds": seconds})
            if measure is _first_call:
                notes.insert(0, f"The results on {target} match NumPy's.")
        except CompileError as error:
            notes.append(f"Skipped {target}: {error}.")
    counts = stats()._asdict()
    miss = _explained_miss(rows[-1]["target"]) if rows and "--miss" in sys.argv else ""
    print(json.dumps({"rows": rows, "notes": notes, "stats": counts, "miss": miss}))


if __name__ == "__main__":
    main()

"""Real RawModules from cupyx.scipy, and CuPy's compile path made to run with no GPU.

The benchmark and the tests both use it. Only the architecture query and the loading of a cubin are replaced.
"""

import contextlib
import importlib
import sys
import types

import cupy
from cupy.cuda import compiler

ARCHITECTURE = "90"


def driver_error(status):
    """The constructor would ask the driver for the wording."""
    error = cupy.cuda.driver.CUDADriverError.__new__(cupy.cuda.driver.CUDADriverError, f"status {status}")
    error.status = status
    return error


class Loaded(cupy.cuda.function.Module):
    def load(self, cubin):
        if not cubin.startswith(b"\x7fELF"):
            raise driver_error(200)
        self.cubin = cubin


def stand_ins():
    """What to set on `cupy.cuda.compiler`."""
    return {
        "function": types.SimpleNamespace(Module=Loaded),
        "device": types.SimpleNamespace(Device=lambda: types.SimpleNamespace(compute_capability=ARCHITECTURE)),
        "_get_arch": lambda: ARCHITECTURE,
        "_get_arch_for_options_for_nvrtc": lambda arch=None: (f"-arch=sm_{arch or ARCHITECTURE}", "cubin"),
    }


def replace_the_gpu():
    vars(compiler).update(stand_ins())


def raw_modules():
    for package in ("interpolate", "signal", "spatial"):
        # Two of them stop at cuBLAS where that is not installed, after they have made most of their modules.
        with contextlib.suppress(ImportError):
            importlib.import_module(f"cupyx.scipy.{package}")
    return {
        f"{module_name.rpartition('.')[2]}.{name}": value
        for module_name, module in sorted(sys.modules.items())
        if module_name.startswith("cupyx.scipy")
        for name, value in vars(module).items()
        if isinstance(value, cupy.RawModule)
    }


def compile_source(source, options=(), name_expressions=None, *, headers=False, **more):
    """The call that RawModule, RawKernel and, with `headers`, every ufunc and reduction ends in."""
    return cupy._core.core.compile_with_cache(
        source, tuple(options), prepend_cupy_headers=headers, name_expressions=name_expressions, **more
    )


def compile_module(module):
    return compile_source(module.code, module.options, module.name_expressions)

"""Builds the stand-in GPU from `native/`, with the C compiler and the headers that torch's own wheels bring."""

import os
import shlex
import sys
from pathlib import Path

from kernelcache.cache.adapter import Adapter
from kernelcache.compilers.cc import compiler, toolchain
from kernelcache.entries.key import Key, digest
from kernelcache.errors import CompileError
from kernelcache.integrations.stand_in.calls import remaining_calls
from kernelcache.support.gpu_profile import DRIVER

ORIGIN = "stand-in"
NVML = "libnvidia-ml.so.1"
_NATIVE = Path(__file__).with_name("native")
_PARTS = ("counting.c", "device.c", "memory.c", "streams.c", "kernels.c", "cute.c", "libraries.c", "nccl.c")
_HEADERS = ("cuda.h", "cuda_runtime_api.h", "crt/host_defines.h", "cublas_v2.h", "cudnn.h", "cufftXt.h", "nccl.h")
# The last binds the stand-in's calls of its own functions, whatever else the process has loaded.
_OPTIONS = ("-std=gnu11", "-O1", "-w", "-fPIC", "-shared", "-pthread", "-Wl,-Bsymbolic")


def build_in(folder: Path) -> None:
    """Fills a new folder with the two libraries, and with an nvidia-smi. Raises CompileError."""
    adapter = Adapter(ORIGIN)
    cc = toolchain.find(adapter.cache.folder)
    main = "".join(f'#include "{name}"\n' for name in _PARTS)
    source = compiler.preprocess(cc.command, main, [f"-I{each}" for each in (_NATIVE, *_header_folders())])
    sources = {DRIVER: "".join([source, *remaining_calls(source)]).encode(), NVML: (_NATIVE / "nvml.c").read_bytes()}
    folder.mkdir()
    for name, text in sources.items():
        options = (*_OPTIONS, f"-Wl,-soname,{name},--no-as-needed", "-ldl")
        parts = {"source": digest(text), "options": " ".join(options), "machine": os.uname().machine}
        library = adapter.run(
            name,
            key=Key(parts | {"compiler": cc.identity}),
            build=lambda: compiler.compile_library(cc.command, text, options).binary,  # noqa: B023
            save=bytes,
            load=lambda entry: entry.binary,
            required=False,
        )
        (folder / name).write_bytes(library)
    # For `-lcuda`.
    (folder / "libcuda.so").symlink_to(DRIVER)
    command = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("nvidia_smi.py"))])
    (folder / "nvidia-smi").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "nvidia-smi").chmod(0o755)


def _header_folders() -> list[Path]:
    """Lists those of NVIDIA's wheels, and then Triton's, which has the crt/ that the runtime's wheel lacks."""
    places = [Path(each) for each in sys.path]
    folders = [folder for place in places for folder in sorted(place.glob("nvidia/*/include"))]
    folders += [folder for place in places for folder in place.glob("triton/backends/nvidia/include")]
    for header in _HEADERS:
        if not any((folder / header).is_file() for folder in folders):
            raise CompileError(f"no wheel here has {header}; install torch from PyPI, with its dependencies")
    return folders

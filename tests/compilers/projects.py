"""Small CUDA projects whose kernel shows which header it was compiled with."""

import struct
from pathlib import Path

import pytest

import kernelcache as kc
from kernelcache.compilers.nvrtc import time_trace
from kernelcache.headers import installed

KERNEL = 'extern "C" __global__ void kc_k(int* p) { *p = VALUE; }\n'
TEMPLATE = "template <typename T> __global__ void scale(T* p) { *p *= 2; }\n"
COMPUTED = "#define NAME(stem) <stem.h>\n#include NAME(v)\n"
BASE = 0x5EED0000


@pytest.fixture(autouse=True)
def project(folder, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(path)


def defines(value):
    return f"#define VALUE {BASE + value}\n"


def build(source, *options, **more):
    return kc.compile_cuda(source, options=options, **{"target": "sm_90"} | more)


def value_of(entry):
    """Read out of the machine code, where the constant stands as an operand."""
    (value,) = (value for value in range(1, 10) if struct.pack("<I", BASE + value) in entry.binary)
    return value


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A small installed tree, as a wheel leaves it. Calling it acts as a new process would."""
    root = tmp_path / "site/nvidia/cu13/include"
    for name in ("cuda_runtime_api.h", "vector_types.h"):
        write(root / name, "")
    write(root / "cuda_fp16.h", '#if __has_include(<shim.h>)\n#include <shim.h>\n#else\n#include "inner.h"\n#endif\n')
    write(root / "inner.h", defines(1))

    def restart():
        monkeypatch.setattr(installed, "_identities", {})
        installed.wants.cache_clear()
        return root

    return restart


@pytest.fixture(params=["by its list", "by whole folders"])
def either_way(request, monkeypatch):
    """The second is how an NVRTC before 12.9 is used."""
    if request.param == "by whole folders":
        monkeypatch.setattr(time_trace, "can_list_headers", lambda nvrtc: False)

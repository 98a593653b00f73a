"""What the adapter asks of torch: its version, its switches, and the machine as torch sees it."""

import os
import sys
from contextlib import suppress
from functools import cache, reduce
from pathlib import Path
from typing import Any

import torch

from kernelcache.cache.adapter import Adapter
from kernelcache.compilers.cc.levels import cpu_flags
from kernelcache.entries.key import digest
from kernelcache.support.imports import import_now
from kernelcache.support.job_signals import passed_on

ADAPTER = Adapter("inductor")
TOOLCHAIN = f"torch {torch.__version__}"

_TASKS = "torch._inductor.runtime.compile_tasks"
# How the CPU flags begin that Inductor's code generation can depend on.
_VECTOR_FLAGS = ("avx", "amx", "fma", "f16c", "asimd", "sve", "sme", "bf16", "i8mm", "vx")


def setting(path: str) -> Any:
    """Returns a value by its path under `torch`, or None if this version lacks it."""
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


def is_caching_disabled() -> bool:
    """Whether the user has turned all of torch's caches off."""
    return bool(setting("_inductor.config.force_disable_caches"))


def is_compiled_here() -> bool:
    """Whether Inductor generates a graph's code in this process, and before it returns."""
    module = sys.modules["torch._inductor.compile_fx"]
    return module.fx_compile_mode.name == "NORMAL" and not (module.fx_compile_async or module.fx_compile_progressive)


def folder() -> str:
    """Returns the path of Inductor's folder."""
    return str(torch._inductor.runtime.cache_dir_utils.cache_dir())


@cache
def cpu_features() -> str:
    """Names the instruction set that torch uses, and the CPU's vector extensions. It starts no compiler."""
    flags = sorted(flag for flag in cpu_flags() if flag.startswith(_VECTOR_FLAGS))
    return "\n".join([f"{os.uname().machine} {torch.backends.cpu.get_cpu_capability()}", *flags])


def vector_isa() -> str:
    """Names the instruction set that Inductor writes C++ for. It also depends on what the compiler can build."""
    chosen = torch._inductor.cpu_vec_isa.pick_vec_isa()
    return f"{chosen} {chosen.build_arch_flags()}".strip()


def thread_count() -> str:
    """Returns the number of threads that is written into C++ kernels."""
    if setting("_inductor.config.cpp.dynamic_threads"):
        return "any"
    return str(torch._inductor.utils.parallel_num_threads())


def prepare_for_the_gpu() -> None:
    """Does before a graph's lookup what torch would do only in some processes, and later."""
    if torch.cuda.is_initialized():
        # Some builds have a ptxas of their own. The workers always use it, and this process once it has compiled a
        # kernel itself. Triton remembers the version that it saw first, so that order would get into every key.
        getattr(sys.modules[_TASKS], "_set_triton_ptxas_path", bool)()
        # That leaves the name for the workers, also where torch's cache of graphs is off.
        gpu_model()


def triton_build() -> str:
    """Names what decides a Triton kernel and is not in torch's key: ptxas, its options and Triton's settings.

    Raises Uncacheable if they cannot be known.
    """
    # Torch does that at its first compile, which a warm process never gets to.
    getattr(sys.modules[_TASKS], "_set_triton_libdevice_path", bool)()
    settings = import_now("kernelcache.integrations.triton.switches").compiler_conditions()
    return "\n".join([torch.utils._triton.triton_backend().hash(), *map(": ".join, sorted(settings.items()))])


@passed_on
def device_libraries() -> str:
    """Returns torch's digest of libdevice, or "" if it cannot make one."""
    try:
        return str(torch.utils._triton._extern_libs_key(torch.utils._triton.triton_backend()))
    # As torch does, since Triton raises many things where there is no driver.
    except Exception:
        return ""


def gpu_model() -> str:
    """Names the GPU, or returns "" if there is none or it is not known.

    A compile worker must not start CUDA, so it reads the name that its parent has left in Inductor's folder.
    """
    place = digest(ascii((os.uname().nodename, os.environ.get("CUDA_VISIBLE_DEVICES"))).encode())
    note = Path(folder(), f"kernelcache-gpu-{place.partition(':')[2]}")
    noted = note.read_text() if note.exists() else ""
    workers = sys.modules.get("torch._inductor.compile_worker.utils")
    if workers and not workers.in_toplevel_process():
        return noted
    codecache = torch._inductor.codecache
    model = str(codecache.CacheBase.get_system().get("device", {}).get("name") or "")
    if model != noted:
        with suppress(OSError):
            codecache.write_atomic(str(note), model)
    return model

"""Names a library in a run's report as "not covered", once it compiles something that the cache does not see."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kernelcache.cache.cache import join_run
from kernelcache.integrations.startup import sitecustomize as hook
from kernelcache.support.job_signals import passed_on

# For each library, the functions of which one runs when it compiles, as "module:name". Its own cache's hits may count.
_COMPILING = {
    "cuda.core": ("cuda.core:ProgramOptions.__post_init__",),
    "cuda.tile": ("cuda.tile._compile:compile_cubin",),
    "numba": (
        "numba.core.compiler:CompilerBase.compile_extra",
        "numba.cuda.core.compiler:CompilerBase.compile_extra",
    ),
    "pycuda": ("pycuda.compiler:compile_plain",),
    "pykeops": ("keopscore.binders.LinkCompile:LinkCompile.write_code",),
    "pyopencl": ("pyopencl:Program.build", "pyopencl:Program.compile"),
    "taichi": ("taichi.lang.kernel_impl:Kernel.materialize",),
    "tensorflow": ("tensorflow.python.eager.polymorphic_function.polymorphic_function:Function._initialize",),
    "tensorrt": ("tensorrt:Builder.build_serialized_network",),
    "torch_xla": ("torch_xla:_XLAC._xla_step_marker",),
    "tvm": ("tvm:build", "tvm:compile", "tvm.relax:build"),
    # These have adapters, which may be turned off or not work.
    "cupy": ("cupy.cuda.compiler:_NVRTCProgram.compile",),
    "cute": ("cutlass.base_dsl.compiler:Compiler.compile",),
    "flashinfer": ("flashinfer.autotuner.autotuner:AutoTuner._profile_single_kernel",),
    "helion": ("helion.autotuner.base_search:BaseSearch.autotune",),
    "inductor": ("torch._inductor.compile_fx:fx_codegen_and_compile",),
    "jax": ("jax._src.compiler:backend_compile_and_load",),
    "tilelang": ("tilelang.jit.kernel:JITKernel._compile_and_create_adapter",),
    "triton": ("triton.compiler.compiler:ASTSource.make_ir",),
    "warp": ("warp._src.build:build_cuda", "warp._src.build:build_cpu"),
    # The first's builds are named as any native build is, and the second compiles through others.
    "cc": (),
    "vllm": (),
}


@functools.cache
def note_when_it_compiles(library: str, why: str) -> None:
    """Has each run that is under way told of a library at its first compile, or now if that cannot be seen."""
    if library not in _COMPILING:
        _note_unknown(library, why)
    for place in _COMPILING.get(library, ()):
        module, _, path = place.partition(":")
        hook.after_import(module, f"uncovered {path}", functools.partial(_watch, library, why, path))


@passed_on
def _watch(library: str, why: str, path: str, module: ModuleType) -> None:
    *owners, name = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, module)
        setattr(owner, name, _noting(library, why, getattr(owner, name)))
    # This runs within the job's import, and a lazy attribute may raise anything.
    except Exception:
        _note_unknown(library, why)


def _noting(library: str, why: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    def note_once() -> None:
        join_run()
        hook.note_not_covered(library, why)

    @functools.wraps(original)
    def noting(*arguments: Any, **options: Any) -> Any:
        note_once()
        return original(*arguments, **options)

    return noting


def _note_unknown(library: str, why: str) -> None:
    hook.note_not_covered(library, f"{why}; it was imported, and whether it compiled is unknown")

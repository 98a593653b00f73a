"""The start-up hook: runs a library's adapter when, and only if, this process imports the library.

Every Python 3 that the command starts runs this, whatever its version or environment, so it imports nothing
that is not already loaded and uses no recent syntax.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The libraries that have adapters, with commas between them. Reading entry points here would slow every start.
WATCHED_VARIABLE = "_KERNELCACHE_WATCHED"
# The modules whose import runs each built-in adapter. The list is here for a child that was given only PYTHONPATH.
BUILT_IN = {
    "cupy": ("cupy",),
    "triton": ("triton",),
    "inductor": (
        "torch._inductor.codecache",
        "torch._functorch._aot_autograd.autograd_cache",
        "torch._inductor.compile_fx",
        "torch._dynamo.convert_frame",
    ),
    "jax": ("jax",),
    "warp": ("warp",),
    "cute": ("cutlass.base_dsl.compiler",),
    "tilelang": ("tilelang",),
    "helion": ("helion",),
    "flashinfer": ("flashinfer.autotuner.autotuner",),
    "cc": (
        "torch.utils.cpp_extension",
        "flashinfer.jit.core",
        "deep_gemm",
        "cupy.cuda.compiler",
        "tvm_ffi.cpp.extension",
        "sglang.kernels.jit.utils.compile.ninja",
    ),
}
# Libraries that compile and have no adapter here. A run's report names those that its job imported.
# It names cuda.core only if the program did not ask for that adapter.
UNCOVERED = "numba,tensorflow,torch_xla,tvm,taichi,pycuda,pyopencl,pykeops,tensorrt,mlx,cuda.core"
# The folders of the runs that are under way, separated as in PATH.
_RUN_VARIABLE = "_KERNELCACHE_RUNS"
# Set by `prewarm`. A process that has it loads the stand-in GPU just before torch.
REHEARSAL_VARIABLE = "_KERNELCACHE_STAND_IN_REQUEST"
# The modules that a rehearsal changes, whichever adapters are at work.
_REHEARSED = (
    "torch",
    "torch.compiler._cache",
    "torch.cuda.tunable",
    "torch._inductor.runtime.cache_dir_utils",
    "torch._inductor.remote_cache",
    "triton.knobs",
)
# No library is noted in a longer journal.
_MAX_JOURNAL_BYTES = 64 << 20


def watch(names: "list[str]") -> None:
    """Runs each library's adapter once: now if the library is imported, and otherwise after its import."""
    finder = _finder()
    for name in names:
        if name not in finder.kernelcache_names:
            finder.kernelcache_names.add(name)
            if sys.modules.get(name) is not None:
                _activate(name, sys.modules[name])


def _finder() -> "Any":
    # This file is loaded under two names if a program under `kernelcache run` calls `install`.
    finder: Any = next((each for each in sys.meta_path if hasattr(each, "kernelcache_names")), None)
    if finder is None:
        finder = _AfterImport()
        sys.meta_path.insert(0, finder)
    return finder


class _AfterImport:
    """A finder that finds nothing itself, and wraps the loaders of the libraries that it awaits."""

    def __init__(self) -> None:
        self.kernelcache_names: set[str] = set()
        # Another hook of this kind, which it asks, asks it in turn.
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Returns the other finders' spec for an awaited library, and None for any other."""
        if name not in self.kernelcache_names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.origin is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, name)
        return spec


class _Loader:
    """Stands for a library's loader until the library has run."""

    def __init__(self, loader: "Any", name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        """Runs the library, and then its adapter."""
        module.__loader__ = module.__spec__.loader = self._loader
        if self._name == "torch" and REHEARSAL_VARIABLE in os.environ:
            _plug_in(os.path.dirname(module.__spec__.origin))
        self._loader.exec_module(module)
        _activate(self._name, sys.modules.get(self._name, module))


def _plug_in(torch_folder: str) -> None:
    try:
        from kernelcache.integrations.stand_in import plugging
    except Exception as error:
        sys.stderr.write(f"kernelcache: torch has no stand-in GPU in {sys.executable}: {error!r}\n")
    else:
        plugging.plug_in(torch_folder)


def _activate(name: str, library: "Any") -> None:
    if name in _REHEARSED:
        # Where that module is not loaded, there is no stand-in GPU.
        plugging = sys.modules.get("kernelcache.integrations.stand_in.plugging")
        if plugging:
            plugging.after_import(library)
        return
    if name in UNCOVERED.split(",") and name not in os.environ.get(WATCHED_VARIABLE, "").split(","):
        return _note_not_covered(name, "there is no adapter for it")
    try:
        from kernelcache.integrations import registry

        name, why_not = registry.activate(name, library)
    except Exception as error:
        sys.stderr.write(f"kernelcache: {name} keeps its own cache in {sys.executable}: {error!r}\n")
        name, why_not = name.partition(".")[0], "a Python of the job cannot import kernelcache"
    if why_not:
        _note_not_covered(name, why_not)


def _note_not_covered(name: str, why: str) -> None:
    """Adds a line to each run's journal, as kernelcache/events/journal.py would."""
    import json

    line = json.dumps({"kind": "uncovered", "name": name, "why": " ".join(why.split())[:300]})
    for folder in filter(None, os.environ.get(_RUN_VARIABLE, "").split(os.pathsep)):
        # Importing contextlib would slow every start.
        try:
            with open(os.path.join(folder, "journal"), "ab", buffering=0) as file:
                if file.tell() < _MAX_JOURNAL_BYTES:
                    file.write(f"{line}\n".encode())
        except OSError:
            continue


def _run_the_next_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    places = [at for at, each in enumerate(sys.path) if os.path.abspath(each) == here]
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        # Some libraries make their workers' PYTHONPATH from sys.path.
        sys.path.insert(places[0] if places else 0, here)


if __name__ == "sitecustomize":
    watch(os.environ.get(WATCHED_VARIABLE, ",".join(map(",".join, BUILT_IN.values()))).split(","))
    if _RUN_VARIABLE in os.environ:
        watch(UNCOVERED.split(","))
    if REHEARSAL_VARIABLE in os.environ:
        watch(list(_REHEARSED))
    _run_the_next_sitecustomize()

"""The start-up hook: runs a library's adapter when, and only if, this process imports the library.

Every Python 3 that the command starts runs this, whatever its version or environment, so it imports nothing
that is not already loaded and uses no recent syntax. A Python that has kernelcache installed also gets here through
`integrations/early`, whatever its PYTHONPATH. The file may so be loaded under several names, and keeps its state in
one finder.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any

# The libraries that have adapters, with commas between them. Reading entry points here would slow every start.
WATCHED_VARIABLE = "_KERNELCACHE_WATCHED"
ENTRY_POINT_GROUP = "kernelcache.adapters"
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
    "vllm": ("vllm.compilation.decorators", "vllm.compilation.backends"),
    "cc": (
        "torch.utils.cpp_extension",
        "flashinfer.jit.core",
        "deep_gemm",
        "cupy.cuda.compiler",
        "tvm_ffi.cpp.extension",
        "sglang.kernels.jit.utils.compile.ninja",
    ),
}
# Libraries that have no adapter here, or for cuda.core one that a program must ask for.
UNCOVERED = "cuda.core,cuda.tile,numba,pycuda,pykeops,pyopencl,taichi,tensorflow,tensorrt,torch_xla,tvm"
# A command that starts a native build has one of these in its program's name.
_BUILDERS = ("cc", "++", "clang", "ninja")
# The folders of the runs that are under way, separated as in PATH.
RUN_VARIABLE = "_KERNELCACHE_RUNS"
# Tells a run's watcher what only Ray's own library knows: the job, its cluster, and the function that is running.
RAY_VARIABLE = "_KERNELCACHE_RAY_JOB"
# Set by `prewarm`. A process that has it loads the stand-in GPU just before torch.
REHEARSAL_VARIABLE = "_KERNELCACHE_STAND_IN_REQUEST"
# The modules that a rehearsal changes, whichever adapters are at work.
_REHEARSED = (
    "cuda.bindings.runtime",
    "torch",
    "torch.compiler._cache",
    "torch.cuda.tunable",
    "torch._inductor.runtime.cache_dir_utils",
    "torch._inductor.remote_cache",
    "triton.knobs",
    "vllm.envs",
    "vllm.compilation.backends",
)
# No library is noted in a longer journal.
_MAX_JOURNAL_BYTES = 64 << 20


def turn_on(more: "Iterable[str]" = (), has_run: bool = False) -> None:
    """Awaits the libraries that have adapters, and `more`. `has_run` says that KERNELCACHE_AUTO may start a run."""
    watch([*os.environ.get(WATCHED_VARIABLE, ",".join(map(",".join, BUILT_IN.values()))).split(","), *more])
    if has_run or RUN_VARIABLE in os.environ:
        _after_each(UNCOVERED.split(","), _watch_uncovered)
        _after_each(["subprocess"], _watch_native_builds)
    if REHEARSAL_VARIABLE in os.environ:
        _after_each(_REHEARSED, _rehearse)


def allows(words: "Sequence[str]", name: str) -> bool:
    """Whether the words of KERNELCACHE_ADAPTERS allow an adapter."""
    if "none" in words or f"-{name}" in words:
        return False
    chosen = [word for word in words if not word.startswith("-")]
    return name in chosen or ("-all" not in words and (not chosen or "all" in chosen))


def _raise_if_the_jobs_own(error: BaseException) -> None:
    """Raises an exception again if a signal handler of the job raised it, as a timeout does.

    It stands in for `support.job_signals`, since the step that was cut short may be the import of kernelcache.
    """
    import _signal  # type: ignore[import-not-found]

    codes = set()
    for handler in filter(callable, map(_signal.getsignal, range(1, _signal.NSIG))):
        # It may be a partial, or an object with a __call__.
        function = getattr(handler, "func", handler)
        codes |= {getattr(each, "__code__", None) for each in (function, type(function).__call__)}
    trace = error.__traceback__
    while trace:
        frame, code = trace.tb_frame, trace.tb_frame.f_code
        # A handler may have removed itself. It is then known by its arguments: a number and a frame.
        last_two = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount][-2:]]
        if code in codes or (len(last_two) == 2 and isinstance(last_two[0], int) and type(last_two[1]) is type(frame)):
            raise error
        trace = trace.tb_next


def watch(names: "list[str]") -> None:
    """Runs each library's adapter once: now if the library is imported, and otherwise after its import."""
    _after_each(names, _activate)


def _after_each(names: "Iterable[str]", step: "Callable[[str, Any], None]") -> None:
    for name in names:
        after_import(name, step.__name__, lambda module, name=name: step(name, module))


def after_import(name: str, purpose: str, step: "Callable[..., None]") -> None:
    """Calls `step` with a module, now or after its import. A second step for the same purpose is dropped."""
    steps = _finder().kernelcache_steps.setdefault(name, {})
    if purpose not in steps:
        steps[purpose] = step
        if sys.modules.get(name) is not None:
            step(sys.modules[name])


def _finder() -> "Any":
    finder: Any = next((each for each in sys.meta_path if hasattr(each, "kernelcache_steps")), None)
    if finder is None:
        finder = _AfterImport()
        sys.meta_path.insert(0, finder)
    return finder


class _AfterImport:
    """A finder that finds nothing itself, and wraps the loaders of the libraries that it awaits."""

    def __init__(self) -> None:
        # What follows the import of each awaited module, by its purpose.
        self.kernelcache_steps: dict[str, dict[str, Callable[..., None]]] = {}
        # Another hook of this kind, which it asks, asks it in turn.
        self._finding: set[str] = set()
        # Under KERNELCACHE_AUTO: the folder of the run that this process has joined, and the notes that wait for one.
        self.auto_run = ""
        self.notes: set[str] = set()

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Returns the other finders' spec for an awaited library, and None for any other."""
        if name not in self.kernelcache_steps or name in self._finding:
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
        """Runs the library, and then the steps that await it."""
        module.__loader__ = module.__spec__.loader = self._loader
        if self._name == "torch" and REHEARSAL_VARIABLE in os.environ:
            _plug_in(os.path.dirname(module.__spec__.origin))
        self._loader.exec_module(module)
        for step in list(_finder().kernelcache_steps.get(self._name, {}).values()):
            step(sys.modules.get(self._name, module))


def _plug_in(torch_folder: str) -> None:
    try:
        from kernelcache.integrations.stand_in import plugging
    except Exception as error:
        _raise_if_the_jobs_own(error)
        sys.stderr.write(f"kernelcache: torch has no stand-in GPU in {sys.executable}: {error!r}\n")
    else:
        plugging.plug_in(torch_folder)


def _rehearse(_: str, module: "Any") -> None:
    # Where that module is not loaded, there is no stand-in GPU.
    plugging = sys.modules.get("kernelcache.integrations.stand_in.plugging")
    if plugging:
        plugging.after_import(module)


def _activate(name: str, library: "Any") -> None:
    try:
        from kernelcache.integrations import registry

        if _may_join_a_run():
            registry.pin_config_in(os.environ)
        name, why_not = registry.activate(name, library)
    except Exception as error:
        _raise_if_the_jobs_own(error)
        sys.stderr.write(f"kernelcache: {name} keeps its own cache in {sys.executable}: {error!r}\n")
        name, why_not = name.partition(".")[0], "a Python of the job cannot import kernelcache"
    if why_not and (RUN_VARIABLE in os.environ or _may_join_a_run()):
        _note_when_it_compiles(name, why_not)


def _may_join_a_run() -> bool:
    return "_kernelcache_early.integrations.early.member" in sys.modules


def _watch_uncovered(name: str, _: "Any") -> None:
    # Another package may have brought an adapter.
    if _activate.__name__ not in _finder().kernelcache_steps[name]:
        _note_when_it_compiles(name, "there is no adapter for it")


def _note_when_it_compiles(name: str, why: str) -> None:
    try:
        from kernelcache.integrations import uncovered

        uncovered.note_when_it_compiles(name, why)
    except Exception as error:
        _raise_if_the_jobs_own(error)
        note_not_covered(name, why + "; it was imported, and whether it compiled is unknown")


def _watch_native_builds(_: str, subprocess: "Any") -> None:
    import functools

    original = subprocess.Popen.__init__

    @functools.wraps(original)
    def start(process: "Any", *arguments: "Any", **options: "Any") -> None:
        # Popen must be the one to refuse a bad command, and nothing that we only report may fail the job.
        try:
            command = arguments[0] if arguments else options["args"]
            program = os.path.basename(command.split()[0] if isinstance(command, str) else os.fsdecode(command[0]))
            if any(word in program for word in _BUILDERS):
                from kernelcache.integrations import native_builds

                native_builds.see(process, command, options.get("cwd"))
        except Exception as error:
            _raise_if_the_jobs_own(error)
        original(process, *arguments, **options)

    subprocess.Popen.__init__ = start


def note_not_covered(name: str, why: str) -> None:
    """Adds a line to each run's journal, as kernelcache/events/journal.py would."""
    import json

    line = json.dumps({"kind": "uncovered", "name": name, "why": " ".join(why.split())[:300]})
    folders = os.environ.get(RUN_VARIABLE) or _finder().auto_run
    if folders:
        _write_note(line, folders)
    elif _may_join_a_run():
        _finder().notes.add(line)


def write_notes_to(folder: str) -> None:
    """Gives the notes so far, and all later ones, to the run of KERNELCACHE_AUTO that this process has joined."""
    finder = _finder()
    finder.auto_run = folder
    while finder.notes:
        _write_note(finder.notes.pop(), folder)


def _write_note(line: str, folders: str) -> None:
    for folder in filter(None, folders.split(os.pathsep)):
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
    turn_on()
    _run_the_next_sitecustomize()

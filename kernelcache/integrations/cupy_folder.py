"""Decides when CuPy's own cache folder may serve a compile that is left to CuPy. Its key has no header's content."""

import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from kernelcache.cache.adapter import Adapter
from kernelcache.headers.installed import installed_trees

_READS_A_FILE = re.compile(r"(?:#|%:)(?:\s|/\*.*?\*/)*(?:include|import|embed)|__has_include|incbin", re.DOTALL | re.I)
# A header's name that can only be found below a folder of the include path.
_PLAIN_INCLUDE = re.compile(r"""[ \t(]*[<"](\w[\w.+-]*/)*\w[\w.+-]*[>"]""")
# The options that name no file: definitions, and those that choose a language, a target or a kind of code.
_PLAIN_OPTION = re.compile(
    r"-[DU]\w+(=[^/]*)?|-O\d|-[Ggw]|--?(std|arch|gpu-architecture|rdc|relocatable-device-code|dc|device-[\w-]+|dlto|ftz"
    r"|fmad|prec-\w+|use_fast_math|maxrregcount|lineinfo|generate-line-info|default-device|expt-[\w-]+)(=[\w+]+)?"
)
# Whether this thread's compile must not be served from CuPy's own folder.
_skips_folder = ContextVar("skips_folder", default=False)


def install(cupy: Any) -> None:
    """Makes CuPy's folder one that can be passed over. Before 14.1 a compile is given another folder instead."""
    backend = getattr(cupy.cuda.compiler, "_DiskKernelCacheBackend", None)
    if backend and not hasattr(backend.load, "__wrapped__"):
        Adapter("cupy").wrap((backend, "load", _load_from_folder), library=f"CuPy {cupy.__version__}")


def compile_by_cupy(compiler: Any, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Has CuPy make a module. Its folder is not read if the module may depend on a file that its key leaves out."""
    try:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        # Behind kernelcache-cc, nvcc's builds are proven and shared.
        is_wired = call.arguments["backend"] == "nvcc" and hasattr(compiler._run_cc, "__wrapped__")
        may_read = not is_wired and _reads_only_installed_headers(call.arguments["source"], call.arguments["options"])
    # CuPy will refuse these arguments in its own words.
    except (TypeError, AttributeError):
        may_read = True
    if may_read or call.arguments.get("cache_dir"):
        return original(*args, **kwargs)
    if "cache_dir" in call.arguments:
        with tempfile.TemporaryDirectory() as call.arguments["cache_dir"]:
            return original(*call.args, **call.kwargs)
    token = _skips_folder.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _skips_folder.reset(token)


def _load_from_folder(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return None if _skips_folder.get() else original(*arguments, **options)


def _reads_only_installed_headers(source: str, options: Iterable[str]) -> bool:
    """Whether a compile can reach no header but CuPy's, the toolkit's and the system's, which come with versions."""
    if any(not _PLAIN_INCLUDE.match(after) for after in _READS_A_FILE.split(source.replace("\\\n", ""))[1:]):
        return False
    installed = ["/usr/include", *(tree.root for kind in ("cupy", "cuda") for tree in installed_trees(kind))]

    def is_harmless(option: str) -> bool:
        if option.startswith("-I"):
            folder = os.path.realpath(option[2:])
            return any(folder == root or folder.startswith(f"{root}/") for root in installed)
        return bool(_PLAIN_OPTION.fullmatch(option))

    return all(map(is_harmless, options))

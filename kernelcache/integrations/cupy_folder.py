"""Decides when CuPy's own cache folder may serve a compile that is left to CuPy. Its key has no header's content."""

import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from kernelcache.cache.adapter import Wrapped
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


def wrappers(compiler: Any) -> list[Wrapped]:
    """Lists what lets CuPy's folder be passed over. Before 14.1 a compile is given another folder instead."""
    backend = getattr(compiler, "_DiskKernelCacheBackend", None)
    return [(backend, "load", _load_from_folder)] if backend else []


def compile_by_cupy(original: Callable[..., Any], call: inspect.BoundArguments, *, is_wired: bool) -> Any:
    """Has CuPy make a module. Its folder is not read if the module may depend on a file that its key leaves out.

    Nor is it if the compile `is_wired` through kernelcache-cc.
    """
    given = call.arguments
    try:
        may_read = not is_wired and _reads_only_installed_headers(given["source"], given["options"])
    # CuPy will refuse these arguments in its own words.
    except (TypeError, AttributeError):
        may_read = True
    if not may_read and "cache_dir" in given and not given["cache_dir"]:
        with tempfile.TemporaryDirectory() as given["cache_dir"]:
            return original(*call.args, **call.kwargs)
    token = _skips_folder.set(not may_read and not given.get("cache_dir"))
    try:
        return original(*call.args, **call.kwargs)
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

"""The values that come from no Python object: random draws, clocks, files and the libraries' switches."""

import contextlib
import ctypes
import datetime
import operator
import os
import pickle
import re
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, FrameType
from typing import Any

from kernelcache.jitting.state.authors import author_of, is_watched

ENTROPY, CLOCK, FILE = "the system's random numbers", "a clock", "a file"
NATIVE = "a result of native code or of another thread"
UNNAMED = "attributes by way of attrgetter, a format string or the like"
TOOL = "a result of a tool for logging or debugging"
# The parts of Python's library whose functions in C read only their arguments, but for those that are named below.
_PURE_MODULES = frozenset(
    {"builtins", "math", "cmath", "_statistics", "_operator", "itertools", "_functools", "_collections", "_heapq"}
    | {"_bisect", "_struct", "array", "_json", "_pickle", "_sre", "_string", "unicodedata", "_codecs", "binascii"}
    | {"zlib", "_hashlib", "_md5", "_sha1", "_sha2", "_sha256", "_sha512", "_abc", "_typing", "_weakref", "_warnings"}
    | {"_contextvars", "_thread", "_stat", "io", "_io", "decimal", "_decimal"}
)
_PURE_IN_SYS = frozenset(
    {"intern", "audit", "exit", "exc_info", "exception", "getsizeof", "getdefaultencoding", "getfilesystemencoding"}
)
# Functions of the operating system that read nothing.
_WRITING = frozenset({"sleep", "fspath", "putenv", "unsetenv", "write", "fsync"})
_SWITCHES = frozenset({"getpid", "getppid", "getcwd", "getuid", "cpu_count", "get_ident"})
_TORCH_SWITCHES = (
    *("is_", "get_default_d", "get_autocast", "get_num_", "get_rank", "get_world_size"),
    *("_get_cublas", "_get_cudnn", "_get_mkldnn", "_get_float32", "_get_deterministic"),
)
_SOURCE_OF_MODULE = {"time": CLOCK, "posix": FILE, "_sqlite3": FILE}
_SOURCE_OF_NAME = {
    **dict.fromkeys(("urandom", "getrandom"), ENTROPY),
    **dict.fromkeys(("input", "fromfile"), FILE),
    **dict.fromkeys(("start_new_thread", "start_joinable_thread"), NATIVE),
}
_CONCURRENT = ("concurrent.", "multiprocessing.", "asyncio.")
_GETTERS = (operator.attrgetter, operator.methodcaller)
_READING_ANY_ATTRIBUTE = (*_GETTERS, pickle.dumps, pickle.dump, pickle.Pickler, str.format, str.format_map)
_SMALL_FILE = 1 << 16


def source_of(function: Any) -> str:
    """Returns ENTROPY, CLOCK, FILE or NATIVE if calling this function reads that, and otherwise ""."""
    if issubclass(type(function), ctypes._CFuncPtr):  # type: ignore[attr-defined]
        return NATIVE
    module = str(function.__module__) if issubclass(type(function), type) else _module_of(function)
    if module.startswith("cupy.random"):
        return ENTROPY
    if not module or type(function).__name__ == "function" or issubclass(type(function), type):
        return ""
    name = function.__name__
    if module in sys.modules and is_watched(author_of(vars(sys.modules[module]))):
        return NATIVE
    if name in _WRITING or is_switch(function) or name.startswith("_"):
        return ""
    if is_clock(getattr(function, "__self__", None), name):
        return CLOCK
    is_pure = module in _PURE_MODULES or (module == "sys" and name in _PURE_IN_SYS)
    otherwise = NATIVE if module in sys.stdlib_module_names and not is_pure else ""
    return _SOURCE_OF_NAME.get(name) or _SOURCE_OF_MODULE.get(module, otherwise)


def waits_for_another_thread(frame: FrameType) -> bool:
    """Whether a library's frame may get a result from a thread or a process that is already running."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_CONCURRENT) or (
        module in ("threading", "queue") and frame.f_code.co_name in ("wait", "join", "get")
    )


def reads_unnamed_attributes(value: Any) -> bool:
    """Whether this is written in C, and reads attributes of its arguments that no instruction names."""
    if type(value) is BuiltinMethodType and value.__name__ in ("format", "format_map") and type(value.__self__) is str:
        return formats_attributes(value.__self__)
    return type(value) in _GETTERS or any(value is each for each in _READING_ANY_ATTRIBUTE)


def formats_attributes(template: str) -> bool:
    """Whether a format string has a field such as `{0.t}`."""
    return re.search(r"\{[^{}:!]*\.", template) is not None


def is_of_decimal(value: Any) -> bool:
    """Whether this is a Decimal, its class, or a function that gives the context on which their arithmetic depends."""
    if (kind := _class("decimal", "Decimal")) == ():
        return False
    is_class = issubclass(type(value), type)
    return issubclass(value if is_class else type(value), kind) or _module_of(value) in ("decimal", "_decimal")


def decimal_settings() -> tuple[Any, ...]:
    """Returns what this thread's decimal context sets. Its flags are left out, since arithmetic raises them."""
    now = sys.modules["decimal"].getcontext()
    return now.prec, now.rounding, now.Emin, now.Emax, now.capitals, now.clamp, *now.traps.values()


def is_clock(owner: Any, name: str) -> bool:
    """Whether this attribute is `datetime.now` or the like."""
    return name in ("now", "utcnow", "today") and issubclass(type(owner), type) and issubclass(owner, datetime.date)


def is_switch(function: Any) -> bool:
    """Whether a library's function, called with no arguments, only tells how the process is set up."""
    package = _module_of(function).partition(".")[0]
    if package == "torch":
        return bool(function.__name__.startswith(_TORCH_SWITCHES))
    if package in ("sys", "numpy"):
        return function.__name__ in ("getrecursionlimit", "geterr", "get_printoptions")
    return package in ("posix", "_thread") and function.__name__ in _SWITCHES


def file_state(path: Any) -> tuple[Any, ...]:
    """Returns what shows that a file has been written. A small one is read, since its time moves only in steps."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and (status := os.stat(path)).st_size:
            with open(path, "rb") as file:
                return status.st_size, status.st_mtime_ns, file.read(_SMALL_FILE)
    return ()


def generator_state(value: Any) -> Callable[[], Any] | None:
    """Returns a function that gives a random generator's state, or None if this is no generator."""
    kind = type(value)
    if issubclass(kind, pythons := _class("_random", "Random")):
        return partial(pythons.getstate, value)
    if issubclass(kind, _class("torch", "Generator")):
        return lambda: bytes(value.get_state().numpy())
    if issubclass(kind, tuple(_class("numpy.random", name) for name in ("Generator", "RandomState", "BitGenerator"))):
        return partial(pickle.dumps, value)
    return None


def default_generators(value: Any) -> list[Any]:
    """Returns the generators of the whole process that a module, a tensor or a function may draw from."""
    torch = sys.modules.get("torch")
    if torch and (value is torch or issubclass(type(value), torch.Tensor) or _module_of(value).startswith("torch")):
        return [torch.default_generator, *torch.cuda.default_generators]
    if _module_of(value) in ("numpy.random", "numpy.random.mtrand") and value.__name__ != "default_rng":
        return [sys.modules["numpy.random"].mtrand._rand]
    return []


def _module_of(value: Any) -> str:
    """Returns the module of a plain function, and "" for anything else."""
    is_function = type(value).__name__ in ("function", "builtin_function_or_method", "cython_function_or_method")
    return str(value.__module__) if is_function else ""


def _class(module: str, name: str) -> Any:
    """Returns a class, or () if its module has not been imported, so that nothing can be an instance."""
    return getattr(sys.modules.get(module), name, ())

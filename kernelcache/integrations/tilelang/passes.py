"""Identifies TileLang's passes by their files, as long as the program has changed nothing in them.

The passes are written in C++ and in Python, and call each other through TVM's tables. So TileLang's modules and those
tables are noted at the end of its import, before a program can get at them, and any difference is a reason to refuse.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import xxhash

from kernelcache.cache.adapter import Adapter, Wrapped
from kernelcache.errors import Cause, Uncacheable
from kernelcache.support.imports import import_now

ADAPTER = Adapter("tilelang")
# The versions whose passes are known to read nothing else: no file, no GPU, and no module that is imported later.
_KNOWN_VERSIONS = ("0.1.12", "0.1.16")
_PACKAGES = ("tilelang", "tvm")
# What only calls the passes, handles their result or remembers a lookup. vLLM and SGLang patch some of it.
_AROUND_THEM = re.compile(
    r"""(tilelang\.(jit(?!\.adapter\.utils)|cache|autotuner?|profiler|testing|env|(par_)?compile|lower|JITKernel
        |backend\.(execution_backend|device_codegen|host_codegen)|ir\._span_ffi_cache)
    |tvm\.contrib)\b""",
    re.VERBOSE,
)
# These callbacks work on generated source, which is in the launcher's key.
_AFTER_THEM = re.compile(r"tilelang_callback_\w+_(postproc|compile)")
_LIBRARY = re.compile(r"/.*/(?:lib(?:tilelang|tvm|z3)[^/\n]*|tvm_ffi/core[^/\n]*)$", re.MULTILINE)
# TVM cannot list its operators' attributes, so the functions that set them are wrapped.
_CHANGERS_OF_OPERATORS = ("OpSetAttr", "OpResetAttr", "RegisterOpAttr", "RegisterOpLowerIntrinsic")
_ABSENT = object()


class _Imported(NamedTuple):
    """TileLang at the end of its import."""

    time_ns: int
    # A function that hashes each of its native libraries, by the library's name.
    libraries: dict[str, Callable[[], str]]
    # Each module, and each class, function, object and table in them: its name, itself, and its members.
    holders: list[tuple[str, object, dict[Any, object]]]
    # TVM's table of functions.
    functions: dict[str, Any]
    # The operators whose attributes have been set since.
    changed_operators: list[str]


_imported: _Imported | None = None


def seams() -> list[Wrapped]:
    """Lists what to wrap."""
    return [(import_now("tvm.ir._ffi_api"), name, _change_operator) for name in _CHANGERS_OF_OPERATORS]


def note_how_it_was_imported(tilelang: ModuleType) -> None:
    """Remembers what TileLang is made of, unless the program has had time to change it."""
    global _imported
    # A TVM from elsewhere could have been imported, and changed, before TileLang.
    has_own_tvm = import_now("tvm").__path__[0].startswith(tilelang.__path__[0] + os.sep)
    if has_own_tvm and getattr(tilelang.__spec__, "_initializing", False):
        _imported = _Imported(time.time_ns(), _loaded_libraries(), list(_holders()), _table_of_functions(), [])


def identity(pipeline: object) -> dict[str, str]:
    """Returns the key parts that identify the passes. Raises Uncacheable if their files do not."""
    if (version := import_now("tilelang").__version__).partition("+")[0] not in _KNOWN_VERSIONS:
        raise Uncacheable(f"the lowering of TileLang {version} is not known", Cause.UNSUPPORTED)
    if _imported is None:
        raise Uncacheable("TileLang was imported before kernelcache.install(), or has a TVM from elsewhere")
    if change := next(_changes(_imported), None):
        raise Uncacheable(f"the program has changed {change}")
    if not any(holder is pipeline for _, holder, _ in _imported.holders):
        raise Uncacheable("the program has a pipeline of its own")
    return {
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "modules": _digest_of_modules(_imported.time_ns),
        "libraries": "\n".join(f"{name}: {hashed()}" for name, hashed in sorted(_imported.libraries.items())),
    }


def _change_operator(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if _imported:
        _imported.changed_operators.append(str(getattr(arguments[0], "name", arguments[0])))
    return original(*arguments, **options)


def _changes(imported: _Imported) -> Iterator[str]:
    yield from (f"TVM's operator {name}" for name in imported.changed_operators)
    functions = _table_of_functions()
    # Other libraries share the table, under names of their own.
    prefixes = {name.partition(".")[0] for name in imported.functions}
    for name in functions.keys() | imported.functions.keys():
        now, then = functions.get(name), imported.functions.get(name)
        is_same = now is not None and then is not None and now.same_as(then)
        if not is_same and name.partition(".")[0] in prefixes and not _AFTER_THEM.fullmatch(name):
            yield f"TVM's function {name}"
    for place, holder, before in imported.holders:
        members = _members(holder)
        for name in before.keys() | members.keys():
            value = members.get(name, _ABSENT)
            if value is not before.get(name, _ABSENT):
                is_a_new_module = name not in before and isinstance(value, ModuleType)
                if not (is_a_new_module or _AROUND_THEM.match(f"{place}.{name}")):
                    yield f"{place}.{name}"


def _holders() -> Iterator[tuple[str, object, dict[Any, object]]]:
    pending: list[tuple[str, object]] = [(name, each) for name, each in list(sys.modules.items()) if _is_theirs(name)]
    seen = {id(each) for _, each in pending}
    for place, holder in pending:
        members = _members(holder)
        yield place, holder, members
        for name, value in members.items():
            home = (
                getattr(value, "__module__", "") if isinstance(value, type | FunctionType) else type(value).__module__
            )
            is_followed = isinstance(value, dict | list | set) or _is_theirs(str(home))
            if is_followed and id(value) not in seen and not _AROUND_THEM.match(f"{place}.{name}"):
                seen.add(id(value))
                pending.append((f"{place}.{name}", value))


@cache
def _is_theirs(module: str) -> bool:
    return module.partition(".")[0] in _PACKAGES and not _AROUND_THEM.match(module)


def _members(holder: Any) -> dict[Any, object]:
    if isinstance(holder, FunctionType):
        return {"__code__": holder.__code__, "__defaults__": holder.__defaults__}
    if isinstance(holder, dict | list | set):
        return dict(enumerate((*holder, *holder.values()) if isinstance(holder, dict) else holder))
    # Python keeps notes of its own under such names, as for warnings and annotations.
    members = dict(getattr(holder, "__dict__", {}))
    return {name: value for name, value in members.items() if callable(value) or not name.startswith("__")}


def _table_of_functions() -> dict[str, Any]:
    registry = import_now("tvm_ffi.registry")
    return {name: registry.get_global_func(name) for name in registry.list_global_func_names()}


def _loaded_libraries() -> dict[str, Callable[[], str]]:
    with open("/proc/self/maps", encoding="utf-8", errors="surrogateescape") as maps:
        return {os.path.basename(path): ADAPTER.loaded_file(path) for path in set(_LIBRARY.findall(maps.read()))}


@cache
def _digest_of_modules(imported_ns: int) -> str:
    hasher = xxhash.xxh3_128()
    for package in (*_PACKAGES, "tvm_ffi"):
        root = import_now(package).__path__[0]
        for folder, below, names in os.walk(root):
            below[:] = sorted(set(below) - {"3rdparty", "__pycache__", "include", "src"})
            for path in (os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")):
                with open(path, "rb") as file:
                    hasher.update(os.fsencode(f"\0{package}{path.removeprefix(root)}\0") + file.read())
                    if os.fstat(file.fileno()).st_ctime_ns >= imported_ns:
                        raise Uncacheable(f"{path} has changed since TileLang was imported", Cause.CHANGED_INPUT)
    return hasher.hexdigest()

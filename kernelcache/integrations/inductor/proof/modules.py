"""Looks through torch's modules and tables for what the job has changed there.

Foreign code is listed where it is found. Torch's own code can be changed too, as by `make_fallback` or by taking a
decomposition out, so each module of the compiler also has a digest of which of its names lead to which code.
"""

import dataclasses
import enum
import functools
import gc
import logging
import re
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelcache.entries.key import digest
from kernelcache.integrations.inductor.proof import ownership
from kernelcache.integrations.inductor.proof.captured import PLAIN, cell_content
from kernelcache.integrations.inductor.proof.ownership import OPS
from kernelcache.support.locks import Lock

# The modules whose objects are searched to any depth. In the others, only names and tables of ops are.
_COMPILER = re.compile(
    r"torch$|torch\.(_inductor(?!\.(codecache|async_compile|compile_worker|cudagraph|triton_bundler))|_functorch"
    r"|_decomp|_refs|_prims|_prims_common|_meta_registrations|_tensor|functional|nn\.functional|distributed\.tensor)\b"
)
# No code of these runs while a graph is traced or compiled. Dynamo's does before, and its result is in torch's key.
_NO_PART_IN_A_COMPILE = re.compile(
    r"torch\.(optim|serialization|hub|onnx|jit|package|testing|profiler|multiprocessing|monitor|nn\.init|nn\.parallel"
    r"|utils\.(data|tensorboard|cpp_extension|benchmark|hipify|collect_env)"
    r"|distributed\.(checkpoint|elastic|launcher|run|rpc|optim|pipelining|algorithms)"
    r"|_inductor\.runtime\.compile_tasks\.\w+|_dynamo\.(?!(utils|device_interface|backends\.common)$)\w+)\b"
)
# Objects of these classes are records of earlier work, or its machinery, and not a part of the compiler.
_RECORDS = frozenset(
    (
        *("Tensor", "Module", "Graph", "Node", "ShapeEnv", "FakeTensorMode", "PatternExpr", "IRNode"),
        *("OutputCode", "CachingAutotuner", "CodeCacheFuture", "CUDAGraphTreeManager", "TreeManagerContainer"),
        *("DeviceMesh", "Library", "CustomOpDef", "Interpreter", "SubprocPool", "_ConfigEntry"),
    )
)
_NOTES = frozenset(("__builtins__", "__spec__", "__loader__", "__annotations__", "__dataclass_fields__", "__all__"))
_CODE = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, staticmethod, classmethod, property),
    *(functools.partial, functools.partialmethod, type(functools.cache(abs)), *OPS),
)
_GIVEN_TO_A_FACTORY = frozenset(
    (str, types.FunctionType, types.BuiltinFunctionType, torch._ops.OpOverload, torch._ops.OpOverloadPacket)
)
# Many modules import their tables. Searching these first gives each table one place, in whatever order those came.
_WITH_TABLES = ("torch._decomp", "torch._inductor.decomposition", "torch._inductor.lowering")
_HOLDERS_OF_CODE = ("PatternMatcherPass", "Virtualized", "_V", "OpsWrapper")
_MAX_DEPTH = 7
_MAX_WRAPPERS = 6


class _Sort(enum.Enum):
    """How the search treats the values of a type."""

    INERT = enum.auto()
    CODE = enum.auto()
    CONTAINER = enum.auto()
    # One of torch's objects, which may hold any of the others.
    REGISTRY = enum.auto()
    FOREIGN = enum.auto()


class _Module:
    """What was last found in one module."""

    def __init__(self, name: str, module: types.ModuleType, *, is_loaded_by_torch: bool) -> None:
        self.name, self.module = name, module
        self.is_compiler = is_of_the_compiler(name)
        # If so, and nothing has been changed since, a process that has not imported it has it the same.
        self.is_as_it_comes = is_loaded_by_torch
        self.foreign: list[tuple[str, object]] = []
        # The places of those among it that are new methods, which torch knows nothing of.
        self.added: set[str] = set()
        self.digest = ""
        # Torch's own code by place: as it is now, and as it would be if no compile had added to it.
        self._own: dict[str, str] = {}
        self._own_but_for_compiles: dict[str, str] | None = None
        # Every object that was looked into, and what they held. Holding the code keeps its ids from being used again.
        self._holders: list[object] = []
        self._held_ids: list[int] | None = None
        self._held_code: list[object] = []
        self._visited: set[int] = set()

    def refresh(self, *, by_torch: bool) -> None:
        """Searches the module again, if anything in it has been replaced."""
        if self._held_ids == list(map(id, gc.get_referents(*self._holders))):
            return
        before, self._own, self.foreign, self._holders = self._own, {}, [], []
        for visited in self._visited:
            if _finders.get(visited, (None,))[0] is self:
                del _finders[visited]
        self._visited, self.added = set(), set()
        self._search_names(vars(self.module), self.name, 0)
        held = gc.get_referents(*self._holders)
        self._held_ids = list(map(id, held))
        self._held_code = [each for each in held if type(each) is types.FunctionType]
        if self._own_but_for_compiles is None:
            self._own_but_for_compiles = dict(self._own)
        elif not by_torch and before != self._own:
            self.is_as_it_comes = False
            for place, _ in before.items() ^ self._own.items():
                self._own_but_for_compiles[place] = self._own.get(place, "")
        else:
            return
        if self.is_compiler:
            lines = sorted(f"{place} {code}" for place, code in self._own_but_for_compiles.items() if code)
            self.digest = digest("\n".join(lines).encode())[5:17]

    def _search_names(self, names: dict[str, Any], owner: str, depth: int) -> None:
        """Searches the names of a module, or of one of its classes."""
        self._holders.append(names)
        for name, value in list(names.items()):
            sort = _sort_of(value)
            if sort is _Sort.CODE:
                self._search_code(value, owner, name, depth)
            elif sort is not _Sort.INERT and name not in _NOTES:
                self._search(value, f"{owner}.{name}", depth)
            if self.is_compiler and name.isupper() and (numbers := _numbers_in(value)):
                self._own[f"{owner}.{name}"] = numbers

    def _search_code(self, code: Any, owner: str, name: str, depth: int) -> None:
        if ownership.foreign_code_in(code) is not None:
            self.foreign.append((f"{owner}.{name}", code))
        elif isinstance(code, type) and code.__module__ == self.name and self._is_first_to_find(code):
            first = len(self.foreign)
            self._search_names(gc.get_referents(vars(code))[0], f"{owner}.{code.__name__}", depth + 1)
            if not self.is_compiler:
                self.added |= {place for place, _ in self.foreign[first:] if self._is_added(code, place)}
        # Code that goes by its own name does what that name says.
        elif self.is_compiler and getattr(code, "__name__", name) != name:
            self._own[f"{owner}.{name}"] = _name_of_own(code)

    def _search(self, value: Any, place: str, depth: int) -> None:
        sort = _sort_of(value)
        if sort is _Sort.FOREIGN or (sort is _Sort.CODE and ownership.foreign_code_in(value) is not None):
            self.foreign.append((place, value))
        elif depth > _MAX_DEPTH or sort in (_Sort.INERT, _Sort.CODE):
            return
        elif (self.is_compiler or _is_keyed_by_ops(value)) and self._is_first_to_find(value):
            (self._search_items if sort is _Sort.CONTAINER else self._search_object)(value, place, depth + 1)

    def _search_items(self, items: Any, place: str, depth: int) -> None:
        self._holders.append(items)
        pairs = list(items.items()) if isinstance(items, dict) else [(item, item) for item in list(items)]
        for key, value in pairs:
            if not issubclass(type(key), OPS):
                if type(value) not in PLAIN:
                    self._search(value, f"{place}[{key}]" if type(key) is str else place, depth)
            # What is registered for a custom op is described with that op, for the graphs that have it.
            elif not ownership.is_custom_op(key):
                at = f"{place}[{key}]"
                self._search(value, at, depth)
                if self.is_compiler and depth == 1:
                    self._own[at] = _name_of_own(value)

    def _search_object(self, value: Any, place: str, depth: int) -> None:
        kind = type(value)
        names = getattr(value, "__dict__", None) or {slot: getattr(value, slot, None) for slot in _slots_of(kind)}
        self._holders.append(getattr(value, "__dict__", value))
        if not dataclasses.is_dataclass(kind):
            for name, attribute in list(names.items()):
                self._search(attribute, f"{place}.{name}", depth)
        # Such as a pattern with its handler. One means nothing without the other.
        elif ownership.foreign_code_in(list(names.values())) is not None:
            self.foreign.append((place, value))

    def _is_added(self, cls: type, place: str) -> bool:
        """Whether a class has been given a name that it had not, and that its module does not use."""
        name = place.rpartition(".")[2]
        if name.startswith("__") or not name.isidentifier() or any(hasattr(base, name) for base in cls.__bases__):
            return False
        file = vars(self.module).get("__file__") or ""
        return file.endswith(".py") and name.encode() not in Path(file).read_bytes()

    def _is_first_to_find(self, value: object) -> bool:
        """Whether an object is this module's to search. Many modules import one table."""
        if id(value) in self._visited:
            return False
        self._visited.add(id(value))
        return _finders.setdefault(id(value), (self, value))[0] is self


_lock = Lock()
# By the type's id, since a metaclass can make its classes unhashable.
_sorts: dict[int, tuple[_Sort, type]] = {}
_modules: dict[str, _Module | None] = {}
# For each object that is searched, by its id, the module whose search has it.
_finders: dict[int, tuple[_Module, object]] = {}


def refresh(*, by_torch: bool) -> None:
    """Takes note of all changes since the last call. `by_torch` says that a compile was under way meanwhile."""
    with _lock:
        for name in (*_WITH_TABLES, *sys.modules):
            if name not in _modules and (module := sys.modules.get(name)):
                is_searched = (name == "torch" or name.startswith("torch.")) and not _NO_PART_IN_A_COMPILE.match(name)
                is_searched = is_searched and issubclass(type(module), types.ModuleType) and module.__name__ == name
                _modules[name] = _Module(name, module, is_loaded_by_torch=by_torch) if is_searched else None
        for each in _searched():
            each.refresh(by_torch=by_torch)


def foreign_code(*, added: bool = False) -> list[tuple[str, object]]:
    """Lists the foreign code that the last `refresh` found, each with its place.

    With `added`, it lists instead the methods that the job has added to torch's classes, which torch does not call.
    """
    found = (item for each in _searched() for item in each.foreign if (item[0] in each.added) == added)
    return sorted(found, key=lambda item: item[0])


def is_torchs_table(value: object) -> bool:
    """Whether an object is a table of torch's that has been searched, so that its content is known apart."""
    is_a_table = _is_keyed_by_ops(value) or type(value).__name__ in _HOLDERS_OF_CODE
    return is_a_table and id(value) in _finders


def is_of_the_compiler(name: str) -> bool:
    """Whether a module has a digest."""
    return bool(_COMPILER.match(name))


def digests() -> dict[str, str]:
    """Returns the digest of each module of the compiler. It ends in "?" if a reader need not have that module."""
    return {each.name: each.digest + "?" * each.is_as_it_comes for each in _searched() if each.is_compiler}


def differing_from(stored: Mapping[str, str]) -> list[str]:
    """Lists the modules that are not as in another process's `digests`."""
    return [name for name, other in stored.items() if (here := _modules.get(name)) and here.digest != other.rstrip("?")]


def missing_from_here(stored: Mapping[str, str]) -> list[str]:
    """Lists the modules that another process may have changed, and that this one has not imported."""
    return [name for name, other in stored.items() if name not in _modules and not other.endswith("?")]


def _searched() -> Iterator[_Module]:
    return filter(None, list(_modules.values()))


def _sort_of(value: object) -> _Sort:
    kind = type(value)
    if id(kind) not in _sorts:
        _sorts[id(kind)] = _sort_of_type(kind), kind
    return _sorts[id(kind)][0]


def _sort_of_type(kind: type) -> _Sort:
    if issubclass(kind, _CODE):
        return _Sort.CODE
    is_a_record = any(base.__name__ in _RECORDS and _is_torchs(base) for base in kind.__mro__)
    if is_a_record or issubclass(kind, types.ModuleType | logging.Logger):
        return _Sort.INERT
    if ownership.is_foreign_class(kind):
        return _Sort.FOREIGN
    if issubclass(kind, dict | list | tuple | set | frozenset):
        return _Sort.CONTAINER
    is_registry = kind is threading.local or (_is_torchs(kind) and not issubclass(kind, enum.Enum))
    return _Sort.REGISTRY if is_registry else _Sort.INERT


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.") or kind is torch.Tensor


def _name_of_own(code: Any, depth: int = 0) -> str:
    """Names one of torch's functions by its definition. One that a factory has made is named by what it was given."""
    kind = type(code)
    if kind is types.FunctionType:
        cells = code.__closure__ if code.__closure__ and depth < _MAX_WRAPPERS else ()
        given = (each for each in map(cell_content, cells) if type(each) in _GIVEN_TO_A_FACTORY)
        inner = "".join([f" ({_name_of_own(each, depth + 1)})" for each in given])
        return f"{code.__code__.co_qualname} {code.__code__.co_firstlineno}{inner}"
    if kind in (staticmethod, classmethod):
        return _name_of_own(code.__func__, depth)
    if kind is functools.partial:
        given = (each for each in (code.func, *code.args, *code.keywords.values()) if type(each) in _GIVEN_TO_A_FACTORY)
        return " ".join(_name_of_own(each, depth + 1) for each in given)
    return str(code) if kind is str or issubclass(kind, OPS) else ownership.name_of(code)


def _is_keyed_by_ops(table: Any) -> bool:
    return issubclass(type(table), dict) and issubclass(type(next(iter(table), None)), OPS)


def _numbers_in(constant: Any) -> str:
    """Writes a constant that is a number, or a dict of numbers. Any other gives ""."""
    values = list(constant.values()) if type(constant) is dict else [constant]
    return repr(values) if {type(each) for each in values} in ({int}, {float}) else ""


def _slots_of(kind: type) -> Iterator[str]:
    return (slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ()))

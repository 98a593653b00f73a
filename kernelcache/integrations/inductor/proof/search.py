"""Search: one pass through a module of torch, its classes and its tables, for code and for what leads to it."""

import dataclasses
import enum
import functools
import gc
import logging
import operator
import re
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kernelcache.integrations.inductor.proof import ownership
from kernelcache.integrations.inductor.proof.answers import Answers
from kernelcache.integrations.inductor.proof.captured import CACHED_FUNCTION, PLAIN
from kernelcache.integrations.inductor.proof.ownership import OPS

# Objects of these classes are records of earlier work, or its machinery, and not a part of the compiler.
_RECORDS = frozenset(
    (
        *("Tensor", "Module", "Graph", "Node", "ShapeEnv", "FakeTensorMode", "PatternExpr", "IRNode"),
        *("OutputCode", "CachingAutotuner", "CodeCacheFuture", "CUDAGraphTreeManager", "TreeManagerContainer"),
        *("DeviceMesh", "Library", "CustomOpDef", "Interpreter", "SubprocPool", "_ConfigEntry"),
    )
)
# `counters` changes with every compile, and would have its module searched again each time.
_NOTES = frozenset(
    ("__builtins__", "__spec__", "__loader__", "__annotations__", "__dataclass_fields__", "__all__", "counters")
)
_CODE = (
    *(type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, staticmethod, classmethod, property),
    *(functools.partial, functools.partialmethod, CACHED_FUNCTION, *OPS),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)
# Dynamo leaves these in the module of a function that it has compiled, for its own bytecode.
_DYNAMOS_GLOBAL = re.compile(r"__|.*_\d+_c(\d|None)")
FOR_A_CUSTOM_OP = "for "
_CODE_OF, _DEFAULTS_OF = operator.attrgetter("__code__"), operator.attrgetter("__defaults__")
_HOLDERS_OF_CODE = ("PatternMatcherPass", "Virtualized", "_V", "OpsWrapper")
_MAX_DEPTH = 7


class _Sort(enum.Enum):
    """How the search treats the values of a type."""

    INERT = enum.auto()
    CODE = enum.auto()
    CONTAINER = enum.auto()
    # One of torch's objects, which may hold any of the others.
    REGISTRY = enum.auto()
    FOREIGN = enum.auto()


# By the type's id, since a metaclass can make its classes unhashable.
_sorts: dict[int, tuple[_Sort, type]] = {}
# For each object that has been searched, by its id, the name of the module whose search has it.
_finders: dict[int, tuple[str, object]] = {}


class Search:
    """What a module holds. Unless it `is_deep`, only its names and its tables of ops are searched."""

    def __init__(self, module: types.ModuleType, answers: Answers, *, is_deep: bool) -> None:
        self._module, self._name, self._is_deep = module, module.__name__, is_deep
        self._answers = answers
        # Foreign code, with its place.
        self.foreign: list[tuple[str, object]] = []
        # The places of those among it that are new methods, which torch knows nothing of.
        self.added: set[str] = set()
        # Torch's own code and numbers, by place, where a name alone does not say what they are.
        self.own: dict[str, str] = {}
        # What is registered for a custom op counts only for the graphs that have it. Torch's own code is in `own`.
        self.foreign_for_ops: list[tuple[str, object]] = []
        self._holders: list[object] = []
        self._thread_locals: list[object] = []
        self._functions: list[object] = []
        self._visited: set[int] = set()
        self._search_names(vars(module), self._name, 0)
        del self._answers
        held = self._held()
        self._held_ids = list(map(id, held))
        # That keeps their ids from being used again.
        self._held_code = [each for each in held if type(each) is types.FunctionType]
        self._held_code += map(_CODE_OF, self._functions)

    def is_current(self) -> bool:
        """Whether every object that was looked into still holds the same."""
        return self._held_ids == list(map(id, self._held()))

    def release(self) -> None:
        """Lets another search have its objects."""
        for visited in self._visited:
            if _finders.get(visited, ("",))[0] == self._name:
                del _finders[visited]

    def _held(self) -> list[object]:
        held = gc.get_referents(*self._holders, *map(vars, self._thread_locals))
        return [*held, *map(_CODE_OF, self._functions), *map(_DEFAULTS_OF, self._functions)]

    def _search_names(self, names: dict[str, Any], owner: str, depth: int) -> None:
        """Searches the names of a module, or of one of its classes."""
        self._holders.append(names)
        is_deep = self._is_deep
        for name, value in names.copy().items():
            # The quick way past three in four of the 100,000 names in torch.
            if (kind := type(value)) is types.FunctionType:
                if not is_deep and ownership.is_plainly_own(value):
                    continue
            elif kind is types.MethodDescriptorType:
                if not is_deep or value.__name__ == name:
                    continue
            elif kind is str or value is None:
                continue
            sort = _sort_of(value)
            if depth == 0 and sort is not _Sort.INERT and name[-1:] != "_" and _DYNAMOS_GLOBAL.match(name):
                continue
            if sort is _Sort.CODE:
                self._search_code(value, owner, name, depth)
            elif sort is not _Sort.INERT and name not in _NOTES:
                self._search(value, f"{owner}.{name}", depth)
            if is_deep and name.isupper() and (numbers := _numbers_in(value)):
                self.own[f"{owner}.{name}"] = numbers

    def _search_code(self, code: Any, owner: str, name: str, depth: int) -> None:
        function = code.__func__ if type(code) in (staticmethod, classmethod) else code
        # A rehearsal wraps more functions than a real node, and its graphs must still hit there.
        while type(function) is types.FunctionType and hasattr(function, "_wrapped_for"):
            function = function.__wrapped__  # type: ignore[attr-defined]
        if self._is_deep and type(function) is types.FunctionType and function.__globals__ is vars(self._module):
            self._functions.append(function)
            defaults = function.__defaults__
            if defaults and (numbers := [each for each in defaults if type(each) in (bool, int, float)]):
                self.own[f"the defaults of {owner}.{name}"] = repr(numbers)
        if self._is_foreign(code):
            self.foreign.append((f"{owner}.{name}", code))
        elif isinstance(code, type) and code.__module__ == self._name and self._is_first_to_find(code):
            first = len(self.foreign)
            self._search_names(gc.get_referents(vars(code))[0], f"{owner}.{code.__name__}", depth + 1)
            if not self._is_deep:
                self.added |= {place for place, _ in self.foreign[first:] if self._is_added(code, place)}
        # Code that goes by its own name does what that name says.
        elif self._is_deep and getattr(code, "__name__", name) != name:
            self.own[f"{owner}.{name}"] = self._answers.name_of_own(code)

    def _is_foreign(self, code: object) -> bool:
        cleared = self._answers.cleared
        if id(code) in cleared or (type(code) is types.FunctionType and ownership.is_plainly_own(code)):
            return False
        return ownership.foreign_code_in(code, cleared) is not None

    def _search(self, value: Any, place: str, depth: int) -> None:
        sort = _sort_of(value)
        if sort is _Sort.FOREIGN or (sort is _Sort.CODE and self._is_foreign(value)):
            self.foreign.append((place, value))
        elif depth > _MAX_DEPTH or sort in (_Sort.INERT, _Sort.CODE):
            return
        elif (self._is_deep or _is_keyed_by_ops(value)) and self._is_first_to_find(value):
            (self._search_items if sort is _Sort.CONTAINER else self._search_object)(value, place, depth + 1)

    def _search_items(self, items: Any, place: str, depth: int) -> None:
        self._holders.append(items)
        pairs = list(items.items()) if isinstance(items, dict) else [(item, item) for item in list(items)]
        for key, value in pairs:
            if not issubclass(type(key), OPS):
                if type(key) is type(value) is torch.dtype:
                    self.own[f"{place}[{key}]"] = str(value)
                if type(value) not in PLAIN:
                    self._search(value, f"{place}[{key}]" if type(key) is str else place, depth)
                continue
            first, (op, is_custom, _) = len(self.foreign), self._answers.about_op(key)
            at = f"{place_of(key)} {place}" if is_custom else f"{place}[{op}]"
            self._search(value, at, depth)
            if self._is_deep and len(self.foreign) == first:
                self.own[at] = self._answers.name_of_own(value)
            if is_custom:
                self.foreign_for_ops += self.foreign[first:]
                del self.foreign[first:]

    def _search_object(self, value: Any, place: str, depth: int) -> None:
        kind = type(value)
        names = getattr(value, "__dict__", None) or {slot: getattr(value, slot, None) for slot in _slots_of(kind)}
        if issubclass(kind, threading.local):
            self._thread_locals.append(value)
        else:
            self._holders.append(getattr(value, "__dict__", value))
        if not dataclasses.is_dataclass(kind):
            for name, attribute in list(names.items()):
                self._search(attribute, f"{place}.{name}", depth)
        # Such as a pattern with its handler. One means nothing without the other.
        elif self._is_foreign(list(names.values())):
            self.foreign.append((place, value))
        elif "pattern" in names:
            handler = self._answers.name_of_own(names.get("handler"))
            self.own[f"{place}: {handler} {names.get('pattern_name')}"] = "registered"

    def _is_added(self, cls: type, place: str) -> bool:
        """Whether a class has been given a name that it had not, and that its module does not use."""
        name = place.rpartition(".")[2]
        if name.startswith("__") or not name.isidentifier() or any(hasattr(base, name) for base in cls.__bases__):
            return False
        file = vars(self._module).get("__file__") or ""
        return file.endswith(".py") and name.encode() not in Path(file).read_bytes()

    def _is_first_to_find(self, value: object) -> bool:
        """Whether an object is this module's to search. Many modules import one table."""
        if id(value) in self._visited:
            return False
        self._visited.add(id(value))
        return _finders.setdefault(id(value), (self._name, value))[0] == self._name


def place_of(custom_op: Any) -> str:
    """Returns how the place begins of whatever is registered for a custom op, or for any of its overloads."""
    return f"{FOR_A_CUSTOM_OP}{getattr(custom_op, 'overloadpacket', custom_op)}:"


def is_torchs_table(value: object) -> bool:
    """Whether an object is a table of torch's that has been searched, so that its content is known apart."""
    is_a_table = _is_keyed_by_ops(value) or type(value).__name__ in _HOLDERS_OF_CODE
    return is_a_table and id(value) in _finders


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


def _is_keyed_by_ops(table: Any) -> bool:
    return issubclass(type(table), dict) and issubclass(type(next(iter(table), None)), OPS)


def _numbers_in(constant: Any) -> str:
    """Writes a constant that is a number, or a dict of numbers. Any other gives ""."""
    values = list(constant.values()) if type(constant) is dict else [constant]
    return repr(values) if {type(each) for each in values} in ({int}, {float}) else ""


def _slots_of(kind: type) -> Iterator[str]:
    return (slot for base in kind.__mro__ for slot in vars(base).get("__slots__", ()))

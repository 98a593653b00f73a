"""Describes a function or an object by its content: its code, and every value that the code can reach.

Two processes get the same text only if the thing behaves the same in both. Code that can read anything else, such as
a file, a variable of the environment or the clock, is refused. No text has a path, a line number or an address in it.
"""

import builtins
import collections
import dis
import enum
import functools
import logging
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from kernelcache.entries.key import digest
from kernelcache.errors import Uncacheable

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis), type(NotImplemented))
CACHED_FUNCTION = type(functools.cache(abs))
# Of the standard library, these give results that follow from their arguments, or only write messages.
_PURE_MODULES = frozenset(
    (
        *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "dataclasses", "enum"),
        *("fractions", "functools", "hashlib", "heapq", "itertools", "logging", "math", "numbers", "operator"),
        *("re", "string", "struct", "textwrap", "types", "typing", "typing_extensions", "warnings", "__future__"),
    )
)
_IMPURE_BUILTINS = frozenset(("open", "input", "eval", "exec", "compile", "globals", "__import__", "breakpoint"))
# They say nothing of what a class does.
_CLASS_NOTES = re.compile(
    r"__(dict|weakref|doc|module|firstlineno|static_attributes|annotat\w+|orig_bases|parameters|slotnames)__"
    r"|__dataclass_\w+__|_abc_impl"
)
_MODULE_NOTES = re.compile(r"__(name|doc|package|loader|spec|path|file|cached|builtins)__")
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.OrderedDict, collections.defaultdict, collections.deque)
_WITHOUT_EFFECT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType, type(collections.namedtuple("_", "a").a))  # type: ignore[attr-defined]
_METHODS_IN_C = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
# CPython gives this flag to the types that are written in C.
_IMMUTABLE_TYPE = 1 << 8
_MAX_OBJECTS = 20_000
_MAX_DEPTH = 60


class Describer:
    """Describes values that belong together. A library's adapter says which code is that library's own.

    `is_own` takes a function, a class or a module, and says whether its name and the library's version stand for it.
    `special` gives the text of one of the library's own objects, or None to have it described as any other.
    """

    def __init__(self, is_own: Callable[[Any], bool], special: Callable[[Any], str | None]) -> None:
        self._is_own, self._special = is_own, special
        # By id. The object is held, so that no other can take its id.
        self._done: dict[int, tuple[object, str]] = {}
        self._open: list[int] = []
        # Every name and string that the code described so far uses.
        self.names: set[str] = set()

    def text_of(self, value: Any) -> str:
        """Returns a short text that stands for a value. Raises Uncacheable if it cannot be known."""
        if type(value) in PLAIN:
            return repr(value)
        if id(value) in self._open:
            return f"<the object {len(self._open) - self._open.index(id(value))} levels up>"
        if id(value) not in self._done:
            if len(self._done) > _MAX_OBJECTS or len(self._open) > _MAX_DEPTH:
                raise Uncacheable("it reaches too many objects")
            self._open.append(id(value))
            try:
                self._done[id(value)] = value, self._special(value) or self._describe(value)
            finally:
                self._open.pop()
        return self._done[id(value)][1]

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            return self._module(value)
        if issubclass(kind, type):
            return self._class(value)
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.BuiltinFunctionType:
            return self._function_in_c(value)
        if issubclass(kind, _WITHOUT_EFFECT + _DESCRIPTORS):
            return str(kind.__name__)
        if issubclass(kind, enum.Enum):
            methods = [
                {name: each for name, each in vars(base).items() if _is_a_method(each)}
                for base in kind.__mro__
                if not self._is_known(base, base.__module__)
            ]
            return self._hashed(f"{kind.__qualname__}.{value.name}", value.value, methods)
        return self._hashed(kind.__qualname__, *self._parts_of(value))

    def _parts_of(self, value: Any) -> tuple[object, ...]:
        """Takes apart an object that is neither a function, a class nor a module."""
        kind = type(value)
        if kind in (types.MethodType, types.MethodWrapperType):
            return getattr(value, "__func__", value.__name__), value.__self__
        if kind in _METHODS_IN_C:
            return value.__objclass__, value.__name__
        if kind in (staticmethod, classmethod) or kind is CACHED_FUNCTION:
            return (value.__wrapped__,)
        if kind is property:
            return value.fget, value.fset, value.fdel
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if kind is functools.cached_property:
            return (value.func,)
        if kind is slice:
            return value.start, value.stop, value.step
        if kind is re.Pattern:
            return value.pattern, value.flags
        if kind is weakref.ref:
            return (value(),)
        if kind is types.MappingProxyType:
            return (dict(value),)
        if kind is types.SimpleNamespace:
            return (vars(value),)
        if kind.__module__ == "typing" or kind in (types.GenericAlias, types.UnionType):
            return (repr(value),)
        return (kind, *self._items_of(value), None if kind in _CONTAINERS else object.__getstate__(value))

    def _items_of(self, value: Any) -> Iterator[object]:
        """Yields what an object holds besides its attributes. Raises Uncacheable if C code holds more."""
        base: Any = next(filter(_is_written_in_c, type(value).__mro__))
        if issubclass(base, dict) and base in _CONTAINERS:
            yield getattr(value, "default_factory", None)
            yield from (part for item in base.items(value) for part in item)
        elif base in (set, frozenset):
            yield from sorted(map(self.text_of, value))
        elif base in _CONTAINERS:
            yield from base.__iter__(value)
        elif base in PLAIN:
            yield base.__repr__(value)
        elif base is not object and base.__module__ != "typing":
            raise Uncacheable(f"it reaches a {type(value).__qualname__}, whose content cannot be read")

    def _module(self, module: types.ModuleType) -> str:
        if self._is_known(module, module.__name__):
            return module.__name__
        # Whoever is handed the module can read any name of it.
        names = {name: value for name, value in vars(module).items() if not _MODULE_NOTES.fullmatch(name)}
        return self._hashed(module.__name__, names)

    def _class(self, cls: type) -> str:
        if self._is_known(cls, cls.__module__):
            return f"{cls.__module__}.{cls.__qualname__}"
        if _is_written_in_c(cls):
            raise Uncacheable(f"it reaches {cls.__module__}.{cls.__qualname__}, which is native code")
        names = {name: value for name, value in vars(cls).items() if not _CLASS_NOTES.fullmatch(name)}
        return self._hashed(cls.__qualname__, type(cls), cls.__bases__, names)

    def _function(self, function: types.FunctionType) -> str:
        code, module = function.__code__, function.__globals__.get("__name__") or ""
        captured = [cell_content(cell) for cell in function.__closure__ or ()]
        if self._is_known(function, module):
            # A decorator's wrapper has the function that it wraps among these.
            return self._hashed(f"{module}.{code.co_qualname}", captured)
        defaults = function.__defaults__, function.__kwdefaults__, vars(function)
        read = dict(self._read_by(function, captured))
        return self._hashed(code.co_qualname, _text_of_code(code), captured, defaults, read)

    def _read_by(self, function: types.FunctionType, captured: list[object]) -> Iterator[tuple[str, object]]:
        """Yields the globals that a function names, the modules that it imports, and what it may read of those."""
        codes = list(_nested(function.__code__))
        read: dict[str, object] = {}
        for step in (step for code in codes for step in dis.get_instructions(code)):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                read[step.argval] = function.__globals__.get(step.argval, getattr(builtins, step.argval, None))
            elif step.opname == "IMPORT_NAME":
                module = sys.modules.get(step.argval)
                # Whether a module has been imported yet must make no difference, so only a known one will do.
                package = sys.modules.get(step.argval.partition(".")[0])
                if not (package and self._is_known(package, package.__name__)):
                    raise Uncacheable(f"{function.__code__.co_qualname} imports {step.argval or 'its own package'}")
                read[f"import {step.argval}"] = module or package
        yield from (item for item in read.items() if not item[0].startswith("import "))
        names = sorted({name for code in codes for name in code.co_names})
        self.names.update(names, (each for code in codes for each in code.co_consts if type(each) is str))
        for value in (*read.values(), *captured):
            if issubclass(type(value), types.ModuleType | type):
                yield from self._attributes(value, names, seen=set())

    def _attributes(self, module: Any, names: list[str], seen: set[int]) -> Iterator[tuple[str, object]]:
        """Yields those names of a known module or class that hold a setting or a stranger, and not its own code."""
        self.text_of(module)
        if id(module) in seen or not self._is_own(module):
            return
        seen.add(id(module))
        for name, value in self._names_in(module, names):
            if issubclass(type(value), types.ModuleType):
                yield from self._attributes(value, names, seen)
            elif issubclass(type(value), (type, types.FunctionType, types.BuiltinFunctionType)) and self._is_own(value):
                # That may refuse it. Its text is left out, as its module may not have been imported everywhere.
                self.text_of(value)
                yield from self._attributes(value, names, seen) if issubclass(type(value), type) else ()
            elif not (issubclass(type(module), type) and hasattr(type(value), "__get__")):
                yield f"{module.__name__}.{name}", value

    def _names_in(self, module: Any, names: list[str]) -> Iterator[tuple[str, object]]:
        # Such as a namespace of ops, which has a name only once it has been asked for it. Asking others imports things.
        is_lazy = type(module).__name__.endswith("Namespace")
        return (
            (name, getattr(module, name))
            for name in names
            if name in vars(module) or (is_lazy and hasattr(module, name))
        )

    def _function_in_c(self, function: Any) -> str:
        owner = function.__self__
        if not self._is_own(function) and not (owner is None or issubclass(type(owner), types.ModuleType)):
            return self._hashed(function.__name__, owner)
        module = function.__module__ or ""
        is_impure = module == "builtins" and function.__name__ in _IMPURE_BUILTINS
        if is_impure or not self._is_known(function, module):
            raise Uncacheable(f"it calls {function.__name__}, whose result may differ from run to run")
        return f"{module}.{function.__qualname__}"

    def _is_known(self, code: Any, module: str) -> bool:
        """Whether a name stands for some code. Raises Uncacheable for the standard library's ways to the outside."""
        if self._is_own(code):
            return True
        # A module's part in C has its name after an underscore.
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names and package not in _PURE_MODULES:
            return False
        if package in _PURE_MODULES or package.lstrip("_").removesuffix("_abc") in _PURE_MODULES:
            return True
        raise Uncacheable(f"it uses {package.lstrip('_')}, so its result may differ from run to run")

    def _hashed(self, name: str, *parts: object) -> str:
        texts = "\0".join(map(self.text_of, parts))
        return f"{name} {digest(texts.encode(errors='backslashreplace'))[5:21]}"


def cell_content(cell: types.CellType) -> object:
    """Returns what a closure's cell holds, or None if it is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_a_method(value: object) -> bool:
    return issubclass(type(value), types.FunctionType | property | staticmethod | classmethod)


def _is_written_in_c(cls: type) -> bool:
    # pybind11's types lack the flag.
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or type(vars(cls).get("__new__")) is types.BuiltinFunctionType


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _text_of_code(code: types.CodeType) -> str:
    constants = [_text_of_constant(each) for each in code.co_consts]
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return repr((code.co_code, code.co_exceptiontable, constants, code.co_names, code.co_varnames, arguments))


def _text_of_constant(constant: object) -> str:
    if isinstance(constant, types.CodeType):
        return _text_of_code(constant)
    # A set's order follows the hash seed.
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)

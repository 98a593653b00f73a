"""Writes down a value that a kernel reads, as text that is the same in every process and changes with the value."""

import dataclasses
import enum
import inspect
import numbers
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import triton.language as tl

from kernelcache.errors import Uncacheable
from kernelcache.integrations.triton.details import is_jit_function

# What these modules compute depends only on its arguments, but for the builtins below.
_PURE_MODULES = frozenset(
    (
        *("builtins", "math", "operator", "_operator", "copy", "itertools", "functools", "_functools"),
        *("abc", "collections", "dataclasses", "enum", "reprlib", "types", "typing"),
    )
)
IMPURE_BUILTINS = frozenset(("open", "input", "eval", "exec", "globals", "id", "hash", "__import__"))
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_SEQUENCES = (tuple, list)
# The library classes that hold nothing but what `Writer` reads of an instance.
_TRANSPARENT_BASES = (object, int, float, str, tuple, list, dict, set, frozenset, types.SimpleNamespace)
_MODULES_OF_STATELESS_BASES = ("abc", "enum", "typing")


def is_tritons(module: str) -> bool:
    """Whether a module is Triton's code, which its digest covers. Its knobs are settings, and are not covered."""
    return module.partition(".")[0] == "triton" and module != "triton.knobs"


def is_trusted(module: str) -> bool:
    """Whether a module's members can be told by their names."""
    return module in _PURE_MODULES or is_tritons(module)


def home_of(value: Any) -> str:
    """Names the module whose code defines a value. `functools.wraps` and Triton's aggregates change `__module__`."""
    if is_jit_function(value):
        value = getattr(value, "__func__", value).fn
    if isinstance(value, types.FunctionType):
        return str(value.__globals__.get("__name__", ""))
    if isinstance(value, types.ModuleType):
        return value.__name__
    is_named = isinstance(value, type | types.BuiltinFunctionType)
    return str((value if is_named else type(value)).__module__ or "")


def closure_of(function: types.FunctionType) -> dict[str, object]:
    """Returns the variables of a function's closure that have a value."""
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with suppress(ValueError):
            closure[name] = cell.cell_contents
    return closure


def is_plain(value: Any) -> bool:
    """Whether a value's own text says all there is to it, so that Triton's hash of that text covers it."""
    if type(value) in _SCALARS:
        return True
    if isinstance(value, tl.constexpr):
        return is_plain(value.value)
    if type(value) in _SEQUENCES or isinstance(value, tl.tuple):
        return all(map(is_plain, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return all(map(is_plain, value)) and not any(_members(type(value)))
    kind = type(value)
    if (kind.__module__, kind.__name__) == ("torch", "dtype"):
        return True
    if isinstance(value, numbers.Number):
        return home_of(value) in ("numpy", "fractions", "decimal")
    return is_tritons(home_of(value)) and not callable(value) and " at 0x" not in repr(value)


def passes_for_another(value: Any) -> bool:
    """Whether a plain constexpr argument prints as another value does, as "1" does. Triton hashes only that text."""
    if type(value) is str:
        is_word = value.isidentifier() or not value
        return not is_word or value in ("True", "False", "None", "inf", "nan") or tl.dtype.is_dtype(value)
    return type(value) not in _SCALARS and isinstance(value, numbers.Number)


class Writer:
    """Writes values. `write_function` gives the text of each of the user's functions that is found in one."""

    def __init__(self, write_function: Callable[[Any], str]) -> None:
        self._write_function = write_function
        self._enclosing: list[int] = []
        # The modules, functions and classes of Triton and of Python that have been written by their names alone.
        self.named: list[Any] = []

    def text(self, value: Any) -> str:
        """Returns a value's text, or raises Uncacheable."""
        if id(value) in self._enclosing:
            return f"(itself, {self._enclosing.index(id(value))})"
        self._enclosing.append(id(value))
        try:
            return self._text(value)
        finally:
            self._enclosing.pop()

    def _text(self, value: Any) -> str:
        if isinstance(value, tl.constexpr):
            return self.text(value.value)
        if isinstance(value, types.ModuleType):
            if not is_trusted(value.__name__):
                raise Uncacheable(f"the whole module {value.__name__}")
            self.named.append(value)
            return value.__name__
        if is_plain(value):
            return str(value) if isinstance(value, tl.dtype) else " ".join(repr(value).splitlines())
        if type(value) in (*_SEQUENCES, tl.tuple, dict, set, frozenset):
            return type(value).__name__ + self._contents(value)
        if isinstance(value, staticmethod | classmethod):
            return self.text(value.__func__)
        if isinstance(value, property):
            return self.text(value.fget)
        owner = getattr(value, "__self__", None) if callable(value) else None
        if owner is not None and not isinstance(owner, types.ModuleType):
            method = self.text(value.__func__) if hasattr(value, "__func__") else value.__name__
            return f"{method} of {self.text(owner)}"
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType) or is_jit_function(value):
            return self._code(value)
        return self._instance(value)

    def _code(self, value: Any) -> str:
        """Writes a function or a class."""
        home, name = home_of(value), value.__name__
        if is_trusted(home) and not (home == "builtins" and name in IMPURE_BUILTINS):
            # One of the library's decorators may have wrapped the user's function.
            wrapped = getattr(value, "__wrapped__", None)
            self.named += [] if wrapped else [value]
            return self.text(wrapped) if wrapped else f"{home}.{name}"
        if home.partition(".")[0] in sys.stdlib_module_names or isinstance(value, types.BuiltinFunctionType):
            raise Uncacheable(f"what {home}.{name} gives")
        if not isinstance(value, type):
            return self._write_function(value)
        members = list(_members(value))
        if any(isinstance(each, types.MethodDescriptorType | types.WrapperDescriptorType) for _, each in members):
            raise Uncacheable(f"a {name}")
        return f"{name}({', '.join(f'{member}={self.text(each)}' for member, each in members)})"

    def _instance(self, value: Any) -> str:
        kind = type(value)
        for base in kind.__mro__:
            is_library = is_tritons(base.__module__) or base.__module__.partition(".")[0] in sys.stdlib_module_names
            if is_library and base not in _TRANSPARENT_BASES and base.__module__ not in _MODULES_OF_STATELESS_BASES:
                raise Uncacheable(f"a {kind.__name__}")
        of_class = self.text(kind)
        if isinstance(value, enum.Enum):
            return f"{value.name}={self.text(value.value)} of {of_class}"
        slots = [name for name, each in inspect.getmembers(kind) if isinstance(each, types.MemberDescriptorType)]
        state = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        return f"{self._contents(value)}{self._contents(state | getattr(value, '__dict__', {}))} of {of_class}"

    def _contents(self, value: Any) -> str:
        """Writes what a value holds as a container or a scalar, whatever its subclass."""
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.text(key)}: {self.text(each)}" for key, each in value.items()) + "}"
        if isinstance(value, set | frozenset):
            return "{" + ", ".join(sorted(map(self.text, value))) + "}"
        if isinstance(value, (*_SEQUENCES, tl.tuple)):
            return "(" + ", ".join(map(self.text, value)) + ")"
        return next((base.__repr__(value) for base in (int, float, str) if isinstance(value, base)), "")


def _members(kind: type) -> Iterator[tuple[str, object]]:
    """Yields the attributes and methods that the user wrote in a class and its bases."""
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    has_generated_methods = is_named_tuple or dataclasses.is_dataclass(kind)
    for base in kind.__mro__:
        if is_trusted(base.__module__):
            continue
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            # From Python 3.14 on, a class's annotations are a function.
            if name.startswith("__annotate"):
                continue
            if isinstance(function, types.FunctionType):
                code = inspect.unwrap(function).__code__
                is_generated = has_generated_methods and code.co_filename.startswith("<")
                is_users = not is_generated and not is_trusted(home_of(inspect.unwrap(function)))
            elif name.startswith("_") and name.endswith("_"):
                # An IntEnum is given some of int's own methods.
                is_special = name.startswith("__") and not issubclass(kind, enum.Enum)
                is_users = is_jit_function(member) or (is_special and inspect.ismethoddescriptor(member))
            else:
                # The rest give access to an instance's own fields, or are Python's bookkeeping.
                is_field = inspect.isdatadescriptor(member) and not isinstance(member, property)
                is_users = not is_field and name not in ("_abc_impl", "_fields", "_field_defaults", "__match_args__")
            if is_users:
                yield name, member

"""Finds the globals that a kernel reads, and tells those that Triton's digest covers from those that it leaves out.

Triton hashes the Triton functions that a kernel names, and since 3.5 the constexprs that they read by a bare name. It
leaves out `module.NAME`, whatever else a constexpr function reads, a dtype or a builtin under an alias, a called
function's defaults, and a function that is held in another value.
"""

import ast
import dis
import inspect
import os
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelcache.entries.key import digest
from kernelcache.errors import Uncacheable
from kernelcache.integrations.triton.details import is_jit_function, listed, readable
from kernelcache.integrations.triton.global_values import (
    IMPURE_BUILTINS,
    Writer,
    closure_of,
    home_of,
    is_plain,
    is_tritons,
    is_trusted,
    passes_for_another,
)
from kernelcache.support.job_signals import passed_on

_HASHES_CONSTEXPRS = not triton.__version__.startswith("3.4.")
# Any name for one of these is as good as another, since no other module could stand in for it.
_LANGUAGES = ("triton", "triton.language", "triton.experimental.gluon", "triton.experimental.gluon.language")
# A kernel that reaches more of Python's own functions than this has wandered into a library.
_MAX_PYTHON_FUNCTIONS = 100
_MAX_VALUE_LENGTH = 200
_MISSING = object()
# By a function's digest and a name in it: the digest of the function that the name first stood for.
_first_called: dict[tuple[str, str], str] = {}


@dataclass(frozen=True)
class Globals:
    """What a kernel reads from outside its arguments, as lines of `name: value`."""

    hashed: str = ""
    unhashed: str = ""
    # Whether it uses a builtin or a module under a name that another program, with the same digest, may bind otherwise.
    relies_on_names: bool = False
    # The kernel, and then the user's other functions that it can run.
    functions: list[Any] = field(default_factory=list, compare=False)
    # The functions, classes and modules of Triton and of Python that those use.
    library: list[Any] = field(default_factory=list, compare=False)

    @property
    def called(self) -> list[Any]:
        """The user's Triton functions that the kernel can call."""
        return list(filter(is_jit_function, self.functions[1:]))

    def details(self) -> dict[str, str]:
        """Returns the detail that shows those in Triton's digest, if there are any."""
        return {"globals": self.hashed} if self.hashed else {}

    def parts(self) -> dict[str, str]:
        """Returns the key part that holds the others. With none it is left out, which keeps stored ids valid."""
        return {"other globals": self.unhashed} if self.unhashed else {}


def globals_of_source(source: Any) -> Globals:
    """Returns what the source that `triton.compile` is given reads. A file of IR reads nothing."""
    if not hasattr(source, "fn"):
        return Globals()
    constants = sorted(source.constants.items())
    return globals_of(source.fn, [(source.fn.arg_names[path[0]], value) for path, value in constants])


@passed_on
def globals_of(kernel: Any, constants: Iterable[tuple[str, object]] = ()) -> Globals:
    """Returns what a kernel reads, given its constexpr arguments by name. Raises Uncacheable if that cannot be known.

    Triton must have hashed the kernel already. With no kernel, it writes out the values and all that they read.
    """
    try:
        return _Search(kernel).run(constants)
    except Uncacheable as reason:
        raise Uncacheable(f"it reads {reason}, which no key can hold") from None
    # The user's properties are run, and may raise anything.
    except Exception as error:
        raise Uncacheable(f"its globals cannot be read ({error!r})") from None


class _Reference(NamedTuple):
    """A name, with the attributes and the constant subscripts that follow it. A subscript is a tuple of one."""

    name: str
    steps: tuple[str | tuple[Any], ...]


class _Source(NamedTuple):
    """What the text of one function says."""

    references: tuple[_Reference, ...]
    parameters: frozenset[str]
    assigned: frozenset[str]
    imported: tuple[str, ...]
    # The parameters whose defaults are not literals, each with its expression if that is a reference.
    computed_defaults: tuple[tuple[str, _Reference | None], ...]


class _Search:
    """Follows one kernel's references, in an order that its source alone decides."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._writer = Writer(self._write_function)
        # The functions to search, by id, and those among them that Triton's digest covers.
        self._functions: dict[int, Any] = {}
        self._in_digest: set[int] = set()
        self._hashed: set[tuple[str, str]] = set()
        # By the id of the scope, since two modules may use one name.
        self._unhashed: dict[tuple[int, str], str] = {}
        self._library: list[Any] = []
        self._relies_on_names = False

    def run(self, constants: Iterable[tuple[str, object]]) -> Globals:
        """Searches the kernel and all that it reaches."""
        if self._kernel is not None:
            self._follow(self._kernel, is_in_digest=True)
        for number, (name, value) in enumerate(constants):
            if is_jit_function(value) and self._kernel is not None:
                self._follow(value, is_in_digest=True)
            elif not is_plain(value) or passes_for_another(value):
                self._note(number, name, value)
        searched: set[int] = set()
        while pending := [each for key, each in self._functions.items() if key not in searched]:
            for function in pending:
                searched.add(id(function))
                self._search(function)
        unhashed = listed((name, text) for (_, name), text in self._unhashed.items())
        functions, library = list(self._functions.values()), [*self._library, *self._writer.named]
        return Globals(listed(sorted(self._hashed)), unhashed, self._relies_on_names, functions, library)

    def _follow(self, function: Any, *, is_in_digest: bool) -> None:
        function = getattr(function, "__func__", function)
        if function is self._kernel or not is_tritons(home_of(function)):
            self._functions.setdefault(id(function), function)
            if is_in_digest:
                self._in_digest.add(id(function))
        else:
            self._library.append(function)

    def _write_function(self, function: Any) -> str:
        self._follow(function, is_in_digest=False)
        if sum(not is_jit_function(each) for each in self._functions.values()) > _MAX_PYTHON_FUNCTIONS:
            raise Uncacheable(f"what more than {_MAX_PYTHON_FUNCTIONS} Python functions give")
        text = f"{source_of(function)} {getattr(function, 'noinline', None)}"
        return f"{function.__name__} {digest(text.encode())}"

    def _note(self, scope: int, name: str, value: object) -> None:
        try:
            text = "(not defined)" if value is _MISSING else self._writer.text(value)
        except Uncacheable as reason:
            raise Uncacheable(f"{reason} through {name}") from None
        if len(text) > _MAX_VALUE_LENGTH:
            text = f"{text[:_MAX_VALUE_LENGTH]}... {digest(text.encode())}"
        self._unhashed[scope, name] = text

    def _search(self, function: Any) -> None:
        python = function.fn if is_jit_function(function) else function
        source = _parsed(source_of(function))
        if module := next((each for each in source.imported if not is_trusted(each)), None):
            raise Uncacheable(f"the module {module} by an import in {python.__name__}")
        closure = closure_of(python)
        for reference in source.references:
            scope = closure if reference.name in closure else python.__globals__
            if reference.name not in scope:
                if reference.name in IMPURE_BUILTINS and reference.name in _globals_loaded_by(python.__code__):
                    raise Uncacheable(f"what {reference.name} gives")
            elif scope is closure:
                self._read(function, id(function), reference, closure[reference.name])
            elif not _is_local(function, source, reference.name):
                self._read(function, id(scope), reference, scope[reference.name])
        # The kernel's own defaults are among its arguments.
        if function is not self._kernel:
            self._read_defaults(python, source)

    def _read_defaults(self, python: Any, source: _Source) -> None:
        """Notes the defaults that the source does not spell out, as it does `1` or `tl.float32`."""
        for name, default in source.computed_defaults:
            value = inspect.signature(python, follow_wrapped=False).parameters[name].default
            if default and default.steps and _is_known_by_name(default.name, python.__globals__.get(default.name)):
                self._library.append(value)
                continue
            self._note(id(python), f"{python.__name__}({name})", value)

    def _read(self, function: Any, scope: int, reference: _Reference, value: Any) -> None:
        """Follows a reference from the value of its name, and notes where it ends."""
        path = name = reference.name
        is_seen_by_triton = id(function) in self._in_digest
        for number, step in enumerate(reference.steps):
            if isinstance(value, ModuleType) and is_trusted(value.__name__) and step != "knobs":
                self._read_member(scope, path, value, reference.steps[number:])
                break
            if isinstance(step, str):
                if isinstance(value, tl.constexpr | tl.dtype) or is_jit_function(value) or value is _MISSING:
                    break
                value, path, name = getattr(value, step, _MISSING), f"{path}.{step}", step
            elif type(value) is dict or value is os.environ:
                value, path, is_seen_by_triton = value.get(step[0], _MISSING), f"{path}[{step[0]!r}]", False
            else:
                break
        else:
            self._library += [value] if isinstance(value, ModuleType) or _is_known_by_name(name, value) else []
        if is_seen_by_triton and is_jit_function(value) and not hasattr(value, "__self__"):
            self._follow(value, is_in_digest=True)
            # Triton makes a digest only once, and the name may have been bound again since.
            if _first_called.setdefault((function.cache_key, path), value.cache_key) != value.cache_key:
                self._note(scope, path, value)
        elif is_seen_by_triton and path == reference.name and _has_hashed(function, name, value):
            self._hashed.add((name, readable(value)))
        elif not _is_known_by_name(name, value):
            self._note(scope, path, value)
        elif not isinstance(value, ModuleType) or value.__name__ not in _LANGUAGES:
            self._relies_on_names = True

    def _read_member(self, scope: int, path: str, value: Any, steps: Iterable[str | tuple[Any]]) -> None:
        """Follows a reference into a trusted module, and notes a function that has been put in another's place."""
        name = ""
        for step in steps:
            if not (isinstance(value, ModuleType) and isinstance(step, str)):
                break
            value, path, name = getattr(value, step, _MISSING), f"{path}.{step}", step
        self._library.append(value)
        if not (inspect.isfunction(value) or is_jit_function(value)):
            return
        if not is_trusted(home_of(inspect.unwrap(value))) or (value.__name__ != name and hasattr(tl, name)):
            self._note(scope, path, value)


def _has_hashed(function: Any, name: str, value: object) -> bool:
    """Whether a function's digest has the present value of a global. Triton makes the digest only once."""
    if not (_HASHES_CONSTEXPRS and isinstance(value, tl.constexpr) and is_plain(value)):
        return False
    is_free = name in function.fn.__code__.co_freevars
    return any(
        each == name and (is_free or scope is function.fn.__globals__) and repr(hashed) == repr(value)
        for (each, _), (hashed, scope) in function.used_global_vals.items()
    )


def _is_known_by_name(name: str, value: Any) -> bool:
    """Whether a name stands for the part of Triton or of Python that it suggests, so that the source says it all."""
    if isinstance(value, ModuleType):
        module = value.__name__
        return module in _LANGUAGES or (is_trusted(module) and name.endswith(module.rpartition(".")[2]))
    if hasattr(tl, name):
        return getattr(tl, name) is value
    return getattr(value, "__name__", None) == name and is_tritons(home_of(inspect.unwrap(value)))


def _is_local(function: Any, source: _Source, name: str) -> bool:
    """Whether a function's own variable hides the global of that name wherever the name is read."""
    if name not in source.parameters and name not in source.assigned:
        return False
    python = function.fn if is_jit_function(function) else function
    # Unlike Python, Triton reads the global until the variable has been assigned.
    if python is not function and name not in source.parameters and isinstance(python.__globals__[name], tl.constexpr):
        return False
    return name not in _globals_loaded_by(python.__code__)


@lru_cache(maxsize=1024)
def _globals_loaded_by(code: CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_globals_loaded_by(each) for each in code.co_consts if isinstance(each, CodeType)))


def source_of(function: Any) -> str:
    """Returns a function's source. Triton compiles `src`, which a program may have replaced."""
    if is_jit_function(function):
        return str(function.src)
    try:
        if function.__code__.co_name != "<lambda>":
            return textwrap.dedent(inspect.getsource(function.__code__))
    except OSError:
        pass
    raise Uncacheable(f"the function {function.__name__}, whose source cannot be found")


@lru_cache(maxsize=1024)
def _parsed(text: str) -> _Source:
    definition = ast.parse(text).body[0]
    if not isinstance(definition, ast.FunctionDef):
        raise Uncacheable("a function that is not made by `def`")
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    imported = [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    imported += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    given = definition.args
    defaults = [
        *zip([*given.posonlyargs, *given.args][::-1], given.defaults[::-1]),
        *zip(given.kwonlyargs, given.kw_defaults),
    ]
    return _Source(
        tuple(dict.fromkeys(each for statement in definition.body for each in _references_in(statement))),
        frozenset(node.arg for node in (*ast.walk(given), *nodes) if isinstance(node, ast.arg)),
        frozenset(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)),
        tuple(imported),
        tuple(
            (each.arg, _reference(default)) for each, default in defaults if default and any(_references_in(default))
        ),
    )


def _references_in(node: ast.AST) -> Iterator[_Reference]:
    if reference := _reference(node):
        yield reference
    else:
        for child in ast.iter_child_nodes(node):
            yield from _references_in(child)


def _reference(node: ast.AST) -> _Reference | None:
    """Reads an expression such as `cfg.sizes["block"]`, or returns None for any other kind."""
    steps: list[str | tuple[Any]] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            steps.append(node.attr)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            steps.append((node.slice.value,))
        else:
            return None
        node = node.value
    return _Reference(node.id, tuple(reversed(steps)))

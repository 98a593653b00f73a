"""Tells the manager what Triton is building. Triton itself gives it only a digest and a file's name."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

from triton.compiler import compiler
from triton.runtime import build

from kernelcache.errors import NotRecognised
from kernelcache.integrations.triton.origin import ADAPTER, LIBRARY

# Our own frames, and those of a subclass of the manager, come before Triton's.
_FRAMES_SEARCHED = 8


class Compile(NamedTuple):
    """What `triton.compile` makes its digest from, under the names of its variables."""

    src: Any
    backend: Any
    options: Any
    env_vars: Mapping[str, str]

    @property
    def target(self) -> Any:
        """The GPU that it compiles for."""
        return self.backend.target


_compile: ContextVar[Compile | None] = ContextVar("compile", default=None)
# The arguments of the function that builds a C library.
_library: ContextVar[Mapping[str, Any] | None] = ContextVar("library", default=None)
_is_in_scope = ContextVar("is_in_scope", default=False)


def install() -> None:
    """Wraps the functions that build kernels and libraries. Raises NotRecognised if it cannot."""
    # `compile` calls this under whichever name it was called itself. Triton 3.4 lacks it.
    if hasattr(compiler, "get_cache_key"):
        ADAPTER.wrap((compiler, "get_cache_key", _note_compile), library=LIBRARY)
    builder = "_compile_so" if hasattr(build, "_compile_so") else "compile_module_from_src"
    for module, name, wrapper in ((compiler, "compile", _compile_in_scope), (build, builder, _build_in_scope)):
        original = getattr(module, name, None)
        ADAPTER.wrap((module, name, wrapper), library=LIBRARY)
        rebind(name, original, getattr(module, name))


def rebind(name: str, original: object, replacement: object) -> None:
    """Replaces a function in each of Triton's modules that has it."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] == "triton" and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)


def is_in_scope() -> bool:
    """Whether a claim will end if its build fails. It will not if Triton was called by a name that is not wrapped."""
    return _is_in_scope.get()


def compile_of(filename: str) -> Compile | None:
    """Returns the compile that asks for a group of files, or None if it is not `triton.compile` that asks."""
    call = _compile.get()
    _compile.set(None)
    if call is None and (variables := unwrapped_call(compiler)) is not None:
        if not all(name in variables for name in Compile._fields):
            raise NotRecognised(f"the compile function of {LIBRARY} is not recognised")
        call = Compile(*(variables[name] for name in Compile._fields))
    return call if call and call.src.name.startswith(filename.removesuffix(".json")) else None


def library_of(filename: str) -> Mapping[str, Any] | None:
    """Returns the arguments of the build that asks for a file. Other programs keep files in Triton's folder too."""
    arguments = _library.get() or unwrapped_call(build, "src", "name")
    return arguments if arguments and filename.startswith(arguments["name"]) else None


def unwrapped_call(module: ModuleType, *names: str) -> Mapping[str, Any] | None:
    """Returns the variables of the function of a module that has called the manager, if these are among them.

    TRITON_CACHE_MANAGER imports this adapter from inside the first such call, which no wrapper can then see.
    """
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), _FRAMES_SEARCHED):
        if frame.f_globals is vars(module):
            return frame.f_locals if all(name in frame.f_locals for name in names) else None
    return None


def _note_compile(original: Callable[..., str], src: Any, backend: Any, options: Any, /, env_vars: Any) -> str:
    key = original(src, backend, options, env_vars=env_vars)
    _compile.set(Compile(src, backend, options, env_vars))
    return key


def _compile_in_scope(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    with ADAPTER.scope(), holding(_is_in_scope, True):
        return original(*arguments, **keywords)


def _build_in_scope(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    given = dict(zip(inspect.signature(original).parameters, arguments)) | keywords
    with holding(_library, given):
        return _compile_in_scope(original, *arguments, **keywords)


@contextmanager
def holding(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Gives a context variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)

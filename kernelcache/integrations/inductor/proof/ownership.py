"""Tells torch's own code from foreign code. It goes by where the code was loaded from, since a name can be copied."""

import functools
import os
import sys
import types
from collections.abc import Iterable
from typing import Any

import torch

from kernelcache.integrations.inductor.proof.captured import CACHED_FUNCTION, cell_content

OPS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
# Ops in these namespaces are torch's own, so its key covers their Python.
NAMESPACES = frozenset(
    (
        *("aten", "prim", "prims", "rngprims", "debugprims", "inductor", "inductor_prims", "higher_order"),
        *("profiler", "streams", "export", "flex_lib", "torch_attn", "_native"),
        *("c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"),
        *("_dtensor", "device_mesh", "fsdp", "symm_mem"),
        *("mkl", "mkldnn", "onednn", "quantized", "_quantized", "quantized_decomposed"),
    )
)
# Torch's key has a digest of its files. The versions of the others are among the facts of the process.
_TORCH = ("torch", "functorch", "torchgen", "sympy", "mpmath", "triton", "kernelcache")
# Torch's modules import names from these too, so finding one there is no sign of a patch.
_IMPORTED_BY_TORCH = (
    *("numpy", "typing_extensions", "networkx", "jinja2", "filelock", "fsspec", "setuptools", "optree", "opt_einsum"),
    *("tabulate", "tqdm", "yaml", "dill", "packaging", "pynvml", "psutil", "redis", "z3", "pybind11_builtins"),
)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PARTIALS = (functools.partial, functools.partialmethod)
_WRAPPERS = frozenset(
    map(id, (staticmethod, classmethod, CACHED_FUNCTION, types.MethodType, property, tuple, list, *_PARTIALS))
)
# The files whose functions have proved not to be foreign.
_own_files: set[str] = set()
# By id, since a metaclass can change how its classes compare. Holding the class keeps the id its own.
_classes: dict[int, tuple[bool, type]] = {}


def is_torchs(code: Any) -> bool:
    """Whether a function, a class or a module is torch's own, or of a package that torch compiles with."""
    return _package_of(code) in _TORCH


def is_foreign(code: Any) -> bool:
    """Whether a function, a class or a module is one that torch would not have by itself."""
    package = _package_of(code)
    if package in _TORCH or package in _IMPORTED_BY_TORCH:
        return False
    # A mock is the standard library's, but does what the job says.
    return package not in sys.stdlib_module_names or (package == "unittest" and _is_a_mock(code))


def is_custom_op(value: object) -> bool:
    """Whether a value is an op that torch does not define."""
    if isinstance(value, torch._ops.HigherOrderOperator):
        return not is_torchs(type(value))
    overloads = getattr(value, "overloadpacket", value) if isinstance(value, OPS) else None
    if not isinstance(overloads, torch._ops.OpOverloadPacket):
        return False
    name = overloads._qualified_op_name
    # A job can define an op in one of torch's namespaces too.
    is_own_namespace = name.partition("::")[0] in NAMESPACES
    return not is_own_namespace or (not name.startswith("aten::") and foreign_code_in(fake_of(name)) is not None)


def fake_of(name: str) -> Any:
    """Returns the Python function that has been registered to give an op's fake results, or None."""
    if defined := torch._library.custom_ops.OPDEFS.get(name):
        return defined._abstract_fn or defined._init_fn
    entry = torch._library.simple_registry.singleton._data.get(name)
    kernel = entry and entry.fake_impl.kernel
    return kernel.func if kernel else None


def foreign_code_in(value: Any, cleared: dict[int, object] | None = None) -> Any:
    """Returns the foreign function, class or object that a value is, wraps or lists. Returns None if there is none.

    `cleared` gathers, by id, the values that have none. Calls that share it look at each of those only once.
    """
    cleared = {} if cleared is None else cleared
    seen, waiting = {}, [value]
    while waiting:
        each = waiting.pop()
        if id(each) in cleared or id(each) in seen:
            continue
        seen[id(each)], kind = each, type(each)
        if kind is types.FunctionType:
            # The set is the quick way, for tens of thousands of torch's functions.
            if (file := each.__code__.co_filename) not in _own_files and is_foreign(each):
                return each
            if each.__closure__:
                waiting += map(cell_content, each.__closure__)
            if file == "<string>" and _is_written_by_inductor(each):
                waiting.append(each.__globals__.get("fn"))
        elif id(kind) in _WRAPPERS:
            waiting += _wrapped_by(each)
        elif kind is types.BuiltinFunctionType:
            if is_foreign(each):
                return each
        elif issubclass(kind, type):
            if is_foreign_class(each):
                return each
        elif is_foreign_class(kind) and not issubclass(kind, types.ModuleType | torch.Tensor):
            return each
    cleared |= seen
    return None


def is_plainly_own(function: types.FunctionType) -> bool:
    """Whether a function is from a file that is known to be torch's, and wraps nothing. False may mean either."""
    return function.__closure__ is None and function.__code__.co_filename in _own_files


def is_foreign_class(cls: type) -> bool:
    """Does what `is_foreign` does, and remembers the answer."""
    if id(cls) not in _classes:
        _classes[id(cls)] = is_foreign(cls), cls
    return _classes[id(cls)][0]


def _wrapped_by(value: Any) -> Iterable[object]:
    """Lists what a decorator, a partial, a method or a short list of them holds."""
    kind = type(value)
    if kind in (staticmethod, classmethod, CACHED_FUNCTION):
        return (value.__wrapped__,)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is property:
        return value.fget, value.fset
    if kind in _PARTIALS:
        return value.func, *value.args, *value.keywords.values()
    return list(value)


def name_of(code: Any) -> str:
    """Names some code in a message."""
    if type(code) is types.FunctionType:
        return code.__code__.co_qualname
    return str(getattr(code, "__qualname__", type(code).__qualname__))


def _package_of(code: Any) -> str:
    """Returns the top-level package that some code came from, or "" if it only claims one."""
    if type(code) is types.FunctionType:
        module, file = code.__globals__.get("__name__"), code.__code__.co_filename
        if file == code.__globals__.get("__file__"):
            if _package_named(str(module), file) in _TORCH:
                _own_files.add(file)
        elif not _is_generated(code):
            return "torch" if _is_written_by_inductor(code) else ""
    elif issubclass(type(code), types.ModuleType):
        module, file = code.__name__, vars(code).get("__file__")
    else:
        # A method in C has no module of its own.
        owner = getattr(code, "__self__", None) if type(code) is types.BuiltinFunctionType else None
        module = code.__module__ or (owner if isinstance(owner, type) else type(owner)).__module__
        file = None
    return _package_named(str(module), file)


@functools.cache
def _package_named(module: str, file: str | None) -> str:
    package = module.partition(".")[0]
    if package.startswith("namedtuple_"):
        return "collections"
    is_shadow = package in sys.stdlib_module_names and file and not file.startswith(("<", _STANDARD_LIBRARY))
    return "" if is_shadow else package


def _is_generated(function: types.FunctionType) -> bool:
    """Whether it is frozen into Python, or one of the methods that a dataclass or a named tuple is given."""
    code = function.__code__
    return code.co_filename.startswith("<frozen ") or (code.co_filename == "<string>" and _is_method_of_a_record(code))


def _is_written_by_inductor(function: types.FunctionType) -> bool:
    """Whether it is one of the methods that Inductor makes from text: a memo of another, or an op's default."""
    code, names = function.__code__, function.__globals__
    is_memo = "fn" in names and vars(function).get("__wrapped__") is names["fn"] and "__setattr__" in code.co_names
    return code.co_filename == "<string>" and "__name__" not in names and (is_memo or code.co_names == ("_default",))


def _is_method_of_a_record(code: types.CodeType) -> bool:
    return code.co_name.startswith("__") or (code.co_name == "<lambda>" and "_tuple_new" in code.co_names)


def _is_a_mock(code: Any) -> bool:
    return isinstance(code, type) and any(base.__name__ == "NonCallableMock" for base in code.__mro__)

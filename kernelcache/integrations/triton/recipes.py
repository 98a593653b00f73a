"""A Triton kernel's recipe: where its function can be imported, and how it was specialised.

It holds no IR, since Triton's front end already depends on the target.
"""

import os
from collections.abc import Callable
from typing import Any

import triton.language as tl

from kernelcache.compilers.triton_recipe import RECIPE_KIND, RECIPE_VERSION
from kernelcache.entries.entry import Recipe
from kernelcache.integrations.triton.calls import Compile
from kernelcache.integrations.triton.details import chosen_options, is_jit_function
from kernelcache.integrations.triton.globals_read import Globals

_INDUCTORS_MODULES = "torch._inductor.runtime.compile_tasks."


class NotRepeatable(Exception):
    """Another process cannot repeat a compile. The message says why."""


def recipe_of(call: Compile, read: Globals) -> Recipe:
    """Makes the recipe of a compile, or raises NotRepeatable."""
    function = getattr(call.src, "fn", None)
    if function is None:
        raise NotRepeatable("it was compiled from a file of IR")
    if call.target.backend != "cuda":
        raise NotRepeatable("it was not compiled for an NVIDIA GPU")
    module, name = _place_of(function)
    options = chosen_options(call)
    if "extern_libs" in options:
        raise NotRepeatable("it links a library by its path")
    data = {
        "module": module,
        "function": name,
        "function_key": function.cache_key,
        "parameters": list(function.arg_names),
        "signature": _encode(call.src.signature),
        "constexprs": _encode(call.src.constants),
        "attributes": _encode(call.src.attrs),
        "options": _encode(options),
        "environment": dict(sorted(call.env_vars.items())),
    }
    if read.unhashed:
        data["other_globals"] = read.unhashed
    return Recipe(RECIPE_KIND, RECIPE_VERSION, data)


def is_inductors(source: Any) -> bool:
    """Whether torch.compile generated the source that `triton.compile` is given."""
    return hasattr(source, "fn") and (source.fn.fn.__module__ or "").startswith(_INDUCTORS_MODULES)


def decode(value: Any, find_function: Callable[[str, str], object]) -> Any:
    """Reads one of a recipe's values. `find_function` takes a module's name and a function's."""
    if value is None or isinstance(value, bool | str):
        return value
    match value:
        case ["int", text]:
            return int(text)
        case ["float", text]:
            return float(text)
        case ["dtype", name]:
            return tl.dtype(name)
        case ["function", module, name]:
            return find_function(module, name)
        case ["constexpr", inner]:
            return tl.constexpr(decode(inner, find_function))
        case ["list", *items]:
            return [decode(item, find_function) for item in items]
        case ["tuple", *items]:
            return tuple(decode(item, find_function) for item in items)
        case ["dict", *pairs]:
            return dict(decode(pair, find_function) for pair in pairs)
    raise NotRepeatable(f"its recipe cannot be read ({value!r:.80})")


def _encode(value: Any) -> Any:
    """Writes a value with its exact type. Triton hashes its text, and a subclass's may differ, so none will do."""
    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind in (int, float):
        return [kind.__name__, repr(value)]
    if kind in (list, tuple):
        return [kind.__name__, *map(_encode, value)]
    if kind is dict:
        return ["dict", *map(_encode, value.items())]
    if kind is tl.dtype:
        return ["dtype", value.name]
    if kind is tl.constexpr:
        return ["constexpr", _encode(value.value)]
    if is_jit_function(value):
        return ["function", *_place_of(value)]
    raise NotRepeatable(f"a recipe cannot hold its argument of the type {kind.__name__}")


def _place_of(function: Any) -> tuple[str, str]:
    """Returns the module from which another process can import a function, and its name there."""
    module, name, scope = function.fn.__module__ or "", function.fn.__qualname__, function.fn.__globals__
    if module.startswith(_INDUCTORS_MODULES):
        raise NotRepeatable("torch.compile generated it for one GPU; record one step on the other")
    if "<locals>" in name:
        raise NotRepeatable(f"{name} is defined inside a function, so it cannot be imported")
    if module in ("__main__", "__mp_main__", "<run_path>"):
        spec = scope.get("__spec__")
        module = spec.name if spec else os.path.basename(scope.get("__file__", "")).removesuffix(".py")
    if not all(part.isidentifier() for part in module.split(".")):
        raise NotRepeatable(f"{name} is not in a module that can be imported")
    return module, name

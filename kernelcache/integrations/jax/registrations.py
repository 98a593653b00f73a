"""Watches what a program registers with XLA. That changes how a module compiles, and is not in the module."""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelcache.errors import Uncacheable

_PASSES = ("register_xla_transform", "register_xla_transform_c_api")
# The custom calls that jaxlib registers for itself.
_JAXLIBS_OWN = re.compile(r"(lapack|blas|cpu|cu(solver|blas|sparse|dnn)?|hip\w*?|mosaic_gpu|triton|xla)_|__")
_NEVER_REGISTER = ("jax", "jaxlib", "kernelcache", "numpy", "scipy", *sys.stdlib_module_names)

_passes: set[str] = set()
# The custom calls that XLA may split along their first axes, and those that have a partitioner of their own.
_split_by_batch: set[str] = set()
_with_partitioner: set[str] = set()
# Whether JAX was imported before the adapter was there to watch.
_is_late = False


def install(jax: ModuleType, binding: Any) -> None:
    """Notes each registration from now on."""
    global _is_late
    _is_late = not getattr(jax.__spec__, "_initializing", False)
    if _is_late and _may_have_registered_a_pass():
        _passes.add("")
    watched = [(getattr(binding, "_xla", None), name, _passes) for name in _PASSES]
    watched.append((binding.xla_client, "register_custom_call_as_batch_partitionable", _split_by_batch))
    watched.append((binding.xla_client, "register_custom_call_partitioner", _with_partitioner))
    for owner, name, notes in watched:
        # Releases before 0.10.2 have no passes in Python.
        if register := getattr(owner, name, None):
            setattr(owner, name, functools.partial(_register, notes, register))


def has_python_passes() -> bool:
    """Whether XLA may run a pass that is written in Python."""
    return bool(_passes)


def partitioned_calls(module: Any) -> str:
    """Lists how XLA splits each of a module's custom calls among devices, but for jaxlib's. Raises Uncacheable."""
    names: set[str] = set()
    advance = importlib.import_module("jax._src.lib.mlir").ir.WalkResult.ADVANCE

    def note(operation: Any) -> Any:
        if operation.name == "stablehlo.custom_call":
            name = operation.attributes["call_target_name"].value
            is_typed = "mhlo.backend_config" in operation.attributes
            if name in _with_partitioner or ((is_typed or name in _split_by_batch) and not _JAXLIBS_OWN.match(name)):
                names.add(name)
        return advance

    module.operation.walk(note)
    if names & _with_partitioner:
        raise Uncacheable("the compiler calls back into Python for it")
    if names and _is_late:
        raise Uncacheable(f"how {min(names)} is partitioned is not known, as JAX was imported before kc.install()")
    return "\n".join(f"{name}: {'by batch' if name in _split_by_batch else 'whole'}" for name in sorted(names))


def _register(notes: set[str], register: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    notes.add(next((each for each in (*arguments, *options.values()) if isinstance(each, str)), ""))
    return register(*arguments, **options)


def _may_have_registered_a_pass() -> bool:
    """Whether any code that has run names the function that registers a pass. XLA has no list of them to ask for."""
    if "jax._src.xla_transform" not in sys.modules:
        return False
    # That of a notebook, or of `python -c`, cannot be read.
    if not getattr(sys.modules.get("__main__"), "__file__", None):
        return True
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in _NEVER_REGISTER:
            with suppress(OSError, KeyError, TypeError):
                path = Path(vars(module)["__file__"])
                if path.suffix != ".so" and b"register_hlo_module_transformation" in path.read_bytes():
                    return True
    return False

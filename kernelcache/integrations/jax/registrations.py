"""Watches what a program registers with XLA. That changes how a module compiles, and is not in the module."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax._src import lib
from jax._src.lib.mlir import ir

from kernelcache.cache.adapter import Wrapped
from kernelcache.errors import Uncacheable

# The custom calls that jaxlib registers for itself.
_JAXLIBS_OWN = re.compile(r"(lapack|blas|cpu|cu(solver|blas|sparse|dnn)?|hip\w*?|mosaic_gpu|triton|xla)_|__")
_NEVER_REGISTER = ("jax", "jaxlib", "kernelcache", "numpy", "scipy", *sys.stdlib_module_names)

passes: set[str] = set()
# The custom calls that XLA may split along their first axes, and those that have a partitioner of their own.
_split_by_batch: set[str] = set()
_with_partitioner: set[str] = set()
# Whether JAX was imported before the adapter was there to watch.
_IS_LATE = not getattr(jax.__spec__, "_initializing", False)


def watched() -> list[Wrapped]:
    """Lists the wrappers that note each registration. One that may have been made already is noted now."""
    if _IS_LATE and _may_have_registered_a_pass():
        passes.add("")
    functions = [
        (getattr(lib, "_xla", None), "register_xla_transform", passes),
        (getattr(lib, "_xla", None), "register_xla_transform_c_api", passes),
        (lib.xla_client, "register_custom_call_as_batch_partitionable", _split_by_batch),
        (lib.xla_client, "register_custom_call_partitioner", _with_partitioner),
    ]
    # Releases before 0.10.2 have no passes in Python.
    return [(owner, name, partial(_register, notes)) for owner, name, notes in functions if hasattr(owner, name)]


def operations_in(module: Any) -> list[Any]:
    """Lists a module's operations, at every depth."""
    operations = []

    def note(operation: Any) -> Any:
        operations.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    return operations


def partitioned_calls(module: Any) -> str:
    """Lists how XLA splits each of a module's custom calls among devices, but for jaxlib's. Raises Uncacheable."""
    names: set[str] = set()
    for call in (each for each in operations_in(module) if each.name == "stablehlo.custom_call"):
        name = call.attributes["call_target_name"].value
        if name in _with_partitioner:
            raise Uncacheable("the compiler calls back into Python for it")
        if ("mhlo.backend_config" in call.attributes or name in _split_by_batch) and not _JAXLIBS_OWN.match(name):
            names.add(name)
    if names and _IS_LATE:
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

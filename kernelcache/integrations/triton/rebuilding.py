"""The process in which `prewarm` rebuilds Triton kernels for one target. The user's modules are imported only here.

It calls `triton.compile` under the adapter, so each build has the key that a launch on that GPU will ask for.
"""

import importlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, combinations, islice
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars

from kernelcache.compilers.triton_recipe import why_not_imported
from kernelcache.errors import Uncacheable
from kernelcache.integrations.triton import manager
from kernelcache.integrations.triton.details import is_jit_function
from kernelcache.integrations.triton.globals_read import globals_of, globals_of_source
from kernelcache.integrations.triton.recipes import NotRepeatable, decode
from kernelcache.integrations.triton.stand_in import StandIn

# Autotuners and heuristics wrap a function, and seldom more than two deep.
_MAX_WRAPPERS = 16
# Orders in which a function and those that it calls are hashed, in search of the recorded digest.
_MAX_ORDERS = 32


def main(tasks_file: str, results_file: str) -> None:
    """Builds each recipe of a JSON file. It writes a line of JSON after each, so that a crash loses only the rest."""
    with open(tasks_file, encoding="utf-8") as file:
        tasks = json.load(file)
    manager.install(triton)
    # Also where there is a GPU, which `tl.target_info` would otherwise see in place of the target.
    triton.runtime.driver.set_active(StandIn(tasks["target"]))
    sys.path.insert(0, os.getcwd())
    functions = _Functions(tasks["modules"])
    with open(results_file, "w", encoding="utf-8") as results:
        for recipe in tasks["recipes"]:
            result: dict[str, object]
            try:
                result = {"has_changed": _build(recipe, functions)}
            except (NotRepeatable, Uncacheable) as reason:
                result = {"left_out": str(reason)}
            except Exception as error:
                result = {"failed": f"{type(error).__name__}: {error}"}
            print(json.dumps(result), file=results, flush=True)


class _Functions:
    """Finds functions in the modules that the user has named."""

    def __init__(self, allowed: list[str]) -> None:
        self._allowed = [*allowed, "triton.language"]
        # Why each module did not import. A second try would run its code again.
        self._faults: dict[str, str] = {}

    def find(self, module_name: str, name: str) -> Any:
        """Returns a jit function without its autotuner or heuristics, or raises NotRepeatable."""
        if reason := why_not_imported(module_name, self._allowed) or self._faults.get(module_name):
            raise NotRepeatable(reason)
        try:
            scope: object = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:
            self._faults[module_name] = f"{module_name} cannot be imported ({type(error).__name__}: {error})"
            raise NotRepeatable(self._faults[module_name]) from None
        *classes, last = name.split(".")
        for each in classes:
            scope = getattr(scope, each, None)
        members = getattr(scope, "__dict__", {})
        # After `kernel = triton.jit(plain)`, it is under another name than its own.
        for member in (members.get(last), *members.values()):
            function = _unwrapped(member)
            if function is not None and (function.fn.__module__, function.fn.__qualname__) == (module_name, name):
                return function
        raise NotRepeatable(f"{module_name} has no Triton function {name}")


def _unwrapped(member: Any) -> Any:
    if isinstance(member, staticmethod):
        member = member.__func__
    for _ in range(_MAX_WRAPPERS):
        if is_jit_function(member):
            return member
        if not isinstance(member, triton.KernelInterface):
            break
        member = getattr(member, "fn", None)
    return None


def _build(recipe: Mapping[str, Any], functions: _Functions) -> bool:
    """Compiles a recipe, and returns whether its function or a global has changed since it was recorded."""
    with _environment(recipe["environment"]):
        function = functions.find(recipe["module"], recipe["function"])
        if function.arg_names != recipe["parameters"]:
            raise NotRepeatable("its parameters have changed since it was recorded")
        signature, constexprs, attributes, options = (
            decode(recipe[field], functions.find) for field in ("signature", "constexprs", "attributes", "options")
        )
        has_changed = not _hash_as_recorded(function, recipe["function_key"])
        # This gives the function its class of source, which is another for Gluon.
        function.create_binder()
        source = function.ASTSource(function, signature, constexprs, attributes)
        triton.compile(source, options=options)
        return has_changed or globals_of_source(source).unhashed != recipe.get("other_globals", "")


def _hash_as_recorded(function: Any, recorded: str) -> bool:
    """Gives a function the digest that it had in the recorded job, and returns whether that could be done.

    Before Triton 3.8 the digest has a called function's globals only if the job had hashed that function earlier.
    """
    called = globals_of(function).called

    def digest_after(earlier: Iterable[Any]) -> str:
        for each in (function, *called):
            each.hash, each.used_global_vals = None, {}
        return str([each.cache_key for each in (*earlier, function)][-1])

    some = (earlier for count in range(1, len(called)) for earlier in combinations(called, count))
    if any(digest_after(earlier) == recorded for earlier in islice(chain([(), called[::-1]], some), _MAX_ORDERS)):
        return True
    digest_after(())
    return False


@contextmanager
def _environment(recorded: Mapping[str, str]) -> Iterator[None]:
    """Sets the variables that are in Triton's key as they were. Only switches are set: a path could name a plugin."""
    before = dict(os.environ)
    try:
        for name in get_cache_invalidating_env_vars().keys() - recorded.keys():
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in recorded.items() if value in ("true", "false")})
        present = get_cache_invalidating_env_vars()
        if lacking := [f"{name}={value}" for name, value in recorded.items() if present.get(name) != value]:
            raise NotRepeatable(f"it was recorded with {', '.join(lacking)}; set that here too")
        yield
    finally:
        for name in (*recorded, *(before.keys() - os.environ.keys())):
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)

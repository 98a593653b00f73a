"""One run of Triton's autotuner, as an entry: the timing of each config, by its place in the list.

Triton's own files of results are not used. Their key has neither the constexprs nor the model of GPU, and their format
rebuilds configs from JSON, which fails for tuples, dtypes and hooks.
"""

import inspect
import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler.compiler import make_backend

from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.entries.entry import TUNING, Entry
from kernelcache.entries.key import Key, digest
from kernelcache.errors import Uncacheable
from kernelcache.integrations.triton import failed_configs, installation, ranks
from kernelcache.integrations.triton.details import function_details, listed, readable, target_name
from kernelcache.integrations.triton.entries import ADAPTER, ORIGIN, TOOLCHAIN
from kernelcache.integrations.triton.globals_read import globals_of
from kernelcache.integrations.triton.gpu_model import gpu_model
from kernelcache.integrations.triton.switches import compiler_conditions
from kernelcache.support.log import inform


class Tuning:
    """The choice among some configs for one launch. `benchmark` is Triton's function that times them and chooses."""

    def __init__(self, tuner: Any, tuning_key: Any, configs: list[Any], benchmark: Callable[[], None]) -> None:
        self._tuner = tuner
        self._tuning_key = tuning_key
        self._configs = configs
        self._benchmark = benchmark

    def recall_or_run(self) -> bool:
        """Gives the autotuner its result, and returns whether that came from the cache."""
        claim, timings = None, None
        try:
            query = self._query()
            claim = ADAPTER.find(query).acquire(lock=False)
            timings = claim.entry and self._usable_timings(claim.entry)
        except Uncacheable as reason:
            message = f"The tuning of {self._tuner.base_fn.__name__} is not shared: {reason}."
            inform(lambda: message)
        except Exception as error:
            ADAPTER.fail(error)
        if timings:
            self._adopt(timings)
            self._complete_the_recording()
            return True
        try:
            self._benchmark()
            if claim:
                self._publish(claim, query)
        finally:
            if claim:
                claim.release()
        return False

    def _complete_the_recording(self) -> None:
        """After a hit, looks up the configs that lost. Another model of GPU will have to time them all."""
        if ADAPTER.is_recording:
            for config in self._configs:
                with failed_configs.remembered(), suppress(Exception):
                    self._compile(config)

    def _launch(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the launch's arguments and keywords, which Triton hands over only inside `benchmark`."""
        variables = inspect.getclosurevars(self._benchmark).nonlocals
        return variables["args"], variables["kwargs"]

    def _query(self) -> Query:
        """Raises Uncacheable where no key can say what was timed, or where a rank could wait in the benchmark."""
        if self._launch()[1].get("warmup") or any(getattr(config, "ir_override", None) for config in self._configs):
            raise Uncacheable("it does not launch what its source says")
        function = self._tuner.fn
        while not isinstance(function, triton.JITFunction):
            # Checking a stored winner would make an inner autotuner time launches that do not run.
            if isinstance(function, triton.runtime.Autotuner):
                raise Uncacheable("it has another autotuner inside it")
            function = function.fn
        target = triton.runtime.driver.active.get_current_target()
        given = {**self._tuner.nargs, **self._launch()[1]}
        names = [name for name in self._tuner.keys if name in given]
        # Triton leaves constexprs and options out of its key. One job seldom varies them, but two jobs do.
        names += [each.name for each in function.params if each.is_constexpr and each.name in given]
        names += sorted(given.keys() - {*function.arg_names, "grid", "warmup"})
        if any(hasattr(given[name], "data_ptr") for name in names):
            raise Uncacheable("a tensor is part of its key")
        arguments = [(name, readable(given[name])) for name in dict.fromkeys(names)]
        arguments += [(name, given[name].dtype) for name in function.arg_names if hasattr(given.get(name), "dtype")]
        parts = {
            "tuned for": listed(arguments),
            "configs": "\n".join(map(str, self._configs)),
            "gpu": gpu_model(),
            "environment": listed(sorted(get_cache_invalidating_env_vars().items())),
            "function key": function.cache_key,
            "compiler key": digest((installation.triton_key() + make_backend(target).hash()).encode()),
        }
        read = globals_of(function)
        if read.unknown or any(" at 0x" in text for text in parts.values()):
            raise Uncacheable(read.unknown or "an object's address is part of its key")
        ranks.check_none_can_wait(self._tuner, function, self._configs, given)
        if others := sorted(compiler_conditions().items() - get_cache_invalidating_env_vars().items()):
            parts["compiler"] = listed(others)
        key = Key(parts | read.parts(), target_name(target.backend, target.arch), TOOLCHAIN)
        details = function_details(function) | read.details()
        return Query(key, function.__name__, ORIGIN, details, TUNING)

    def _usable_timings(self, entry: Entry) -> dict[Any, Any] | None:
        """Returns each config's timing, unless the best cannot run this launch, which may differ outside the key."""
        timings = dict(zip(self._configs, json.loads(entry.binary)["timings"], strict=True))
        try:
            if kernel := self._compile(min(timings, key=timings.__getitem__)):
                kernel._init_handles()
        # Triton's benchmark then meets the same error, and passes over that config or raises it.
        except Exception:
            return None
        return timings

    def _compile(self, config: Any) -> Any:
        """Compiles the launch with a config, or looks it up, and runs nothing."""
        args, kwargs = self._launch()
        if config.pre_hook:
            # It may set the block shape of a descriptor, which is part of the signature.
            config.pre_hook({**self._tuner.nargs, **kwargs, **config.all_kwargs()})
        kernel = self._tuner.fn.run(*args, **{**kwargs, **config.all_kwargs(), "warmup": True})
        # Under AsyncCompileMode it is a future.
        return kernel.result() if hasattr(kernel, "result") else kernel

    def _adopt(self, timings: dict[Any, Any]) -> None:
        """Leaves the autotuner as its benchmark would have, and the arguments in `reset_to_zero` too."""
        tuner = self._tuner
        tuner.cache[self._tuning_key] = best = min(timings, key=timings.__getitem__)
        tuner.configs_timings, tuner.bench_time = timings, 0.0
        tuner.pre_hook({**tuner.nargs, **self._launch()[1], **best.all_kwargs()}, reset_only=True)

    def _publish(self, claim: Claim, query: Query) -> None:
        try:
            timings = [self._tuner.configs_timings[config] for config in self._configs]
            best = self._tuner.cache[self._tuning_key]
            fastest = self._tuner.configs_timings[best]
            # Every config has failed, perhaps for a reason that will pass.
            if not math.isfinite(fastest[0] if isinstance(fastest, list | tuple) else fastest):
                return
            content = json.dumps({"timings": timings}, default=float).encode()
            claim.publish(Entry(query.key, content, log=f"The best config: {best}"))
        except Exception as error:
            ADAPTER.fail(error)

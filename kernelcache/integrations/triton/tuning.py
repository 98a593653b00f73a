"""One run of Triton's autotuner, as an entry: the timing of each config, by its place in the list.

Triton's own files of results are not used. Their key has neither the constexprs nor the model of GPU, and their format
rebuilds configs from JSON, which fails for tuples, dtypes and hooks.
"""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler.compiler import make_backend

from kernelcache.cache.claim import Claim
from kernelcache.cache.query import Query
from kernelcache.entries.entry import TUNING, Entry
from kernelcache.entries.key import Key, digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.triton import calls, installation, ranks
from kernelcache.integrations.triton.details import function_details, listed, readable, target_name
from kernelcache.integrations.triton.globals_read import globals_of
from kernelcache.integrations.triton.gpu_model import gpu_model
from kernelcache.integrations.triton.origin import ADAPTER, TOOLCHAIN
from kernelcache.integrations.triton.switches import compiler_conditions
from kernelcache.support.job_signals import Passage
from kernelcache.support.log import inform

_under_way: "ContextVar[Tuning | None]" = ContextVar("tuning", default=None)


def stored_timing(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the stored timing of a launch with a config, or None if Triton must time it."""
    tuning = _under_way.get()
    return tuning.timing_of(config, args, kwargs) if tuning and tuning.tuner is tuner else None


class Tuning:
    """The choice among some configs for one launch. Triton makes the choice, from stored timings if there are any."""

    def __init__(self, tuner: Any, configs: list[Any]) -> None:
        self.tuner = tuner
        self._configs = configs
        # The launch's arguments and keywords, which Triton hands over only when it times the first config.
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        self._claim: Claim | None = None
        # By config. It is None before the lookup, and empty after a miss.
        self._stored: dict[Any, Any] | None = None

    def run(self, benchmark: Callable[[], None]) -> bool:
        """Runs Triton's function that times the configs and chooses. Returns whether the cache had the timings."""
        with ADAPTER.scope(), calls.holding(_under_way, self):
            benchmark()
            if self._claim and not self._stored:
                with ADAPTER.guard():
                    self._publish(self._claim)
        return bool(self._stored)

    def timing_of(self, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns a config's stored timing, or None. The first call looks them all up."""
        if self._stored is None:
            self._args, self._kwargs, self._stored = args, kwargs, {}
            with ADAPTER.guard():
                self._stored = self._look_up()
        if self._stored and ADAPTER.is_recording:
            # Another model of GPU will have to time the configs that lost, too.
            with Passage(), suppress(Exception):
                self._compile(config)
        return self._stored.get(config)

    def _look_up(self) -> dict[Any, Any]:
        """Returns the stored timings, unless the best cannot run this launch, which may differ outside the key."""
        try:
            self._claim = claim = ADAPTER.find(self._query()).acquire(lock=False)
        except Uncacheable as reason:
            message = f"The tuning of {self.tuner.base_fn.__name__} is not shared: {reason}."
            inform(lambda: message)
            return {}
        if claim.entry is None:
            return {}
        timings = dict(zip(self._configs, json.loads(claim.entry.binary)["timings"], strict=True))
        try:
            if kernel := self._compile(min(timings, key=timings.__getitem__)):
                kernel._init_handles()
        # Triton's benchmark then meets the same error, and passes over that config or raises it.
        except Exception:
            return {}
        return timings

    def _query(self) -> Query:
        """Raises Uncacheable where no key can say what was timed, or where a rank could wait in the benchmark."""
        if self._kwargs.get("warmup") or any(getattr(config, "ir_override", None) for config in self._configs):
            raise Uncacheable("it does not launch what its source says", Cause.UNSUPPORTED)
        function = self.tuner.fn
        while not isinstance(function, triton.JITFunction):
            # Checking a stored winner would make an inner autotuner time launches that do not run.
            if isinstance(function, triton.runtime.Autotuner):
                raise Uncacheable("it has another autotuner inside it", Cause.UNSUPPORTED)
            function = function.fn
        target = triton.runtime.driver.active.get_current_target()
        given = {**self.tuner.nargs, **self._kwargs}
        names = [name for name in self.tuner.keys if name in given]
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
        if any(" at 0x" in text for text in parts.values()):
            raise Uncacheable("an object's address is part of its key")
        ranks.check_none_can_wait(self.tuner, function, self._configs, given)
        if others := sorted(compiler_conditions().items() - get_cache_invalidating_env_vars().items()):
            parts["compiler"] = listed(others)
        key = Key(parts | read.parts(), target_name(target.backend, target.arch), TOOLCHAIN)
        details = function_details(function, read.called) | read.details()
        return Query(key, function.__name__, details=details, role=TUNING)

    def _compile(self, config: Any) -> Any:
        """Compiles the launch with a config, or looks it up, and runs nothing."""
        if config.pre_hook:
            # It may set the block shape of a descriptor, which is part of the signature.
            config.pre_hook({**self.tuner.nargs, **self._kwargs, **config.all_kwargs()})
        kernel = self.tuner.fn.run(*self._args, **{**self._kwargs, **config.all_kwargs(), "warmup": True})
        # Under AsyncCompileMode it is a future.
        return kernel.result() if hasattr(kernel, "result") else kernel

    def _publish(self, claim: Claim) -> None:
        timings = self.tuner.configs_timings
        best = min(timings, key=timings.__getitem__)
        fastest = timings[best]
        # If every config has failed, it may be for a reason that will pass.
        if math.isfinite(fastest[0] if isinstance(fastest, list | tuple) else fastest):
            content = json.dumps({"timings": [timings[config] for config in self._configs]}, default=float).encode()
            claim.publish(Entry(claim.query.key, content, log=f"The best config: {best}"))

"""Patches Triton's autotuner, so that its results are shared unless the user has turned that off.

All of it runs only when the autotuner meets a new key. A launch that is tuned already pays nothing.
"""

import functools
import inspect
import json
import os
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from kernelcache.compilers.targets import StandInUse
from kernelcache.errors import NotRecognised
from kernelcache.integrations import registry
from kernelcache.integrations.triton import failed_configs, stand_in
from kernelcache.integrations.triton.entries import ORIGIN
from kernelcache.integrations.triton.switches import switch_in_use
from kernelcache.integrations.triton.tuning import Tuning

_SETTING = "cache_results"
# The attribute that says whether the program itself set an autotuner's `cache_results`.
_IS_CHOSEN = "_kernelcache_is_chosen"
_SEAM = {
    "check_disk_cache": ["self", "tuning_key", "configs", "bench_fn"],
    "_bench": ["self", "args", "config", "meta"],
}


class _NotGiven:
    """The default of `cache_results`. It acts as False, and can be told from a False that the program wrote."""

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "False"


_NOT_GIVEN = _NotGiven()


def install() -> None:
    """Patches the class, which also reaches autotuners that exist already. Raises NotRecognised if it has changed."""
    with_setting = (triton.autotune, Autotuner.__init__)
    if any(_parameters(getattr(Autotuner, name, None)) != expected for name, expected in _SEAM.items()) or any(
        _parameters(function)[-1:] != [_SETTING] or not function.__defaults__ for function in with_setting
    ):
        raise NotRecognised(f"the autotuner of Triton {triton.__version__} is not recognised")
    for function in with_setting:
        function.__defaults__ = (*function.__defaults__[:-1], _NOT_GIVEN)
    Autotuner.__init__ = _noting_the_choice(Autotuner.__init__)
    Autotuner._bench = _remembering_failures(Autotuner._bench)
    Autotuner.check_disk_cache = _sharing(Autotuner.check_disk_cache)
    Autotuner.cache_results = property(_caches_results, _set_cache_results)


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if function else []


def _noting_the_choice(original: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def initialise(tuner: Any, *args: Any, **kwargs: Any) -> None:
        original(tuner, *args, **kwargs)
        given = signature.bind(tuner, *args, **kwargs).arguments.get(_SETTING, _NOT_GIVEN)
        vars(tuner)[_IS_CHOSEN] = given is not _NOT_GIVEN

    return initialise


def _remembering_failures(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def bench(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with failed_configs.remembered():
            return original(tuner, *args, **kwargs)

    return bench


def _sharing(original: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(original)
    def check_disk_cache(self: Any, tuning_key: Any, configs: list[Any], bench_fn: Callable[[], None]) -> bool:
        return (
            tune(self, tuning_key, configs, bench_fn)
            if registry.is_on(ORIGIN)
            else original(self, tuning_key, configs, bench_fn)
        )

    return check_disk_cache


def tune(tuner: Any, tuning_key: Any, configs: list[Any], benchmark: Callable[[], None]) -> bool:
    """Gives an autotuner its result, and returns whether that came from the cache."""
    if stand_in.is_in_use():
        _compile_each_config(tuner, benchmark)
    elif _may_share():
        return Tuning(tuner, tuning_key, configs, benchmark).recall_or_run()
    else:
        benchmark()
    return False


def finish_call_in(frame: FrameType) -> str | None:
    """Tunes for a call of Triton's own `check_disk_cache`, and returns the result in the format of Triton's file.

    TRITON_CACHE_MANAGER can import this adapter from inside that call, too late to wrap it. Any other frame gives None.
    """
    is_installed = isinstance(vars(Autotuner).get(_SETTING), property)
    if not is_installed or frame.f_code.co_qualname != "Autotuner.check_disk_cache":
        return None
    tuner, tuning_key, configs, benchmark = (frame.f_locals[name] for name in _SEAM["check_disk_cache"])
    tune(tuner, tuning_key, configs, benchmark)
    return json.dumps({"configs_timings": [(vars(config), times) for config, times in tuner.configs_timings.items()]})


def _compile_each_config(tuner: Any, benchmark: Callable[[], None]) -> None:
    """Runs Triton's benchmark with one launch of each config in place of a timer. Its result stays in memory."""

    def launch_once(launch: Callable[[], None], quantiles: tuple[float, ...] = (0.5,), **_: object) -> list[float]:
        launch()
        return [1.0] * len(quantiles)

    stand_in.note(StandInUse.TUNING, tuner.base_fn.__name__)
    own, tuner.do_bench = tuner.do_bench, launch_once
    try:
        benchmark()
    finally:
        tuner.do_bench = own


def _caches_results(tuner: Any) -> bool:
    """Whether Triton is to call `check_disk_cache`."""
    return bool(vars(tuner).get(_SETTING)) or (_may_share() and _is_left_to_us(tuner)) or stand_in.is_in_use()


def _set_cache_results(tuner: Any, value: object) -> None:
    vars(tuner).update({_SETTING: value, _IS_CHOSEN: True})


def _may_share() -> bool:
    return registry.is_on(ORIGIN) and not triton.knobs.runtime.interpret and not switch_in_use()


def _is_left_to_us(tuner: Any) -> bool:
    """Whether the user has not turned the caching of results off, for the process or for this autotuner."""
    knobs = triton.knobs.autotuning
    if not knobs.cache and (os.environ.get("TRITON_CACHE_AUTOTUNING") or "cache" in vars(knobs)):
        return False
    if _IS_CHOSEN in vars(tuner):
        return not vars(tuner)[_IS_CHOSEN]
    # It was made before `install`, so only the text of its decorators can tell.
    with suppress(OSError, TypeError):
        return _SETTING not in inspect.getsource(tuner.base_fn).partition("def ")[0]
    return False

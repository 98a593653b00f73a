"""The adapter for Helion: shares the config that a search has chosen. Triton's adapter has the kernels.

Helion's own folder is read first, as ever, and nothing from it is published: its key omits helper functions, settings
and versions. Ours has the Triton code that Helion generates, which all of those go into. A file there that is the copy
of an entry says so, and is written again after a revocation.
"""

import dataclasses
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
import triton
from helion import Config
from helion._compiler.backend import Backend
from helion.autotuner import FiniteSearch, LocalAutotuneCache, StrictLocalAutotuneCache
from helion.autotuner.base_cache import AutotuneCacheBase, should_skip_cache
from helion.autotuner.base_search import BaseSearch
from helion.runtime.settings import default_autotuner_fn

from kernelcache.cache.adapter import Adapter
from kernelcache.entries.key import Key, digest
from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations import own_copies, tuning_inputs
from kernelcache.integrations.triton import calls, installation
from kernelcache.integrations.triton.gpu_model import gpu_model
from kernelcache.integrations.triton.origin import TRIAL_VARIABLE
from kernelcache.integrations.triton.switches import compiler_conditions
from kernelcache.integrations.tuning_inputs import lines_of, text_of
from kernelcache.support import rehearsal
from kernelcache.support.job_signals import Passage, passed_on

Original = Callable[..., Any]

ADAPTER = Adapter("helion")
# Settings, and variables without their prefix, that decide neither the code nor which configs may win.
_HARMLESS = re.compile(
    r"autotune_(log\w*|progress_bar|random_seed|precompile\w*|compile_timeout|cache)|print_\w+|force_autotune|logs"
    r"|output_origin_lines|ignore_warnings|\w+_dir|keep_\w*cache|assert_cache_hit|skip_cache|llm_\w+",
    re.IGNORECASE,
)
_USUAL_CACHES = (LocalAutotuneCache, StrictLocalAutotuneCache)
# The attribute that marks a search whose result the cache has.
_IS_SHARED = "_kernelcache_is_shared"
# How generated code names the job's globals, such as a helper that runs on the host.
_GLOBAL = re.compile(r"\b(_source_module|_global_source\d+)\.(\w+)")
# Whether a kernel that needs a config has been forced to search, and with what options. None within the search.
_request: ContextVar[tuple[bool, dict[str, Any]] | None] = ContextVar("helion request", default=None)


def install(helion: ModuleType) -> None:
    """Wraps Helion's searches. Raises NotRecognised if they have changed."""
    ADAPTER.wrap(
        (Backend, "autotune", _choose),
        (AutotuneCacheBase, "autotune", _use_own_cache),
        (AutotuneCacheBase, "_run_autotune_trials", _run_trials, ("self", "skip_cache")),
        (BaseSearch, "autotune", _search),
        library="Helion",
    )


def _choose(original: Original, self: Any, bound_kernel: Any, args: Any, *, force: bool = True, **options: Any) -> Any:
    with calls.holding(_request, (force or bound_kernel.settings.force_autotune, options)):
        return original(self, bound_kernel, args, force=force, **options)


def _use_own_cache(original: Original, self: Any, *, skip_cache: bool = False) -> Any:
    # Helion would write a rehearsal's choice to its folder, for real jobs to read.
    if rehearsal.card():
        return self._run_autotune_trials()
    path, revocations = None, ADAPTER.revocations_digest
    with ADAPTER.guard():
        if type(self) in _USUAL_CACHES:
            path = self._get_local_cache_path()
            may_be_revoked = bool(revocations) and own_copies.note_in(path) not in (None, revocations)
            # A recording would lack what that folder answers.
            skip_cache = skip_cache or may_be_revoked or ADAPTER.is_recording
    config = original(self, skip_cache=skip_cache)
    if path and getattr(self.autotuner, _IS_SHARED, False):
        own_copies.add_note(path, revocations)
    return config


def _run_trials(original: Original, self: Any, **options: Any) -> Any:
    def run() -> Any:
        if rehearsal.card():
            return _rehearse(self.autotuner)
        # A search draws hundreds of configs by chance. Helion throws their builds away, and builds the winner again.
        is_thrown_away = self.kernel.env.backend.make_ephemeral_cache() is not None
        with _variable(TRIAL_VARIABLE, f"_helion_{self.kernel.kernel.name}" if is_thrown_away else ""):
            return original(self, **options)

    is_usual = type(self) in _USUAL_CACHES and self.autotuner.settings.autotuner_fn is default_autotuner_fn
    return _shared(self.autotuner, run, is_usual)


def _search(original: Original, self: Any, *, skip_cache: bool = False) -> Any:
    if rehearsal.card():
        return _rehearse(self)
    # Helion itself keeps no choice among a kernel's own `configs`.
    is_among_own = type(self) is FiniteSearch and self.configs == getattr(self.kernel, "configs", None)
    return _shared(self, lambda: original(self, skip_cache=skip_cache), is_among_own)


@passed_on
def _rehearse(search: Any) -> Any:
    """Chooses without timing. Where the configs are listed, it builds what a real search and its winner will need."""
    kernel = search.kernel
    rehearsal.note(rehearsal.Note.TUNING, getattr(getattr(kernel, "kernel", kernel), "name", "a search of Helion's"))
    default, working = search.config_spec.default_config(), []
    if not isinstance(search, FiniteSearch):
        return default
    # A real search checks the others against these two, and passes over one that fails.
    reference = getattr(search.config_spec, "autotune_reference_config", lambda: default)()
    for config in (default, reference, *search.configs):
        with suppress(Exception):
            # It keeps only the binaries of what it times, and then builds the winner in full.
            for is_timed in (False, True):
                with _variable("TRITON_STORE_BINARY_ONLY", "1" if is_timed else ""):
                    kernel.compile_config(config)(*search.args)
                kernel.env.backend.finalize_ephemeral_cache(kernel, config)
            working.append(config)
    return next((each for each in search.configs if each in working), search.configs[0])


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets a variable for the length of a block, unless it is set already or the value is empty."""
    if is_new := bool(value) and name not in os.environ:
        os.environ[name] = value
    try:
        yield
    finally:
        if is_new:
            os.environ.pop(name, None)


def _shared(search: Any, run: Callable[[], Any], is_known: bool) -> Any:
    """Returns the stored config if it fits, or else the one that `run` finds."""
    request, found = _request.get(), []
    with calls.holding(_request, None):
        if not (request and is_known) or should_skip_cache():
            with ADAPTER.timing():
                return run()
        is_forced, options = request

        def key() -> Key:
            try:
                made = _key(search, options)
            except Uncacheable as reason:
                tuning_inputs.say_not_shared(search.kernel.kernel.name, reason)
                raise
            setattr(search, _IS_SHARED, True)
            return made

        def measure() -> dict[str, str] | None:
            found.append(run())
            # A config that JSON cannot hold is not kept.
            with Passage(), suppress(Exception):
                return {"config": found[0].to_json(), "code": _digest_of_code(search.kernel, found[0])}
            return None

        def fits(stored: Any) -> bool:
            # Only the very code that was timed, and checked for accuracy, may stand in for a search.
            return not is_forced and stored["code"] == _digest_of_code(
                search.kernel, Config.from_json(stored["config"])
            )

        stored: Any = ADAPTER.tuning(search.kernel.kernel.name, key, measure, fits)
        return found[0] if found else Config.from_json(stored["config"])


def _digest_of_code(kernel: Any, config: Any) -> str:
    # Helion fills in the config that it is given.
    return digest(kernel.to_triton_code(Config.from_json(config.to_json()), output_origin_lines=False).encode())


def _key(search: Any, options: dict[str, Any]) -> Key:
    kernel, settings, space = search.kernel, search.settings, search.config_spec
    if kernel.env.process_group_name is not None:
        raise Uncacheable("its ranks search together", Cause.COLLECTIVE)
    is_ordinary = isinstance(search.args, list | tuple) and getattr(search, "_benchmark_prelude", None) is None
    if not (is_ordinary and getattr(search, "_search_policy_cacheable", True)) or settings.autotune_search_acf:
        raise Uncacheable("its search has inputs of its own", Cause.UNSUPPORTED)
    if settings.backend != "triton" or kernel.env.device.type != "cuda":
        raise Uncacheable("it is not a Triton kernel on a GPU", Cause.UNSUPPORTED)
    own_key = kernel.kernel._key_fn
    # Helion treats a number as a variable, unless the code has its value.
    arguments = [type(each).__name__ if type(each) in (int, float) else each for each in search.args]
    chosen = [(each.name, getattr(settings, each.name)) for each in dataclasses.fields(settings)]
    configs = search.configs if isinstance(search, FiniteSearch) else ()
    with torch.cuda.device(kernel.env.device):
        gpu = gpu_model()
    parts = _code_of(kernel) | {
        "arguments": lines_of(zip(kernel.kernel.signature.parameters, arguments)),
        "own key": text_of([own_key and own_key(*search.args), kernel.extra_cache_key()]),
        "search": "\n".join([f"{type(search).__name__} {text_of(options)}", *map(repr, configs)]),
        "search space": "\n".join(map(text_of, space.create_config_generation().flat_spec)),
        "settings": lines_of(each for each in chosen if not _HARMLESS.fullmatch(each[0])),
        "environment": tuning_inputs.variables("HELION_", _HARMLESS),
        "compiler": lines_of(sorted(compiler_conditions().items())),
        "builds": f"helion {tuning_inputs.build_of('helion')}\ntriton {digest(installation.triton_key().encode())}",
        "gpu": gpu,
    }
    return Key(parts, toolchain=f"torch {torch.__version__}, triton {triton.__version__}")


@passed_on
def _code_of(kernel: Any) -> dict[str, str]:
    """Describes the kernel by its code under the default config. No part of that may wait for another rank."""
    try:
        default = kernel.config_spec.default_config()
        code = kernel.to_triton_code(default, output_origin_lines=False)
        names = inspect.unwrap(kernel.compile_config(default, allow_print=False)).__globals__
    except Exception as error:
        raise Uncacheable(f"its default config fails with {type(error).__name__}", Cause.UNSUPPORTED) from None
    for name, each in names.items():
        if name.startswith("_helion_") and isinstance(each, triton.JITFunction):
            tuning_inputs.checked_kernel(each)
    if re.search(r"\btorch\.(distributed|ops)\b", code):
        raise Uncacheable("its host code may wait for another rank", Cause.COLLECTIVE)
    read = [(name, getattr(names[module], name)) for module, name in sorted(set(_GLOBAL.findall(code)))]
    return {
        "source": inspect.getsource(kernel.kernel.fn),
        "generated code": code,
        "globals": "\n".join(f"{name}: {tuning_inputs.text_of_code(value)}" for name, value in read),
    }

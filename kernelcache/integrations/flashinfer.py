"""The adapter for FlashInfer's autotuner: shares the time that each tactic took. kernelcache-cc has the kernels.

FlashInfer still lists the tactics and chooses among them, so a stored one that a runner does not offer is never used.
Its own files of results are read as ever, and nothing from them is published. Each lists the entries that it was chosen
by, and is not read once one of those is revoked.
"""

import enum
import json
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelcache.cache.adapter import Adapter
from kernelcache.entries.key import Key
from kernelcache.errors import Cause, NotRecognised, Uncacheable
from kernelcache.integrations import own_copies, timing_table, tuning_inputs
from kernelcache.integrations.inductor.proof.captured import PLAIN, cell_content
from kernelcache.integrations.tuning_inputs import lines_of, text_of
from kernelcache.support import rehearsal
from kernelcache.support.gpu_profile import profile_in_use
from kernelcache.support.imports import import_now
from kernelcache.support.log import warn_once

Original = Callable[..., Any]

ADAPTER = Adapter("flashinfer")
# This adapter is imported when that module has run, but its package has not.
autotuner: Any = import_now("flashinfer.autotuner.autotuner")
# The runners of these packages launch on one GPU, and wait for no other.
_LOCAL = re.compile(r"flashinfer\.(gemm|fused_moe|grouped_mm|mla|mamba|msa_ops|prims_ts|trtllm_low_latency_gemm)\b")
# In these versions a benchmark with CUDA events has one collective, the sum of the ranks' times.
_SUMS_ONCE = re.compile(r"0\.7\.[6-8]\b")
_HARMLESS = re.compile(
    r"\w+_(DIR|LAUNCHER|THREADS|WORKERS|VERBOSE)|WORKSPACE_BASE|LOG\w+|DUMP_\w+|CUBINS?_\w+|NO_DOWNLOAD|JIT_BUILD_LOG"
)
_SETTINGS = (*PLAIN, tuple, enum.Enum, torch.dtype)
_choice: "ContextVar[_Choice | None]" = ContextVar("flashinfer choice", default=None)
# The stamps of all the entries that this process's results were chosen by. A file that it saves may have any of them.
_stamps: set[str] = set()


def install(library: ModuleType) -> None:
    """Wraps FlashInfer's autotuner. Raises NotRecognised if it has changed."""
    tuner = library.AutoTuner
    has_state = hasattr(tuner, "_in_v2_context") and hasattr(tuner, "_active_managed_store")
    if not (has_state and hasattr(library, "_profile_measurement_scope")):
        raise NotRecognised("the autotuner of FlashInfer is not recognised")
    store = import_now("flashinfer.autotune_cache").ManagedAutotuneCache
    ADAPTER.wrap(
        (tuner, "choose_one", _choose),
        (tuner, "rank_tactics", _choose),
        (tuner, "_profile_single_kernel", _time),
        (tuner, "clear_cache", _clear),
        (tuner, "save_configs", _save),
        (tuner, "load_configs", _load),
        (store, "publish", _store),
        (store, "__init__", _open_store),
        library="FlashInfer",
    )


def _choose(original: Original, self: Any, custom_op: str, runners: Any, *rest: Any, **more: Any) -> Any:
    # With `persistent_cache=False`, the job has asked for results that are neither read nor kept.
    if not self.is_tuning_mode or (self._in_v2_context and self._active_managed_store is None):
        return original(self, custom_op, runners, *rest, **more)
    # In a group each choice is a collective, so no rank may skip a benchmark that makes one.
    if (outer := _choice.get()) and _group() is not None and autotuner.is_in_profile_measurement():
        outer.table = None
    token = _choice.set(choice := _Choice(self, custom_op, runners))
    try:
        with ADAPTER.scope():
            chosen = original(self, custom_op, runners, *rest, **more)
            with ADAPTER.guard():
                choice.publish()
            return chosen
    finally:
        _choice.reset(token)
        choice.note_in_files()


def _time(
    original: Original,
    self: Any,
    runner: Any,
    inputs: Any,
    tactic: Any,
    tuning_config: Any,
    input_tensor_batches: Any = None,
    **options: Any,
) -> Any:
    def launch() -> None:
        with autotuner._profile_measurement_scope():
            runner(input_tensor_batches[-1] if input_tensor_batches else inputs, tactic=tactic, **options)
        torch.cuda.current_stream().synchronize()

    choice, name, stored = _choice.get(), "", None
    if rehearsal.card():
        rehearsal.note(rehearsal.Note.TUNING, choice.op if choice else type(runner).__name__)
    elif choice and not ADAPTER.is_closed:
        with ADAPTER.guard():
            name = choice.name_of(runner, inputs, tactic, tuning_config, options)
            stored = choice.table.stored(name, launch) if name and choice.table else None
    if stored is not None:
        return _agreed(stored)
    with ADAPTER.timing():
        taken = original(self, runner, inputs, tactic, tuning_config, input_tensor_batches, **options)
    if name and choice and choice.table:
        choice.table.note(name, taken)
    return taken


def _group() -> Any:
    return autotuner.get_autotune_process_group()


def _agreed(stored: float) -> float:
    """Joins the sum that ends a benchmark in a group, where the other ranks may have had to time the tactic."""
    if (group := _group()) is None:
        return stored
    device = torch.distributed.distributed_c10d._get_object_coll_device(group)
    total = torch.tensor([stored], dtype=torch.float64, device=device)
    torch.distributed.all_reduce(total, group=group)
    return float(total.item() / group.size())


def _clear(original: Original, self: Any) -> None:
    timing_table.forget_used()
    original(self)


def _save(original: Original, self: Any, path: str) -> None:
    # Real jobs would read a rehearsal's results from the file.
    original(self, path := rehearsal.folder_for("flashinfer.json") if rehearsal.card() else path)
    # FlashInfer keeps the results that the file had, and its metadata with them.
    if not _stamps <= (listed := _listed_in(path)):
        own_copies.add_note(path, " ".join(sorted(_stamps | listed)), within=autotuner._METADATA_KEY)


def _load(original: Original, self: Any, path: str) -> bool:
    stamps = _listed_in(path)
    if any(map(ADAPTER.is_revoked, stamps)):
        warn_once(("revoked", str(path)), f"FlashInfer's {path} has a revoked result, so it is not read; remove it.")
        # Without this, FlashInfer would take the file for another writer's when it saves.
        generation = json.loads(Path(path).read_bytes()).get(autotuner._CACHE_GENERATION_KEY)
        self._observe_cache_generation(path, generation)
        return False
    _stamps.update(stamps)
    return bool(original(self, path))


def _listed_in(path: str) -> set[str]:
    return set(str(own_copies.note_in(path, within=autotuner._METADATA_KEY) or "").split())


def _store(original: Original, self: Any, file_key: str, *rest: Any, **more: Any) -> None:
    if not rehearsal.card():
        original(self, file_key, *rest, **more)
        if choice := _choice.get():
            with ADAPTER.guard():
                choice.files.append(self._entry_path(file_key))


def _open_store(original: Original, self: Any, *rest: Any, **more: Any) -> None:
    """Wraps the opening of FlashInfer's folder of results, and has it discard those that are revoked."""
    original(self, *rest, **more)
    with ADAPTER.guard():
        for path in self.entries_dir.glob("*.json") if ADAPTER.revocations_digest else ():
            if any(map(ADAPTER.is_revoked, str(own_copies.note_in(path) or "").split())):
                # Another rank may have been first.
                with suppress(OSError):
                    self.discard(json.loads(path.read_bytes())["key"])


class _Choice:
    """One choice among an op's runners. It goes through sets of inputs, and each set has a table of its own."""

    def __init__(self, tuner: Any, op: str, runners: Any) -> None:
        self.op, self._runners, self._tuner = op, runners, tuner
        self.table: timing_table.TimingTable | None = None
        # The files in which FlashInfer has stored its winners, and the entries that they were chosen by.
        self.files: list[Path] = []
        self._stamps: list[str] = []
        # FlashInfer frees one set before it makes the next, and gives up tuning if memory runs out.
        self._inputs: list[Callable[[], Any]] | None = None
        # A benchmark may change a runner's state, so that is read before the first.
        self._runners_text = cache(lambda: "\n".join(map(_text_of_runner, runners)))

    def name_of(self, runner: Any, inputs: Any, tactic: Any, config: Any, options: dict[str, Any]) -> str:
        """Names a benchmark in the table of its inputs, which it opens. Returns "" if it is not shared."""
        if (place := next((at for at, each in enumerate(self._runners) if each is runner), None)) is None:
            return ""
        try:
            if self._inputs is None or [id(each()) for each in self._inputs] != list(map(id, inputs)):
                self.publish()
                self._inputs = list(map(_reference_to, inputs))
                self.table = timing_table.TimingTable(ADAPTER, self.op, self._key(inputs, config, options))
            return f"{place} {text_of(autotuner._tactic_to_json(tactic))}" if self.table else ""
        except Uncacheable as reason:
            tuning_inputs.say_not_shared(self.op, reason)
            return ""

    def publish(self) -> None:
        """Ends the present set of inputs."""
        table, self.table = self.table, None
        if table:
            self._stamps += table.publish()

    def note_in_files(self) -> None:
        """Ends the choice, and notes beside each winner what it was chosen by."""
        _stamps.update(self._stamps)
        for path in self.files if self._stamps else ():
            own_copies.add_note(path, " ".join(self._stamps))

    def _key(self, inputs: Any, config: Any, options: dict[str, Any]) -> Key:
        tuner, group, gpu = self._tuner, _group(), profile_in_use()
        policy, version = tuner._effective_measure_policy, autotuner._flashinfer_version
        if group is not None and (not _SUMS_ONCE.match(version) or (policy and policy.timer == "cupti")):
            raise Uncacheable("its ranks time it together, in a way that is not known", Cause.COLLECTIVE)
        if gpu is None:
            raise Uncacheable("the model of GPU is not known")
        # The ranges of sizes only decide which inputs there are.
        timer = {name: each for name, each in vars(config).items() if not name.endswith("_specs")}
        timer |= {"warmup": tuner.warmup, "repeat": tuner.repeat, "policy": policy, "ranks": group and group.size()}
        parts = {
            "op": self.op,
            "runners": self._runners_text(),
            "extras": lines_of((type(each).__name__, each.get_cache_key_extras(inputs)) for each in self._runners),
            "inputs": lines_of([*enumerate(inputs), *sorted(options.items())]),
            "timer": lines_of(timer.items()),
            "environment": tuning_inputs.variables("FLASHINFER_", _HARMLESS),
            "libraries": _libraries(),
            "gpu": f"{gpu.name}, {gpu.multiprocessors} multiprocessors, {gpu.memory_bus_bits} bits of memory bus",
        }
        return Key(parts, gpu.target, f"flashinfer {version}")


def _reference_to(value: Any) -> Callable[[], Any]:
    """Returns a function that gives the value. A tensor is not kept alive, and nothing is the same as a freed one."""
    if not isinstance(value, torch.Tensor):
        return lambda: value
    reference = weakref.ref(value)
    return lambda: reference if (tensor := reference()) is None else tensor


def _text_of_runner(runner: Any) -> str:
    kind = type(runner)
    if not kind.__module__.startswith("flashinfer."):
        return f"{kind.__name__}: {tuning_inputs.text_of_code(runner)}"
    if not _LOCAL.match(kind.__module__):
        raise Uncacheable(f"{kind.__name__} may wait for another rank", Cause.COLLECTIVE)
    # Some have their settings in a closure. The rest of a runner's state is what it has built so far.
    captured = zip(kind.forward.__code__.co_freevars, map(cell_content, kind.forward.__closure__ or ()))
    state = [*vars(runner).items(), *captured]
    settings = {name: each for name, each in state if isinstance(each, _SETTINGS) and each is not None}
    return f"{kind.__module__}.{kind.__name__}: {text_of(settings)}"


@cache
def _libraries() -> str:
    """Names all that a tactic's kernel may come from. In another build, its index can mean another kernel."""
    versions = {name: each for name, each in autotuner._collect_metadata().items() if name != "gpu"}
    versions["nvcc"] = str(import_now("flashinfer.jit.cpp_ext").get_cuda_version())
    packages = ("torch", "triton", "flashinfer-cubin", "flashinfer-jit-cache")
    versions |= {name: each.version for name in packages for each in metadata.distributions(name=name)}
    return lines_of([*versions.items(), ("files", tuning_inputs.build_of("flashinfer"))])

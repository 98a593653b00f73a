"""Proves that no rank of a job can wait for another in an autotuner's benchmark.

A rank that has a stored result skips the benchmark, and one that waited for it there would wait for ever. Ranks can be
started in ways that leave no trace, so the proof is asked of every process.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import triton
import triton.testing
from triton.runtime.autotuner import Autotuner, Heuristics

from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.triton import local_kernels, local_python
from kernelcache.integrations.triton.global_values import home_of, is_tritons

# Set by torchrun and its like, Open MPI, MPICH and srun.
_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# The groups of knobs whose hooks run in a launch or a compile.
_WITH_HOOKS = ("runtime", "compilation")


def check_none_can_wait(tuner: Any, kernel: Any, configs: list[Any], given: Mapping[str, Any]) -> None:
    """Raises Uncacheable unless all that a benchmark runs is known to be local. `given` has the launch's arguments."""
    hooks = [(name, hook) for name, hook in _hooks(tuner, kernel, configs) if not _is_tritons_own(hook)]
    # These are given the launch's tensors to work on, and there a tensor may be another rank's memory.
    if hooks and _has_several_ranks():
        raise Uncacheable(f"the job's ranks may meet in its {hooks[0][0]}", Cause.COLLECTIVE)
    for name, code in (*hooks, *_other_python(tuner, kernel, given)):
        if not _is_tritons_own(code) and (doubt := local_python.doubt_about(code)):
            raise Uncacheable(f"a rank may wait for another in its {name}, which has {doubt}", Cause.COLLECTIVE)
    arguments = [*given.items(), *(each for config in configs for each in config.kwargs.items())]
    arguments += [(each.name, each.default) for each in kernel.params if each.has_default]
    if doubt := local_kernels.doubt_about(kernel, [each for each in arguments if each[0] in kernel.arg_names]):
        raise Uncacheable(f"its kernel has {doubt}, with which it may wait for another rank", Cause.COLLECTIVE)


def _hooks(tuner: Any, kernel: Any, configs: list[Any]) -> Iterator[tuple[str, object]]:
    """Yields the functions that the program may have added to this benchmark."""
    yield from (("configs' pre_hook", config.pre_hook) for config in configs)
    # Triton fills `do_bench` in at its first use, from `_do_bench` or the driver.
    timer = vars(tuner).get("_do_bench") or vars(tuner).get("do_bench")
    if timer is not triton.runtime.driver.active.get_benchmarker():
        yield "do_bench", timer
    yield from (("pre_hook", tuner.pre_hook), ("post_hook", tuner.post_hook))
    yield from (("pre-run hook", hook) for hook in kernel.pre_run_hooks)


def _other_python(tuner: Any, kernel: Any, given: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Yields the rest of the Python that runs at each launch."""
    if getattr(tuner._bench, "__func__", None) is not Autotuner._bench:
        yield "_bench", tuner._bench
    yield "_bench", getattr(Autotuner._bench, "__wrapped__", Autotuner._bench)
    yield from (("timer", getattr(triton.testing, name)) for name in ("do_bench", "do_bench_cudagraph"))
    if callable(given.get("grid")):
        yield "grid", given["grid"]
    wrapper = tuner
    while wrapper is not kernel:
        wrapper = wrapper.fn
        yield "run method", getattr(wrapper.run, "__func__", wrapper.run)
        if isinstance(wrapper, Heuristics):
            yield from ((f"heuristic for {name}", each) for name, each in wrapper.values.items())
    yield "launch_metadata", kernel.launch_metadata
    for name in ("_allocator", "_profile_allocator"):
        holder: Any = getattr(sys.modules.get("triton.runtime._allocation"), name, None)
        yield "allocator", holder.get() if hasattr(holder, "get") else holder
    for group in (getattr(triton.knobs, name) for name in _WITH_HOOKS):
        for name in filter(lambda each: each.endswith(("_hook", "listener")), dir(group)):
            hook = getattr(group, name)
            yield from ((name, each) for each in getattr(hook, "calls", [hook]))


def _is_tritons_own(code: object) -> bool:
    return code is None or is_tritons(home_of(code))


def _has_several_ranks() -> bool:
    counts = (os.environ.get(name, "") for name in _RANK_COUNTS)
    if any(count.isdecimal() and int(count) > 1 for count in counts):
        return True
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return False
    return bool(distributed.get_world_size() > 1)

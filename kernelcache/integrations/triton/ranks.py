"""Tells when the ranks of a job may meet inside an autotuner's benchmark.

A rank that took a stored result would skip the benchmark, and leave the others waiting in its collective.
"""

import os
import sys
from types import FrameType
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from kernelcache.integrations.triton.global_values import home_of, is_tritons
from kernelcache.support.log import inform

# Set by torchrun and its like, Open MPI, MPICH and srun.
_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# A subclass of the manager, or a wrapper of one of its methods, comes between it and the autotuner.
_FRAMES_SEARCHED = 4


def may_meet(tuner: Any, configs: list[Any]) -> bool:
    """Whether the job has several ranks, and the benchmark of these configs runs the user's own Python."""
    if not _has_several_ranks() or not (code := _users_code(tuner, configs)):
        return False
    inform(lambda: f"The tuning of {tuner.base_fn.__name__} is not shared, since the ranks may meet in its {code}.")
    return True


def may_meet_in_caller(frame: FrameType | None) -> bool:
    """Does the same for the autotuner that is looking for Triton's own file of results, at or just above a frame."""
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_code.co_name == "check_disk_cache":
            return may_meet(frame.f_locals["self"], frame.f_locals["configs"])
        frame = frame.f_back
    return False


def _has_several_ranks() -> bool:
    counts = (os.environ.get(name, "") for name in _RANK_COUNTS)
    if any(count.isdecimal() and int(count) > 1 for count in counts):
        return True
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return False
    return bool(distributed.get_world_size() > 1)


def _users_code(tuner: Any, configs: list[Any]) -> str:
    """Names what the user has put in a benchmark, or returns ""."""
    if any(config.pre_hook for config in configs):
        return "configs' pre_hook"
    if getattr(type(tuner), "_bench", None) is not Autotuner._bench or "_bench" in vars(tuner):
        return "own _bench"
    # Triton fills `do_bench` in at its first use, from `_do_bench` or the driver.
    timer = vars(tuner).get("_do_bench") or vars(tuner).get("do_bench")
    if timer is not None and not is_tritons(home_of(timer)) and timer is not _drivers_timer():
        return "do_bench"
    for name in ("pre_hook", "post_hook"):
        if not is_tritons(home_of(getattr(tuner, name))):
            return name
    function = tuner.fn
    while function is not None:
        if getattr(function, "pre_run_hooks", None):
            return "pre-run hook"
        function = getattr(function, "fn", None)
    return ""


def _drivers_timer() -> object:
    return triton.runtime.driver.active.get_benchmarker()

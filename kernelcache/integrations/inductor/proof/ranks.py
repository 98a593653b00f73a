"""A process's place among the ranks of its job, and whether they have met."""

import sys
from collections.abc import Callable
from typing import Any

import torch

from kernelcache.errors import Cause, Uncacheable
from kernelcache.integrations.inductor.torch_state import setting

_COLLECTIVE_NAMESPACES = ("c10d", "_c10d", "_dtensor", "device_mesh", "fsdp", "symm_mem")
# With any of these on, ranks exchange data while they compile. One process alone does not, so it cannot find that out.
_COLLECTIVE_SWITCHES = (
    "_inductor.config.reorder_for_compute_comm_overlap",
    "_inductor.config.aten_distributed_optimizations.enable_overlap_scheduling",
    "_inductor.config.aten_distributed_optimizations.spmd_check",
    "_inductor.config.test_configs.aten_fx_overlap_scheduling",
    "_inductor.config.distributed_max_autotune_gemm",
    "_inductor.config_comms.runtime_estimations_align_across_all_distributed_ranks",
    "_functorch.config._sync_decision_cross_ranks",
    "_functorch.config._sync_cache_decision_cross_ranks",
    "_functorch.config._broadcast_rank0_decision",
)


def are_several() -> bool:
    """Whether this process is one of several ranks."""
    return _is_a_rank() and bool(torch.distributed.get_world_size() > 1)


def place() -> list[str]:
    """Lists the rank, and the members of each of its groups under the name that a graph knows the group by."""
    if not _is_a_rank():
        return []
    own = [f"rank: {torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"]
    return own + sorted(f"group {text_of(group)}" for group in _groups())


def is_collective(op: Any) -> bool:
    """Whether one of torch's ops involves other ranks."""
    return str(op).startswith(_COLLECTIVE_NAMESPACES)


def text_of(value: Any) -> str:
    """Describes a process group or a mesh, with this rank's place in it. Any other value gives ""."""
    if not torch.distributed.is_available():
        return ""
    if issubclass(type(value), torch.distributed.ProcessGroup):
        if value not in _groups():
            raise Uncacheable("it holds a process group that has been destroyed")
        return f"{value.group_name}: {_abridged(torch.distributed.get_process_group_ranks(value))}"
    if issubclass(type(value), torch.distributed.DeviceMesh):
        with torch.utils._python_dispatch._disable_current_modes():
            members = _abridged(value.mesh.flatten().tolist())
        names = value.mesh_dim_names, getattr(value, "_dim_group_names", None)
        return f"{value.device_type} mesh {tuple(value.shape)} of {members} {names} at {value.get_coordinate()}"
    return ""


def pickle_meshes_alike(original: Callable[..., None], self: Any, *rest: Any, **more: Any) -> None:
    """Makes torch's key of a mesh the same in every run. A mesh's own pickle has a Python hash and a thread's id."""
    original(self, *rest, **more)
    if torch.distributed.is_available():
        self.dispatch_table[torch.distributed.DeviceMesh] = lambda mesh: (str, (text_of(mesh),))


def reason_to_compile_together() -> str:
    """Says why all ranks must compile together, or returns "" if no setting makes them."""
    if not are_several():
        return ""
    if switch := next(filter(setting, _COLLECTIVE_SWITCHES), None):
        return f"with torch.{switch}, the ranks compile together"
    # If such an op holds a collective, all ranks time it together.
    return "the ranks may autotune a custom op together" if _has_autotuned_custom_op() else ""


def collectives_so_far() -> dict[str, int]:
    """Returns the number of collectives that each group has begun. Raises Uncacheable if one does not count them."""
    counts = {}
    for group in _groups() if are_several() else ():
        try:
            counts[group.group_name] = group._get_sequence_number_for_group()
        except RuntimeError:
            # That one stands in for the other ranks, and reaches none.
            if (backend := torch.distributed.get_backend(group)) != "fake":
                reason = f"the {backend} back end does not say whether a collective has run"
                raise Uncacheable(reason, Cause.COLLECTIVE) from None
    return counts


def _is_a_rank() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def _groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


def _abridged(members: list[int]) -> str:
    steps = range(members[0], members[-1] + 1, max(members[1] - members[0], 1)) if len(members) > 2 else None
    return str(steps if steps and list(steps) == members else members)


def _has_autotuned_custom_op() -> bool:
    module = sys.modules.get("torch._inductor.kernel.custom_op")
    lowerings = getattr(module, "user_lowerings", None) or getattr(module, "lowerings", {})
    return any(module and getattr(each, "__globals__", None) is vars(module) for each in lowerings.values())

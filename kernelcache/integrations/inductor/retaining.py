"""Lets a job retain its graph after a hit, as it could after a compile.

Torch compiles a backward graph at the first backward pass. Unless that pass retains the graph, the code may overwrite
the tensors that were saved for it. A hit brings the first job's choice along, and torch would then refuse to retain.
"""

from collections.abc import Callable
from typing import Any

import torch


def allow_in(entry: Any) -> None:
    """Changes an AOTAutograd entry that has just been loaded, so that a pass that retains overwrites only copies."""
    donated = entry.runtime_metadata.bw_donated_idxs
    if entry.compiled_bw and donated:
        prepare = entry.compiled_bw.post_compile
        entry.compiled_bw.post_compile = lambda *arguments: _sparing(prepare(*arguments), frozenset(donated))
        entry.runtime_metadata.bw_donated_idxs = []


def _sparing(backward: Callable[[list[Any]], Any], donated: frozenset[int]) -> Any:
    def run(inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            copy = torch._inductor.utils.clone_preserve_strides
            with torch.no_grad():
                inputs[:] = [copy(each) if number in donated else each for number, each in enumerate(inputs)]
        return backward(inputs)

    # Dynamo must no more trace this than the graph itself.
    disabled: Any = torch._dynamo.disable(run)
    disabled._boxed_call = True
    return disabled

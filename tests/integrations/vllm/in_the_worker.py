"""What engine_job.py does in vLLM's worker, which imports this. In an earlier process its imports would start CUDA."""

import json
import os

import simulated_card  # noqa: F401
import torch
from torch._dynamo.utils import counters
from vllm.compilation.backends import CompilerManager
from vllm.model_executor.models.qwen3 import Qwen3MLP


class Extension:
    """vLLM imports this module to find it."""


def compile_and_report(*arguments, original=CompilerManager.compile, **options):
    """Reports on each piece of the model."""
    before, started = counters["inductor"]["fxgraph_cache_hit"], sum(os.times()[:4])
    compiled = original(*arguments, **options)
    results = {"seconds": sum(os.times()[:4]) - started, "hits": counters["inductor"]["fxgraph_cache_hit"] - before}
    os.write(1, f"result {json.dumps(results)}\n".encode())
    return compiled


def add_to_the_last_piece(default):
    @torch.library.custom_op("job::shift", mutates_args=())
    def shift(x: torch.Tensor, by: float = default) -> torch.Tensor:
        return x + by

    shift.register_fake(lambda x, by=0: torch.empty_like(x))
    forward = Qwen3MLP.forward
    Qwen3MLP.forward = lambda self, x: forward(self, shift(x) if "layers.1" in self.down_proj.prefix else x)


CompilerManager.compile = compile_and_report
if "DEFAULT_OF_THE_OP" in os.environ:
    add_to_the_last_piece(float(os.environ["DEFAULT_OF_THE_OP"]))

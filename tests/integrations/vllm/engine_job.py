"""Starts vLLM's engine on a tiny model with dummy weights, once for each argument, and reports on each start.

An argument is JSON, with the arguments of `start`. Each engine has a fork of its own, to save the time of the imports.
"""

import json
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import torch
from vllm import LLM, SamplingParams, envs
from vllm.compilation.passes.inductor_pass import InductorPass

MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "max_position_embeddings": 128,
    "torch_dtype": "bfloat16",
}
ENGINE = {"load_format": "dummy", "skip_tokenizer_init": True, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 24}


class Replace(InductorPass):
    """Puts another op in the place of the activation's exponential, unless the piece has the custom op."""

    def __init__(self, op):
        self.op = op

    def __call__(self, graph):
        if not any(str(node.target).startswith("job.") for node in graph.nodes):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.exp.default):
                node.target = getattr(torch.ops.aten, self.op).default

    def uuid(self):
        return "never changed"


def start(model=(), op_of_a_pass=None, default_of_an_op=None, generates=False, **options):
    """`model` has changes to the model's config, and `options` are those of `LLM`."""
    # So a graph has only the kernels that it brings.
    for kernels in Path(envs.VLLM_CACHE_ROOT).glob("torch_compile_cache/*/*/inductor_cache"):
        shutil.rmtree(kernels)
    (folder := Path(__file__).with_name("model")).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODEL | dict(model)))
    if op_of_a_pass:
        passes = {"post_grad_custom_post_pass": Replace(op_of_a_pass)}
        options["compilation_config"] = {"inductor_compile_config": passes}
    if default_of_an_op:
        os.environ["DEFAULT_OF_THE_OP"] = str(default_of_an_op)
    engine, answer = LLM(str(folder), worker_extension_cls="in_the_worker.Extension", **ENGINE | options), None
    if generates:
        sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=0, detokenize=False)
        output = engine.generate({"prompt_token_ids": [1, 2, 3]}, sampling)[0].outputs[0]
        answer = [*output.token_ids, output.cumulative_logprob]
    # Its process would spend seconds on freeing objects.
    engine.llm_engine.engine_core.shutdown(timeout=0.1)
    os.write(1, f"result {json.dumps({'answer': answer})}\n".encode())


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=start, kwargs=json.loads(argument))
        process.start()
        process.join()
        assert process.exitcode == 0

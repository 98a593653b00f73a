"""Runs a small Hugging Face Llama, with random weights, under torch.compile in one of the ways that people do.

It prints the losses or the tokens. The ranks of `ddp` and `fsdp2` meet on the loopback interface.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM


def new_model(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes, **options))


def batch(seed):
    # No token comes twice, so the embedding's gradient does not depend on the order of its sum.
    return torch.randperm(256, generator=torch.Generator().manual_seed(seed)).view(8, 32)


def trainer():
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in batch(0)]
    with tempfile.TemporaryDirectory() as folder:
        quietly = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        steps = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
        arguments = TrainingArguments(folder, torch_compile=True, use_cpu=True, **steps, **quietly)
        job = Trainer(new_model(use_cache=False), arguments, train_dataset=rows)
        job.train()
    print("result", [round(each["loss"], 6) for each in job.state.log_history if "loss" in each])


def generate():
    model = new_model().eval()
    model.forward = torch.compile(model.forward)
    tokens = model.generate(batch(0)[:1, :8], max_new_tokens=6, do_sample=False, cache_implementation="static")
    print("result", tokens[0].tolist())


def one_rank(rank, way, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = new_model(use_cache=False)
    if way == "ddp":
        # Small buckets make Dynamo split the graph, as it does for a model of a real size.
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for layer in model.model.layers:
            layer.compile()
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(2):
        tokens = batch(2 * step + rank)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(round(loss.item(), 6))
    print(f"result of rank {rank} {losses}\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=("trainer", "ddp", "fsdp2", "generate"))
    way = parser.parse_args().way
    if way in ("ddp", "fsdp2"):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(one_rank, (way, f"{folder}/store"), nprocs=2)
    else:
        trainer() if way == "trainer" else generate()

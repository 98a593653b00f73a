"""Trains a small Hugging Face Llama, with random weights, under torch.compile. It prints as train_torch.py does."""

import argparse
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=2)
parser.add_argument("--layers", type=int, default=1)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
options = parser.parse_args()

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": options.layers, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, use_cache=False, **sizes)).to(options.device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
compiled = torch.compile(model)
seconds = []
for step in range(options.steps):
    # No token comes twice, so the embedding's gradient does not depend on the order of its sum.
    tokens = torch.randperm(256).view(8, 32).to(options.device)
    started = time.perf_counter()
    loss = compiled(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.6f}")
    seconds.append(time.perf_counter() - started)
print(f"first step: {seconds[0]:.3f} s")

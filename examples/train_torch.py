"""Trains a small transformer to continue counting sequences, under torch.compile. It knows nothing of kernelcache.

kernelcache run -- python examples/train_torch.py
"""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, CONTEXT, WIDTH, HEADS = 64, 32, 64, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


class Transformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.tokens = nn.Linear(VOCABULARY, WIDTH, bias=False)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 50)
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens, targets):
        # An embedding's gradient is summed in no fixed order. One-hot rows give the same losses in every run.
        x = self.tokens(functional.one_hot(tokens, VOCABULARY).float()) + self.positions
        logits = self.head(self.blocks(x))
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch(size, device):
    start, stride = torch.randint(VOCABULARY, (size, 1)), torch.randint(1, 4, (size, 1))
    sequences = ((start + stride * torch.arange(CONTEXT + 1)) % VOCABULARY).to(device)
    return sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Transformer(options.layers).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    compiled = torch.compile(model)
    seconds = []
    for step in range(options.steps):
        started = time.perf_counter()
        loss = compiled(*batch(options.batch, options.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.6f}")
        seconds.append(time.perf_counter() - started)
    print(f"first step: {seconds[0]:.3f} s")


if __name__ == "__main__":
    main()

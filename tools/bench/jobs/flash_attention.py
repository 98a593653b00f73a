"""Prints the CPU seconds of FlashAttention-4's first forward and backward call. See parts/cute.py."""

import time

import torch
from flash_attn.cute import flash_attn_func

q, k, v = (torch.randn(2, 2048, 16, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(3))
upstream = torch.randn_like(q)
started = time.process_time()
output, _ = flash_attn_func(q, k, v, causal=True)
between = time.process_time()
output.backward(upstream)
print(between - started, time.process_time() - between)

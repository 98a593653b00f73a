"""Runs FlashAttention-4 forward and backward, and quack's RMSNorm, on CUDA tensors.

With `check`, it prints each result's largest difference from torch's.
"""

import gc
import json
import sys

# Collections take a good part of torch's import.
gc.disable()

import quack  # noqa: E402
import torch  # noqa: E402
from flash_attn.cute import flash_attn_func  # noqa: E402
from torch.nn import functional  # noqa: E402

torch.manual_seed(0)
q, k, v = (torch.randn(2, 256, 4, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True) for _ in range(3))
output, _ = flash_attn_func(q, k, v, causal=True)
gradients = torch.autograd.grad(output, (q, k, v), upstream := torch.randn_like(output))
x, weight = torch.randn(64, 1024, device="cuda"), torch.randn(1024, device="cuda")
normed = quack.rmsnorm(x, weight, eps=1e-6)

if "check" in sys.argv:
    heads_first = (each.float().transpose(1, 2) for each in (q, k, v))
    wanted = functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    references = wanted, *torch.autograd.grad(wanted, (q, k, v), upstream.float())
    pairs = zip((output, *gradients, normed), (*references, functional.rms_norm(x, (1024,), weight, 1e-6)))
    print(json.dumps([(ours.float() - theirs.float()).abs().max().item() for ours, theirs in pairs]))

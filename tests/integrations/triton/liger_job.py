"""A forward and a backward pass through some of liger-kernel's layers, on the device that the first argument names.

It knows nothing of kernelcache.
"""

import sys

import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction

# RMSNorm's backward pass is given the rows for each multiprocessor, and liger counts one on the CPU. Triton specialises
# on 1 and on multiples of 16, which this number gives neither there nor on a GPU with 41 to 599 multiprocessors.
ROWS = 600


def step(device):
    torch.manual_seed(0)

    def values(*shape):
        return torch.randn(shape, dtype=torch.bfloat16).to(device).requires_grad_()

    hidden = LigerRMSNormFunction.apply(values(ROWS, 256), values(256), 1e-6)
    hidden = LigerSiLUMulFunction.apply(hidden, values(ROWS, 256))
    hidden = LigerGELUMulFunction.apply(hidden, values(ROWS, 256))
    heads = hidden.view(1, ROWS, 4, 64).transpose(1, 2)
    queries, keys = LigerRopeFunction.apply(heads, values(1, 4, ROWS, 64), values(1, ROWS, 64), values(1, ROWS, 64))
    logits = (queries + keys).transpose(1, 2).reshape(ROWS, 256)
    loss = LigerCrossEntropyFunction.apply(logits, torch.arange(ROWS, device=device) % 256, None)[0]
    (loss / 2).backward()
    return loss.item()


if __name__ == "__main__":
    print(step(sys.argv[1]))

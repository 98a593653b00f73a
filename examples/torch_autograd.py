"""A differentiable torch op whose forward and backward passes are each one kernel of `kc.jit`."""

import numpy as np
import torch

import kernelcache as kc

silu = kc.jit(lambda x: x / (1 + np.exp(-x)))


@kc.jit
def silu_gradient(x, grad):
    s = 1 / (1 + np.exp(-x))
    return grad * s * (1 + x * (1 - s))


class SiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return silu(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return silu_gradient(*ctx.saved_tensors, grad)


if __name__ == "__main__":
    x = torch.randn(8, requires_grad=True)
    SiLU.apply(x).sum().backward()
    print(x.grad)

"""An ordinary Triton program, which knows nothing of kernelcache."""

import hashlib
import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def double(pointer, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(pointer + offsets, tl.load(pointer + offsets) * 2)


if __name__ == "__main__":
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
    source = ASTSource(double, {"pointer": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 128})
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    print(
        json.dumps(
            {"hit": hits[0], "cubin": hashlib.sha256(kernel.asm["cubin"]).hexdigest(), "stages": sorted(kernel.asm)}
        )
    )

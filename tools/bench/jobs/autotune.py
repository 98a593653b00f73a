"""Prints the CPU seconds of a first call that Helion or FlashInfer tunes. See parts/autotuners.py."""

import os
import sys
from functools import partial

import torch

IS_SIMULATED = "_KERNELCACHE_STAND_IN_NAME" in os.environ

if sys.argv[1] == "helion":
    import helion
    import helion.language as hl

    def softmax(x):
        out = torch.empty_like(x)
        for rows in hl.tile(x.size(0)):
            out[rows, :] = torch.nn.functional.softmax(x[rows, :], dim=1)
        return out

    def prepare():
        kernel = helion.kernel(softmax, autotune_effort="quick", autotune_accuracy_check=not IS_SIMULATED)
        return partial(kernel, torch.randn(256, 512, device="cuda"))

else:
    import flashinfer
    from flashinfer.autotuner import AutoTuner, autotune

    def prepare():
        if IS_SIMULATED:
            AutoTuner._CUDA_GRAPH_DELAY_MICRO_SECS = AutoTuner.get().stream_delay_micro_secs = 0
        a = torch.zeros(16, 1024, device="cuda", dtype=torch.bfloat16)
        b, scales = (torch.zeros(1024, width, device="cuda", dtype=torch.uint8) for width in (512, 64))
        weights = flashinfer.prepare_bf16_fp4_weights(b, scales.view(torch.float8_e4m3fn), backend="cute-dsl")

        def multiply():
            with autotune(tuning_buckets=(1, 4, 16)):
                flashinfer.mm_bf16_fp4(a, *weights, backend="cute-dsl")

        return multiply


# Helion's workers import this file.
if __name__ == "__main__":
    call = prepare()
    started = sum(os.times()[:4])
    call()
    print(sum(os.times()[:4]) - started)

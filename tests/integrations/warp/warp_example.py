"""Runs Warp's own wave example for a few frames, and prints a digest of the result and the first frame's time."""

import hashlib
import sys
import time

import warp as wp
from warp.examples.core.example_wave import Example

with wp.ScopedDevice(sys.argv[1]):
    example, started = Example(stage_path=None), time.perf_counter()
    example.step()
    first = time.perf_counter() - started
    example.step()
    heights = example.sim_grid0.numpy()
assert heights.any()
print("heights:", hashlib.sha256(heights.tobytes()).hexdigest())
print(f"first step: {first:.3f} s")

"""The adapter that all of Triton's entries go through."""

import triton

from kernelcache.cache.adapter import Adapter

ORIGIN = "triton"
ADAPTER = Adapter(ORIGIN)
TOOLCHAIN = f"triton {triton.__version__}"
# What a message calls it.
LIBRARY = f"Triton {triton.__version__}"

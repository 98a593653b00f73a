"""The adapter that all of Triton's entries go through."""

import triton

from kernelcache.cache.adapter import Adapter

ORIGIN = "triton"
# Names a kernel whose builds are a search's candidates, which are not shared. The search's workers inherit it.
TRIAL_VARIABLE = "_KERNELCACHE_TRITON_ON_TRIAL"
ADAPTER = Adapter(ORIGIN)
TOOLCHAIN = f"triton {triton.__version__}"
# What a message calls it.
LIBRARY = f"Triton {triton.__version__}"

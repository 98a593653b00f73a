"""The adapter for Triton: TRITON_CACHE_MANAGER=kernelcache.integrations.triton:TritonCacheManager."""

# First, since under `kernelcache run` this import itself imports the manager, which must not be half loaded then.
import triton  # noqa: F401

from kernelcache.integrations.triton.manager import TritonCacheManager

__all__ = ["TritonCacheManager"]

"""From a Python function to a plan of fused kernels. Nothing here knows of targets or caches."""

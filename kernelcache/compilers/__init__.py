"""Targets, the compilers that kernelcache itself runs, and `compile_cuda`."""

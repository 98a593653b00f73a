"""Kernels in CUDA, built by NVRTC, for CuPy arrays."""

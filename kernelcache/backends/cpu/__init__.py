"""Kernels in C, built by the system compiler, for NumPy arrays."""

"""Loads and launches kernels, on the CPU and on a GPU."""

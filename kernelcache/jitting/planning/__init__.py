"""Lowers a graph to tasks and fuses them into kernels."""

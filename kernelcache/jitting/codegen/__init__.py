"""Renders a kernel as C or CUDA source."""

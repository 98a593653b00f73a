"""Thin adapters that send other libraries' kernels through the cache."""

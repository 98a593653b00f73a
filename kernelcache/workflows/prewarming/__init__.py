"""Builds kernels ahead of a job, and builds stored ones again for another GPU."""

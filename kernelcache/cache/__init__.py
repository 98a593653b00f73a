"""Keys, entries and the tiers that hold them. Nothing here knows of tracing, CUDA or CuPy."""

"""Cache, and the walk through its tiers."""

"""Cache, Claim, and the walk through the tiers. Other packages come in by `Cache` or `Client`."""

"""The cache: lookups, claims and the adapter kit. Start at cache.py, claim.py and walk.py."""

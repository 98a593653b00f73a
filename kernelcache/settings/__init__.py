"""The settings, and where the cache folder and the remote are."""

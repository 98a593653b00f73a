"""`kernelcache serve`: a local store as a remote, with a page and metrics."""

"""`run`: a job under the cache, with its signals, its prefetch and its report."""

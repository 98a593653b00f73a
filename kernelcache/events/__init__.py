"""What became of each lookup: the counters, and recordings."""

"""What became of each lookup: events, and the counters, journals, run reports and recordings made of them."""

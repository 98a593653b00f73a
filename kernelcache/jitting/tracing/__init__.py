"""Runs a function on stand-ins for its arrays, and records a graph by NumPy's rules."""

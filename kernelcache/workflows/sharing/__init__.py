"""Copies entries and run reports between a store and a remote."""

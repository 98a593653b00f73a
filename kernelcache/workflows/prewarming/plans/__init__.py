"""Prewarms a plan: many jobs for many targets. One job for one target is a cell."""

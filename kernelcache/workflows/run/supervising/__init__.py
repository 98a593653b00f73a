"""Stands between a job and whoever started it, so that neither notices: signals, stops and the exit status."""

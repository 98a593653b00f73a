"""Turns entries, reports and tables into text for a terminal."""

"""Describes and compares entries, and says why a kernel missed."""

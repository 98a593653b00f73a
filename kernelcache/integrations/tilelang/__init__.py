"""The adapter for TileLang."""

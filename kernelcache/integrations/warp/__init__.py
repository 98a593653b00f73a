"""The adapter for NVIDIA Warp."""

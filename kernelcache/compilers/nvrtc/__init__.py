"""NVRTC, and the freezing of CUDA source with all of the headers that it can reach."""

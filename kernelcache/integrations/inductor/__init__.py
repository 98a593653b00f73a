"""The adapter for torch.compile: its graphs, C++ kernels, instruction set probes and autotuning results."""

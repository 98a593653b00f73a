"""From a Kernel to a running binary: one renderer, and a dialect, a toolchain and a device for each back end."""

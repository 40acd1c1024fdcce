"""Compiling, loading and calling the kernels in `csrc/`."""

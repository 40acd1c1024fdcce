"""The ways to take a window's forward and backward passes: eager, recorded on a CPU, or as a CUDA graph."""

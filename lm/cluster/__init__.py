"""Manages a run's processes, the signals that stop it, and Slurm. The caller supplies the function to run."""

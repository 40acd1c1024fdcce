"""A run's processes, the signals that stop it, and Slurm. It is handed the function to run."""

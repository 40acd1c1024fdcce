"""Hydra's jobs: the trials of a sweep, resuming one, and Optuna's searches."""

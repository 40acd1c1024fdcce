"""Runs Hydra's jobs: the trials of a sweep, a resumed sweep, and Optuna's searches."""

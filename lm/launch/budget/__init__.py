"""Fits a run to `minutes=N`: `scaling` has the recipe for each size, `stopwatch` times one, and `planning` chooses."""

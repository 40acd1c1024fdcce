"""Fits a recipe to its text, or to `minutes=N`.

`scaling` has the recipe for each size, and `text_size` chooses from the text alone. For a time budget, `stopwatch`
times a recipe, `planning` chooses, and `keeping` watches the clock while the run goes on.
"""

"""Turns the words that were typed, or a saved run, into the settings of one run."""

"""Carries out one run: it checks the settings, assembles the parts, trains and saves."""

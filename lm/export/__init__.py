"""Writes a model in other tools' formats."""

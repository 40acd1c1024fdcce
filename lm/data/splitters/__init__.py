"""The ways to cut a line into tokens: one file for each library."""

"""Adapts Lightning's loggers, one in each file, to write into a run folder and to go on where a run stopped."""

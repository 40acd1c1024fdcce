"""Lightning's own loggers, one file each, made to write into a run folder and to go on where a run stopped."""

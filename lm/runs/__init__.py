"""What is on disk: run folders and finding them, settings, results, checkpoints, model folders and older formats."""

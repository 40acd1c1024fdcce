"""What is on disk: the run folder, checkpoints, the model folder, results, and comparing them."""

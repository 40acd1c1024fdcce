"""Shows runs to people, through the loggers, TensorBoard's HParams, and `compare` and its plots."""

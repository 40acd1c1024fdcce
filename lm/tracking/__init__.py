"""What shows runs to people: the loggers, TensorBoard's HParams, `compare` and its plots."""

"""From a command line to a Trainer: composing, checking, resuming, processes and signals."""

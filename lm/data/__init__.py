"""Turns text into training data: tokenizers, the vocabulary, spelling, corpora with their splits, and batches."""

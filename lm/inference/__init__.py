"""Scores, evaluates and samples text with a trained model. Nothing here imports Lightning or Hydra."""

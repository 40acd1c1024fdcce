# @package _global_
# Tunes each contestant alike, and tests its best setting with new seeds: python train.py -m experiment=study model=quick,gru
defaults:
  - override /hydra/sweeper: search

hydra:
  sweeper:
    n_trials: 12
    seeds: 3
    sampler:
      n_startup_trials: 4

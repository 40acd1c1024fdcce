# @package _global_
# Searches for the best value of the monitored figure: python train.py -m experiment=optuna
defaults:
  - override /hydra/sweeper: search

hydra:
  sweeper:
    params:  # ranges that suit AdamW, as in quick and strong
      model.lr: tag(log, interval(0.002, 0.02))
      model.dropout: interval(0.0, 0.4)
      model.weight_decay: tag(log, interval(0.03, 0.4))

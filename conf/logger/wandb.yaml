# Weights & Biases. It needs the `wandb` extra. Any argument of Lightning's WandbLogger can be added.
wandb:
  _target_: lm.tracking.loggers.wandb.RunWandbLogger
  project: null   # by default $WANDB_PROJECT, or else wordlm
  offline: false  # true keeps it in the run's wandb/ until `wandb sync`

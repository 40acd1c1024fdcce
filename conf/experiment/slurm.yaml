# @package _global_
# One Slurm job for each trial: python train.py -m experiment=slurm hydra.launcher.partition=NAME seed=1,2
defaults:
  - override /hydra/launcher: requeued_slurm

trainer:
  enable_progress_bar: false
hydra:
  launcher:
    timeout_min: 2880
    cpus_per_task: 8
    mem_gb: 16

# The sweeper of experiment=optuna and experiment=study. docs/reference/searches.md explains each key.
_target_: hydra_plugins.wordlm_search.SearchSweeper
direction: ${direction:${monitor},${monitor_mode}}
study_name: wordlm
storage: null
n_trials: 20
n_jobs: 1
seeds: null
params: {}
sampler:
  name: tpe
  seed: 0
  n_startup_trials: 5
pruner: null
pruner_args: {}
# wordlm sets these.
sweep_name: null
trial: null

# Set one to null to turn it off, as in callbacks.sample=null.
defaults: [minimal, _self_]
partial_validation:
  _target_: lm.callbacks.partial_validation.PartialValidation
  every_n_tokens: 2000000
  windows: 5
grad_norm:
  _target_: lm.callbacks.grad_norm.GradNorm
dashboard:
  _target_: lm.callbacks.dashboard.Dashboard
sample:
  _target_: lm.callbacks.sample.Sample
  words: 60
early_stopping:
  _target_: lm.callbacks.early_stopping.EarlyStopping
  patience: null  # stop after this many validations without a better perplexity
progress:
  _target_: lm.callbacks.progress.Progress

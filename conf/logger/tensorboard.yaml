# Curves, samples and the dashboard in the run's tensorboard/, for `make board`.
tensorboard:
  _target_: lm.tracking.loggers.tensorboard.RunTensorBoardLogger

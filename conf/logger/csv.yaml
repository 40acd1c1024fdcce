# Every scalar in the run's csv/metrics.csv.
csv:
  _target_: lm.tracking.loggers.csv.RunCSVLogger

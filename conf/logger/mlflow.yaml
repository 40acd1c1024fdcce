# MLflow. It needs the `mlflow` extra. Any argument of Lightning's MLFlowLogger can be added.
mlflow:
  _target_: lm.tracking.loggers.mlflow.RunMLFlowLogger
  experiment_name: wordlm
  tracking_uri: null  # by default $MLFLOW_TRACKING_URI, or else the run's mlflow/mlflow.db

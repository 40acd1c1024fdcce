name: optuna
best_params:
  model.lr: 0.007013150820373313
  model.dropout: 0.1694619197355619
  model.weight_decay: 0.1598499711610834
best_value: 15.702389511006146

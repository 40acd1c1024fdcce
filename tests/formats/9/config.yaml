seed: 1
minutes: null
resume: null
rerun: null
allow_changes: false
init_from: null
snapshots: null
threads: 1
tf32: true
cuda_graph: true
checkpoint_minutes: 5.0
logger:
  tensorboard:
    _target_: lm.tracking.loggers.tensorboard.RunTensorBoardLogger
module: null
extra: {}
model:
  name: quick
  layer: recurrent
  layer_args: {}
  block: plain
  mlp: 0.0
  conv: 0
  head: softmax
  head_args: {}
  parameters: null
  cell: lstm
  hidden_size: 8
  embedding_size: 8
  num_layers: 1
  tied: true
  projection: true
  shortcut: true
  recurrent_bias: true
  init_range: null
  embedding_std: 0.05
  unigram_bias: true
  forget_bias: 2.0
  dropout: 0.03
  input_dropout: null
  hidden_dropout: null
  output_dropout: null
  locked_dropout: false
  word_dropout: 0.0
  weight_drop: 0.0
  zoneout_h: 0.0
  zoneout_c: 0.0
  activation_penalty: 0.0
  temporal_penalty: 0.0
  adversarial: 0.02
  weight_decay: 0.15
  decay_biases: false
  batch_size: 4
  bptt: 6
  vary_bptt: false
  rotate: true
  epochs: 2
  loss: mean
  sampled_words: 0
  optimizer: adamw
  optimizer_args: {}
  lr: 0.02
  clip: 1.0
  beta1: 0.7
  beta2: 0.998
  schedule: linear
  warmup_steps: 0
  flat_epochs: 0
  decay: 1.0
  patience: 0
  cuts: []
  average: none
  average_decay: 0.999
  keep: last
data:
  name: text
  path: text
  encoding: utf-8
  column: null
  keyed: false
  tokenizer: whitespace
  tokenizer_model: null
  lowercase: false
  keep_blank_lines: false
  max_vocab: null
  min_count: null
  grow_vocab: false
  as_written: false
  rules: 2
trainer:
  max_epochs: null
  max_steps: 29
  max_time: null
  accelerator: cpu
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  accumulate_grad_batches: 1
  log_every_n_steps: 1
  val_check_interval: null
  check_val_every_n_epoch: 1
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  num_sanity_val_steps: 0
  enable_progress_bar: false
  enable_checkpointing: true
  logger: true
backend: fused
callbacks:
  throughput:
    _target_: lm.callbacks.throughput.Throughput
    warmup_steps: 3
  perplexity:
    _target_: lm.callbacks.perplexity.Perplexity
  grad_norm:
    _target_: lm.callbacks.grad_norm.GradNorm
  dashboard:
    _target_: lm.callbacks.dashboard.Dashboard
  sample:
    _target_: lm.callbacks.sample.Sample
    words: 60
  early_stopping:
    _target_: lm.callbacks.early_stopping.EarlyStopping
    patience: 3
  progress:
    _target_: lm.callbacks.progress.Progress

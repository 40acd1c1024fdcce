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
  name: small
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
  embedding_size: null
  num_layers: 2
  tied: false
  projection: false
  shortcut: false
  recurrent_bias: false
  init_range: 0.1
  embedding_std: null
  unigram_bias: false
  forget_bias: 0.0
  dropout: 0.0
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
  adversarial: 0.0
  weight_decay: 0.0
  decay_biases: true
  batch_size: 4
  bptt: 6
  vary_bptt: false
  rotate: false
  epochs: 1
  loss: sum_over_time
  sampled_words: 0
  optimizer: sgd
  optimizer_args: {}
  lr: 1.0
  clip: 5.0
  beta1: 0.9
  beta2: 0.99
  schedule: step
  warmup_steps: 0
  flat_epochs: 4
  decay: 0.5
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
  language: en
  lowercase: false
  keep_blank_lines: false
  max_vocab: null
  min_count: null
  grow_vocab: false
  as_written: false
  rules: 3
trainer:
  max_epochs: null
  max_steps: null
  max_time: null
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true
  accumulate_grad_batches: 1
  log_every_n_steps: 50
  val_check_interval: null
  check_val_every_n_epoch: 1
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  num_sanity_val_steps: 0
  enable_progress_bar: true
  enable_checkpointing: false
  logger: false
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
    patience: null
  progress:
    _target_: lm.callbacks.progress.Progress

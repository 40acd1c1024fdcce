seed: 1
resume: null
init_from: null
threads: null
tf32: true
cuda_graph: true
checkpoint_minutes: 5
logger:
  tensorboard:
    _target_: lm.launch.loggers.tensorboard.RunTensorBoardLogger
model:
  name: quick
  cell: mycells.frozen
  hidden_size: 8
  embedding_size: 4
  num_layers: 2
  tied: true
  projection: true
  shortcut: true
  bidirectional: false
  recurrent_bias: true
  init_range: null
  embedding_std: 0.05
  unigram_bias: true
  dropout: 0.1
  input_dropout: null
  hidden_dropout: null
  output_dropout: null
  locked_dropout: false
  word_dropout: 0.02
  weight_drop: 0.1
  zoneout_h: 0.0
  zoneout_c: 0.1
  activation_penalty: 0.0
  temporal_penalty: 0.0
  weight_decay: 0.15
  decay_biases: false
  batch_size: 4
  bptt: 6
  vary_bptt: false
  epochs: 3
  loss: mean
  sampled_words: 9
  optimizer: adamw
  optimizer_args: {}
  lr: 0.01
  clip: 1.0
  beta1: 0.7
  beta2: 0.998
  schedule: linear
  warmup_steps: 30
  flat_epochs: 0
  decay: 1.0
  patience: 0
  average: none
  average_decay: 0.999
  keep: best
  cell_equations:
    gates: 3
    states: 3
    vectors: 1
    recurrent: true
    forget_gate: 0
    operations:
    - add x0 r0
    - add x1 r1
    - add x2 r2
    - mul v0 state1
    - add t0 t3
    - sigmoid t4
    - mul t5 state1
    - silu t1
    - clamp t7 -1.0 1.0
    - add t6 t8
    - mul 0.75 state2
    - gt t9 0.0
    - mul -0.5 t9
    - where t11 t9 t12
    - mul 0.25 t13
    - add t10 t14
    - sigmoid t2
    - sub t9 t15
    - tanh t17
    - mul t16 t18
    results:
    - t19
    - t9
    - t15
data:
  name: text
  path: text
  encoding: utf-8
  tokenizer: whitespace
  lowercase: false
  keep_blank_lines: false
  max_vocab: null
  min_count: 1
trainer:
  max_epochs: null
  max_steps: 5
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
    patience: null
  progress:
    _target_: lm.callbacks.progress.Progress

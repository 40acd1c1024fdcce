# Every key, with the value it has unless a file of a group below, or the command line, sets it.
# docs/reference/settings.md says what each means.
defaults:
  - _self_
  - backend: fused
  - model: auto
  - data: ptb
  - trainer: default
  - callbacks: default
  - logger: tensorboard
  - experiment: null
  - override hydra/job_logging: none  # the run writes train.log itself

seed: 1
minutes: null
scale_up: true
monitor: perplexity/valid
monitor_mode: null
resume: null
rerun: null
allow_changes: false
init_from: null
snapshots: null
threads: null
tf32: true
cuda_graph: true
checkpoint_minutes: 5
logger: {}
module: null
extra: {}

model:
  name: custom
  # Shape
  layer: recurrent
  layer_args: {}
  block: plain
  mlp: 0.0
  mlp_kind: gelu
  norm: layer
  conv: 0
  head: softmax
  head_args: {}
  parameters: null
  cell: lstm
  hidden_size: 200
  embedding_size: null
  num_layers: 2
  tied: false
  projection: false
  shortcut: false
  recurrent_bias: true
  # First weights
  init_range: null
  embedding_std: null
  unigram_bias: false
  forget_bias: 0.0
  # Regularisers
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
  # Batches and loss
  batch_size: 20
  bptt: 35
  vary_bptt: false
  rotate: false
  epochs: 10
  loss: mean
  sampled_words: 0
  # Optimizer
  optimizer: sgd
  optimizer_args: {}
  lr: 20.0
  clip: 0.25
  beta1: 0.9
  beta2: 0.99
  schedule: constant
  warmup_steps: 0
  flat_epochs: 0
  decay: 1.0
  patience: 0
  cuts: []
  average: none
  average_decay: 0.999
  keep: best

data:
  name: ptb
  path: null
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
  context: stream
  answer_mark: null
  also: {}
  fraction: 1.0
  # The sizes of a task
  lines: null
  length: null
  longer_length: null
  symbols: null
  seed: null

# Lightning's arguments. Others of them can be given too; docs/reference/training.md lists the few that cannot.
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
  enable_checkpointing: true
  logger: true

hydra:
  run:
    # new_folder is a number, or under Slurm the job, and then the suffix.
    dir: ${new_folder:outputs,${short_label:${hydra.overrides.task}},${hydra.overrides.task}}
  sweep:
    dir: ${new_folder:outputs,_sweep,${hydra.overrides.task}}
    subdir: ${hydra.job.num}${label:${hydra.overrides.task},${hydra.job.config.override_dirname.exclude_keys}}
  output_subdir: null
  job:
    name: train
    chdir: false
  callbacks:
    record:
      _target_: lm.sweeps.record.SweepRecord
      resumed: false
    parallel:
      _target_: lm.sweeps.parallel.GentleJoblib
    summary:
      _target_: lm.sweeps.summary.SweepSummary
      original: null
  help:
    template: |
      Train a word-level language model.

        python train.py                                   a good model in minutes
        python train.py minutes=10                        a recipe scaled to take that long
        python train.py backend=fused model=medium        a published recipe
        python train.py model=transformer                 a Transformer of the same size
        python train.py data=prose data.path=book.txt     your own text, as it is
        python train.py data=text data.path=my.txt        your own text, with one sentence a line
        python train.py resume=outputs/RUN                continue a run or a sweep
        python train.py rerun=outputs/RUN                 repeat a run or a sweep
        python train.py -m model.dropout=0.1,0.2 seed=1,2 a sweep
        python train.py -m experiment=study model=quick,gru  tune each alike, and compare them

      Choose from each group with GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Change any setting with KEY=VALUE (docs/reference/settings.md explains each):

      $CONFIG
      `python -m lm --help` lists what can be done with a trained model.

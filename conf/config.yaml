# Every key, with the value it has unless a file of a group below, or the command line, sets it.
defaults:
  - _self_
  - backend: fused
  - model: quick
  - data: ptb
  - trainer: default
  - callbacks: default
  - logger: tensorboard
  - experiment: null
  - override hydra/job_logging: none  # the run writes train.log itself

seed: 1
minutes: null           # a budget for the whole run, which chooses the width, epochs, rate and regularisers
resume: null            # a run or a sweep to continue, or latest
init_from: null         # a run whose model gives the first weights, the shape and the vocabulary
threads: null           # for each process; by default the cores are shared out
tf32: true              # on a GPU, float32 products use TF32 on every backend
cuda_graph: true        # on a GPU, replay a step as a graph; on a CPU, its passes as a recording
checkpoint_minutes: 5
logger: {}              # filled by the group: tensorboard, csv, wandb, mlflow, or a list such as [tensorboard,csv]

model:
  name: custom
  # Shape
  cell: lstm            # or gru, capped, coupled, peephole, rnn_tanh, rnn_relu, qrnn, sru, mingru, slstm;
                        # with backend=unrolled, layer_norm and mogrifier; or your own, as in mycells.NAME
  hidden_size: 200
  embedding_size: null  # by default hidden_size
  num_layers: 2
  tied: false           # the head uses the embedding's matrix
  projection: false     # a linear map to the embedding's width; without it, tying narrows the last layer
  shortcut: false       # adds a linear map of the present word's embedding to the head's input
  bidirectional: false  # always: a language model must not see its targets
  recurrent_bias: true  # false holds bias_hh at zero
  # First weights
  init_range: null      # uniform for all parameters; by default PyTorch's for the layers, 0.1 for words
  embedding_std: null   # normal, for the embedding and the head
  unigram_bias: false   # start the head's bias at the words' log frequencies
  forget_bias: 0.0      # added to the forget gate's bias, in a cell that has one
  # Regularisers
  dropout: 0.0
  input_dropout: null   # on the embedding; this and the next two are `dropout` by default
  hidden_dropout: null  # between layers
  output_dropout: null  # after the last layer
  locked_dropout: false # one mask for a whole window
  word_dropout: 0.0     # drops whole words from the embedding
  weight_drop: 0.0      # on the recurrent matrices
  zoneout_h: 0.0
  zoneout_c: 0.0        # for every state after h
  activation_penalty: 0.0  # times the mean square of the last layer's output
  temporal_penalty: 0.0    # times the mean square of its change from step to step
  adversarial: 0.0         # each target's row moves against the head's input by this share of its norm
  weight_decay: 0.0        # each step multiplies the weights by 1 - lr x weight_decay
  decay_biases: true       # false spares the biases, so the head's can keep the words' frequencies
  # Batches and loss
  batch_size: 20        # over all devices
  bptt: 35              # steps in a window
  vary_bptt: false      # draw each window's length around bptt, and scale the rate to match
  rotate: false         # start each stream at a new place in each epoch
  epochs: 10
  loss: mean            # or sum_over_time: summed over a window's steps, averaged over the batch
  sampled_words: 0      # train with a sampled softmax over this many words; 0 is the full softmax
  # Optimizer
  optimizer: sgd        # or adamw, or a class path such as torch.optim.RMSprop
  optimizer_args: {}    # for a class path, as in model.optimizer_args.momentum=0.9
  lr: 20.0
  clip: 0.25            # the global gradient norm, or null
  beta1: 0.9            # this and the next are for adamw
  beta2: 0.99
  schedule: constant    # or step, plateau, linear, cosine
  warmup_steps: 0
  flat_epochs: 0        # step: epochs at the full rate
  decay: 1.0            # step: the factor for each later epoch; plateau: for each plateau
  patience: 0           # epochs without progress that plateau and triggered averaging put up with
  average: none         # or triggered, exponential
  average_decay: 0.999  # exponential
  keep: best            # save the weights that validated best, or the last

data:
  name: ptb
  path: null            # a file, a folder of documents or a glob, split 90/5/5; or a folder with train, valid and test
  encoding: utf-8       # a byte-order mark overrides it
  column: null          # the text is this column of a CSV, TSV, JSON Lines or .xlsx file
  keyed: false          # each line starts with an id, as in Kaldi's files
  tokenizer: whitespace # or words, sentencepiece; or torchtext's basic_english, moses, toktok, spacy, revtok, subword
  tokenizer_model: null # a SentencePiece file; by default one of max_vocab pieces, or 8000, is trained
  lowercase: false
  keep_blank_lines: false  # count a blank line as one <eos>
  max_vocab: null       # <eos> and <unk> included
  min_count: null       # rarer words become <unk>; by default 2, or 1 if your own splits share one closed vocabulary
  grow_vocab: false     # with init_from, add this text's words to that model's
  as_written: false     # read every file as plain text, whatever it is called or looks like
  rules: 2              # how text is tidied and split; runs of wordlm 0.2 and before keep 1

# Lightning's arguments. Others of them can be given too; docs/training.md lists the few that cannot.
trainer:
  max_epochs: null      # by default model.epochs; -1 for no limit
  max_steps: null
  max_time: null        # seconds or HH:MM:SS of training in this process
  accelerator: auto     # or cpu, cuda
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: 32-true    # or bf16-mixed, 16-mixed, or auto: bf16-mixed where the hardware has it
  accumulate_grad_batches: 1  # windows in a step
  log_every_n_steps: 50
  val_check_interval: null  # also validate every so many windows, or at this fraction of an epoch
  check_val_every_n_epoch: 1  # null: validate only every val_check_interval windows, counted across epochs
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  num_sanity_val_steps: 0
  enable_progress_bar: true
  enable_checkpointing: true
  logger: true          # false turns all loggers off

hydra:
  run:
    # new_folder is the time, or under Slurm the job, and then the suffix.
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
  help:
    template: |
      Train a word-level recurrent language model.

        python train.py                                   a good model in minutes
        python train.py minutes=10                        a recipe scaled to take that long
        python train.py backend=fused model=medium        a published recipe
        python train.py data=prose data.path=book.txt     your own text, as it is
        python train.py data=text data.path=my.txt        your own text, with one sentence a line
        python train.py resume=outputs/RUN                continue a run or a sweep
        python train.py -m model.dropout=0.1,0.2 seed=1,2 a sweep

      Choose from each group with GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Change any setting with KEY=VALUE (conf/config.yaml explains each):

      $CONFIG
      `python -m lm --help` lists what can be done with a trained model.

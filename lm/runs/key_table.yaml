# `make docs` writes this file from the fields of lm.training.Config. Do not edit it.
learnt: [tf32, module, extra, monitor, monitor_mode, model.layer, model.layer_args, model.block, model.mlp, model.mlp_kind,
  model.norm, model.conv, model.head, model.head_args, model.cell, model.hidden_size, model.embedding_size, model.num_layers,
  model.tied, model.projection, model.shortcut, model.zoneout_h, model.zoneout_c, model.dropout, model.input_dropout,
  model.hidden_dropout, model.output_dropout, model.locked_dropout, model.word_dropout, model.weight_drop, model.batch_size,
  model.bptt, model.vary_bptt, model.rotate, model.loss, model.sampled_words, model.activation_penalty, model.temporal_penalty,
  model.adversarial, model.lr, model.average, model.average_decay, model.optimizer, model.optimizer_args, model.clip,
  model.weight_decay, model.decay_biases, model.beta1, model.beta2, model.epochs, model.schedule, model.warmup_steps,
  model.flat_epochs, model.decay, model.patience, model.cuts, model.recurrent_bias, model.init_range, model.embedding_std,
  model.unigram_bias, model.forget_bias, model.keep, data.context, trainer.max_epochs, trainer.max_steps, trainer.precision,
  trainer.accumulate_grad_batches, trainer.val_check_interval, trainer.check_val_every_n_epoch, trainer.limit_train_batches,
  trainer.limit_val_batches, trainer.min_epochs, trainer.min_steps, trainer.fast_dev_run, trainer.overfit_batches,
  callbacks.early_stopping]
seed: [seed]
indirect: [rerun, init_from, minutes, scale_up, model.name, model.parameters, data.name, data.path, data.encoding,
  data.column, data.keyed, data.tokenizer, data.tokenizer_model, data.language, data.lowercase, data.keep_blank_lines,
  data.max_vocab, data.min_count, data.grow_vocab, data.as_written, data.rules, data.answer_mark, data.fraction,
  data.lines, data.length, data.longer_length, data.symbols, data.seed, trainer.max_time, trainer.limit_test_batches]
speed: [backend, threads, cuda_graph, trainer.accelerator, trainer.devices, trainer.num_nodes, trainer.strategy,
  trainer.deterministic, trainer.benchmark, trainer.detect_anomaly, trainer.inference_mode, trainer.reload_dataloaders_every_n_epochs]
shown: [resume, allow_changes, snapshots, checkpoint_minutes, callbacks, logger, data.also, trainer.log_every_n_steps,
  trainer.num_sanity_val_steps, trainer.enable_progress_bar, trainer.enable_checkpointing, trainer.logger, trainer.profiler,
  trainer.enable_model_summary, trainer.enable_autolog_hparams, hydra, hydra.run.dir, hydra.sweep.dir, hydra.sweeper.storage]
fixed: [seed, init_from, module, minutes, monitor, monitor_mode, model.layer, model.layer_args, model.block, model.mlp,
  model.mlp_kind, model.norm, model.conv, model.head, model.head_args, model.cell, model.hidden_size, model.embedding_size,
  model.num_layers, model.tied, model.projection, model.shortcut, model.batch_size, model.bptt, model.vary_bptt,
  model.rotate, model.average, model.optimizer, model.optimizer_args, model.parameters, model.recurrent_bias, data.name,
  data.column, data.keyed, data.tokenizer, data.tokenizer_model, data.language, data.lowercase, data.keep_blank_lines,
  data.max_vocab, data.min_count, data.grow_vocab, data.as_written, data.rules, data.context, data.answer_mark,
  data.fraction, data.lines, data.length, data.longer_length, data.symbols, data.seed, trainer.accumulate_grad_batches,
  trainer.limit_train_batches, trainer.overfit_batches]
path: [resume, rerun, init_from, data.path, data.tokenizer_model, data.also, hydra.run.dir, hydra.sweep.dir]
secret: [callbacks, logger, extra, hydra.sweeper.storage]
text: [backend, resume, rerun, snapshots, init_from, module, monitor, monitor_mode, model.layer, model.block, model.mlp_kind,
  model.norm, model.head, model.cell, model.loss, model.average, model.optimizer, model.schedule, model.name, model.parameters,
  model.keep, data.name, data.path, data.encoding, data.column, data.tokenizer, data.tokenizer_model, data.language,
  data.context, data.answer_mark, trainer.max_time, trainer.accelerator, trainer.devices, trainer.strategy, trainer.precision,
  trainer.val_check_interval]

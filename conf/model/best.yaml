# The best model for about strong's time: strong, with a pointer, for longer and with more dropout.
defaults: [strong, _self_]
name: best
head: pointer
head_args:
  window: 1024
  key_size: 64
  follower_keys: true
dropout: 0.32
word_dropout: 0.08
weight_drop: 0.35
epochs: 28

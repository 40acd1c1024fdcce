# The best model for about quick's time: quick, with a pointer to the last 512 words. It gains on running text.
defaults: [quick, _self_]
name: pointer
head: pointer
head_args:
  window: 512
  key_size: 32
  follower_keys: true
dropout: 0.02
lr: 0.014

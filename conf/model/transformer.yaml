# A Transformer with about as many weights as quick, to compare recurrent models with.
defaults: [quick, _self_]
name: transformer
layer: attention
layer_args:
  heads: 4
  window: 96
head_args:
  temperature: 1.13  # for a run of this length, which ends overconfident; a short one wants 1
block: prenorm
mlp: 2.0
num_layers: 2
shortcut: false
forget_bias: 0.0
dropout: 0.15
hidden_dropout: 0.08
word_dropout: 0.05
epochs: 18
lr: 0.005
beta1: 0.85
weight_decay: 0.22
average: exponential
average_decay: 0.998

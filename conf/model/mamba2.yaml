# Mamba-2, with about as many weights as quick.
defaults: [quick, _self_]
name: mamba2
layer: mamba2
head_args:
  temperature: 1.1  # for a run of this length, which ends overconfident; a short one wants 1
block: prenorm
norm: rms
num_layers: 2
shortcut: false
forget_bias: 0.0
dropout: 0.15
hidden_dropout: 0.08
word_dropout: 0.05
epochs: 12
lr: 0.005
beta1: 0.85
weight_decay: 0.22
average: exponential
average_decay: 0.998

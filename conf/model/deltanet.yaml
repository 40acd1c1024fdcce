# Gated DeltaNet, with about as many weights as quick.
defaults: [quick, _self_]
name: deltanet
layer: gated_deltanet
head_args:
  temperature: 1.1  # for a run of this length, which ends overconfident; a short one wants 1
block: prenorm
norm: rms
num_layers: 2
mlp: 1.0
mlp_kind: swiglu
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

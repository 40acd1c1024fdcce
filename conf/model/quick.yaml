# A good model in minutes on two cores.
defaults: [/trainer/auto@_global_.trainer, _self_]
name: quick
hidden_size: 256
embedding_size: 192
num_layers: 1
tied: true
projection: true
shortcut: true
embedding_std: 0.05
unigram_bias: true
forget_bias: 2.0
dropout: 0.03
adversarial: 0.02
batch_size: 32
bptt: 32
rotate: true
epochs: 4
sampled_words: 1000
optimizer: adamw
lr: 0.012
clip: 1.0
beta1: 0.7
beta2: 0.998
weight_decay: 0.15
decay_biases: false
schedule: linear
warmup_steps: 30

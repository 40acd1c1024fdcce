# A small model for lines with answers, with any cell or layer. It is the default for the built-in tasks.
name: task
hidden_size: 64
embedding_size: 64
num_layers: 2
block: prenorm
mlp: 2.0
conv: 3
embedding_std: 0.1
batch_size: 64
epochs: 5
optimizer: adamw
lr: 0.005
clip: 1.0
weight_decay: 0.01
schedule: linear
warmup_steps: 50

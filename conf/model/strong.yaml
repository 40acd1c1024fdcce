# A much better model within an hour on two cores: wider, longer and more regularised than quick.
defaults: [quick, _self_]
name: strong
hidden_size: 640
embedding_size: 256
shortcut: false
dropout: 0.45
word_dropout: 0.1
weight_drop: 0.45
activation_penalty: 1.0
temporal_penalty: 1.0
weight_decay: 0.1
epochs: 30
sampled_words: 1500
lr: 0.006

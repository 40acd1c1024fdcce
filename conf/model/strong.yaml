# A much better model within an hour on two cores: wider, longer and more regularised than quick.
defaults: [quick, _self_]
name: strong
hidden_size: 576
embedding_size: 256
dropout: 0.27
word_dropout: 0.06
weight_drop: 0.3
weight_decay: 0.11
epochs: 25
lr: 0.0068

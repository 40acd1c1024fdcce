# quick with a GRU in place of its LSTM.
defaults: [quick, _self_]
name: gru
cell: gru

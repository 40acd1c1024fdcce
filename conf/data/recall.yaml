# Pairs of a key and a value, and then the keys again in another order: k3 v1 k7 v4 k7 @ v4 k3 @ v1
defaults:
  - override /model@_global_.model: task
name: recall
context: line
answer_mark: "@"
min_count: 1
as_written: true
lines: 20000
length: 4
longer_length: 8
symbols: 16
seed: 0

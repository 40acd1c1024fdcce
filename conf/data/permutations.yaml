# The product of a line of permutations, each written as its order: 102 201 = @ 210
defaults:
  - override /model@_global_.model: task
name: permutations
context: line
answer_mark: "@"
min_count: 1
as_written: true
lines: 20000
length: 16
longer_length: 64
symbols: 3
seed: 0

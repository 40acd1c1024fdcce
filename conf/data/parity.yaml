# Whether a line of bits has an odd number of ones: 1 0 1 = @ 0
defaults:
  - override /model@_global_.model: task
name: parity
context: line
answer_mark: "@"
min_count: 1
as_written: true
lines: 20000
length: 20
longer_length: 80
seed: 0

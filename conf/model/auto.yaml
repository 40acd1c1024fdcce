# The default: quick, with more epochs and more dropout on a small text. The run prints and saves the choice.
defaults: [quick, _self_]
name: auto

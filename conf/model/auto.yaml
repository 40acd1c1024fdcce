# The default: quick, scaled to a small or a large text. The run prints and saves the choice.
defaults: [quick, _self_]
name: auto

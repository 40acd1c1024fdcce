"""Upgrades the settings, results, checkpoints, models and sweeps that older releases saved.

Each function takes what a release saved, and returns what today's code would save.

| Saved | Format | Written by | What the next format changed |
|---|---|---|---|
| checkpoint, model | 1 | 0.1 | a checkpoint holds the settings and the vocabulary; a model, a cell's equations |
| | 2 | before 0.2 | the vocabulary has extra files |
| | 3 | 0.2 | `data.rules`; a model has no path and no spelling.txt |
| | 4 | before 0.3 | layers and heads; a checkpoint's state has a part [batch, ...] for each layer and kind |
| | 5 | 0.3 | a run's checkpoint has the record of its experiment; a model, a checksum |
| | 6 | before 0.4 | a checkpoint has all the figures of its validation; a model, its context and its answers' mark |
| sweep | 1 | 0.2 | `data.rules` |
| | 2 | 0.3 | `data.rules` is 3 by default, and the default recipe grows with a large text |
| | 3 | before 0.4 | searches run on our own sweeper, and not on Hydra's Optuna plugin |
| results | 1 | 0.1 to 0.3 | the experiment, its settings, and how each figure was measured |

config.yaml has no format version. It is upgraded by adding the keys that it lacks.
"""

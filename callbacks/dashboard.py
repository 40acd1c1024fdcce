"""TensorBoard's custom layout, its HParams table, and the configuration as text."""

import dataclasses
from typing import Any

import yaml
from pytorch_lightning import Callback, Trainer
from torch.utils.tensorboard.summary import hparams

from lm.callbacks.board import fenced, writer_of

LAYOUT = {
    "Perplexity": {"Train and validation": ["Multiline", ["perplexity/train", "perplexity/valid"]]},
    "Throughput": {
        "Words per second": ["Multiline", ["throughput/words_per_sec"]],
        "GFLOP per second": ["Multiline", ["throughput/gflops"]],
    },
    "Gradients": {"Norm by layer": ["Multiline", [r"grad_norm/(embedding|rnn_\d+|projection|shortcut|head)"]]},
}


class Dashboard(Callback):
    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if (writer := writer_of(trainer)) is None:
            return
        settings = dataclasses.asdict(module.config)
        writer.add_custom_scalars(LAYOUT)
        writer.add_text(
            "config", fenced(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)), module.progress.step
        )
        columns = {key: settings[key] for key in ("backend", "seed")} | {
            "trainer.precision": module.options.precision_name
        }
        columns |= {
            f"{section}.{key}": value for section in ("model", "data") for key, value in settings[section].items()
        }
        # Only the session's start: the table then shows the run's real scalars, and no placeholder.
        writer.file_writer.add_summary(hparams({k: "null" if v is None else v for k, v in columns.items()}, {})[1])

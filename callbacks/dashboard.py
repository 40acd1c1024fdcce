"""TensorBoard's custom layout, its HParams table, and the configuration as text."""

import dataclasses

import yaml
from pytorch_lightning import Callback, Trainer
from torch.utils.tensorboard.summary import hparams

from lm.callbacks.board import fenced, writer_of
from lm.training import LanguageModelModule

LAYOUT = {
    "Perplexity": {"Train and validation": ["Multiline", ["perplexity/train", "perplexity/valid"]]},
    "Throughput": {
        "Words per second": ["Multiline", ["throughput/words_per_sec"]],
        "GFLOP per second": ["Multiline", ["throughput/gflops"]],
    },
    "Gradients": {"Norm by layer": ["Multiline", [r"grad_norm/(embedding|rnn_\d+|projection|shortcut|head)"]]},
}


class Dashboard(Callback):
    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        writer = writer_of(trainer)
        if writer is None:
            return
        writer.add_custom_scalars(LAYOUT)
        settings = yaml.safe_dump(dataclasses.asdict(module.config), sort_keys=False, allow_unicode=True)
        writer.add_text("config", fenced(settings), module.progress.step)

        columns = module.config.hyperparameters() | {"trainer.precision": trainer.precision}
        _, session_start, _ = hparams({key: _cell(value) for key, value in columns.items()}, {})
        # Only the session's start: the table then shows the run's real scalars, and no placeholder.
        assert writer.file_writer is not None
        writer.file_writer.add_summary(session_start)


def _cell(value: object) -> object:
    """HParams holds only numbers, booleans and text."""
    if value is None:
        return "null"
    if isinstance(value, int | float | str):
        return value
    return str(value)

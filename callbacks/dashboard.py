"""Writes TensorBoard's custom chart layout, and the run's configuration as text."""

import yaml
from pytorch_lightning import Trainer

from lm.callbacks import board
from lm.callbacks.partial_validation import PartialValidation
from lm.data.config import VALID_PART
from lm.tracking import hparams
from lm.training import LanguageModelModule, loop_state
from lm.training.built_in_callback import BuiltInCallback


def _chart(tag: str) -> list[object]:
    """Returns the layout of a chart with one tag. TensorBoard colours lines by run, so two tags would look alike."""
    return ["Multiline", [tag]]


LAYOUT = {
    "Perplexity": {
        "Validation": _chart("perplexity/valid"),
        "Training (an estimate, under a sampled softmax)": _chart("perplexity/train"),
    },
    "Throughput": {
        "Words per second": _chart("throughput/words_per_sec"),
        "GFLOP per second": _chart("throughput/gflops"),
    },
    "Gradients": {
        "Norm": _chart("grad_norm/total"),
        "Share of steps clipped": _chart("grad_norm/clipped_fraction"),
    },
}


def _layout_for(trainer: Trainer, module: LanguageModelModule) -> dict[str, dict[str, list[object]]]:
    further = list(module.corpus.further)
    callbacks = loop_state.callbacks_of(trainer)
    if any(isinstance(each, PartialValidation) and each.is_needed(trainer, module) for each in callbacks):
        further.append(VALID_PART)
    layout = LAYOUT | {"Perplexity": LAYOUT["Perplexity"] | {name: _chart(f"perplexity/{name}") for name in further}}
    if not module.corpus.answers:
        return layout
    return {"Accuracy": {name: _chart(f"accuracy/{name}") for name in ("valid", *further)}} | layout


class Dashboard(BuiltInCallback):
    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if not board.has_board(trainer):
            return
        layout = _layout_for(trainer, module)
        board.write(trainer, lambda writer: writer.add_custom_scalars(layout))
        settings = yaml.safe_dump(module.config.as_settings(), sort_keys=False, allow_unicode=True)
        board.write_text(trainer, "config", settings, module.progress.step)

        if not any(hasattr(logger, "log_results") for logger in trainer.loggers):  # a run's own logger writes this row
            row = hparams.session_start(module.config.hyperparameters() | {"trainer.precision": trainer.precision})
            board.write(trainer, lambda writer: writer._get_file_writer().add_summary(row))

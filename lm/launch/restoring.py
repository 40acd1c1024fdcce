"""Reads the checkpoint that a run resumes from, and checks it against the run's model and text."""

from dataclasses import replace

from lm.data.corpus import Corpus, load_corpus
from lm.data.further_texts import hash_of
from lm.launch.remeasuring import Validation, forget_validations
from lm.launch.saving import BestWeights
from lm.runs.checkpoints import Checkpoint, read_checkpoint, saved_vocabulary
from lm.runs.folder import RunFolder
from lm.runs.monitor import MONITORED
from lm.runs.results import saved_position
from lm.runs.settings import saved_settings
from lm.system.errors import UserError
from lm.training.config import Config


def checkpoint_to_resume(config: Config, folder: RunFolder) -> Checkpoint | None:
    """Returns last.ckpt, or None if the run starts from its first step."""
    if config.resume is None:
        return None
    if config.trainer.is_dry_run:
        raise UserError("trainer.fast_dev_run would replace the run's model and results; try it in a new run")
    last = folder.checkpoints / "last.ckpt"
    if not last.exists():
        had_checkpoints = saved_settings(folder.path).get("trainer", {}).get("enable_checkpointing")
        if folder.model.exists() or (saved_position(folder.results)["steps"] and had_checkpoints):
            raise UserError(
                f"{last} is missing, so the run cannot resume; use init_from={folder.path} to go on from its model"
            )
        return None
    checkpoint = read_checkpoint(last)
    if "optimizer_states" not in checkpoint:
        raise UserError(f"{last} holds only weights, so the run cannot resume; restore it, or use init_from=")
    _check_reaches_model(config, folder, checkpoint)
    return checkpoint


def _check_reaches_model(config: Config, folder: RunFolder, checkpoint: Checkpoint) -> None:
    """Refuses a resumed run that could replace the saved model with a less trained one.

    The saved model is ahead of last.ckpt if the run has trained with checkpoints turned off.
    """
    position = saved_position(folder.results)
    steps = position["steps"]
    if not folder.model.exists() or steps <= checkpoint["wordlm"]["progress"]["step"]:
        return
    fewer_steps = 0 < (config.trainer.max_steps or -1) < steps
    fewer_epochs = 0 < (config.trainer.max_epochs or config.model.epochs) < position["epochs"]
    if fewer_steps or fewer_epochs or (config.trainer.seconds and folder.results["status"] == "finished"):
        raise UserError(
            f"{folder.path} reached step {steps} without checkpoints, and this run could replace its model with an "
            f"earlier one; raise the trainer's limits, or use init_from={folder.path}"
        )


def restore_best(config: Config, folder: RunFolder, checkpoint: Checkpoint, validation: Validation) -> None:
    """Restores the best value of the monitored metric, which later validations must beat.

    It refuses to resume without the best weights, since the run would replace its model with a worse one.
    """
    progress = checkpoint["wordlm"]["progress"]
    had_best = progress["best_monitored"] is not None
    if validation.differs_from(checkpoint):
        forget_validations(checkpoint)
        folder.results |= dict.fromkeys(["valid_ppl", "valid_bits_per_byte", "valid_tokens", MONITORED])
        folder.results["curve"] = []
        folder.results.pop("valid_accuracy", None)
    if config.model.keep != "best":
        return
    path = folder.checkpoints / "best.ckpt"
    best = BestWeights.read(path, validation) if path.exists() else None
    if best is not None:
        # best.ckpt is newer than last.ckpt if the run was killed between writing the two.
        progress["best_monitored"] = best.figures[MONITORED]
    elif had_best:
        raise UserError(
            f"{path} is missing, and model.keep=best needs it; restore it, or start anew with init_from={folder.path}"
        )


def resumed_corpus(config: Config, checkpoint: Checkpoint) -> Corpus:
    """Loads a resumed run's text with the checkpoint's vocabulary, so the `init_from` model need not exist any more."""
    corpus = load_corpus(config.data, saved_vocabulary(checkpoint))
    if config.init_from is None:
        return corpus
    overlap = checkpoint["wordlm"]["results"]["overlap"]  # This includes the `init_from` model's training text.
    if None in overlap.values():
        return replace(corpus, has_unseen_past=True)
    return replace(corpus, overlap=overlap)


def check_resumed_text(config: Config, corpus: Corpus, checkpoint: Checkpoint) -> None:
    saved = checkpoint["wordlm"]["results"]
    changed = [split for split, digest in corpus.token_hashes.items() if digest != saved["token_hashes"][split]]
    if saved["vocabulary_hash"] != corpus.vocabulary.digest():
        changed.append("train")
    for name, digest in saved.get("further_hashes", {}).items():
        if name not in corpus.further or hash_of(corpus.further[name]) != digest:
            raise UserError(
                f"the further text {name} has changed or is missing since this run began; "
                f"point data.also.{name} at the original, and give any new text a new name"
            )
    if changed:
        raise UserError(
            f"the {changed[0]} text at data.path={config.data.path} has changed since "
            "this run began; point data.path at the original, or start a new run with init_from="
        )

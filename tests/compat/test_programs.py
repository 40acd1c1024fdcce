"""Programs written against 099d64d, in its own names."""

import signal
import time

import pytest
import torch
import yaml
from pytorch_lightning import Callback, Trainer

import lm
from tests.support import ROOT, checkpoint, curve, losses, results

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated")


@pytest.fixture
def settings(text):
    """As that release wrote them, without the keys that came later."""
    saved = yaml.safe_load((ROOT / "tests/formats/1/config.yaml").read_text())
    saved["model"] |= {"shortcut": False, "decay_biases": True, "epochs": 3}
    saved["data"]["path"] = str(text)
    saved["trainer"]["max_steps"] = None
    return saved


class Watcher(Callback):
    def __init__(self):
        self.validations = []

    def on_train_batch_end(self, trainer, module, *_):
        if module.log_due:
            assert module.recent[-1].number == module.progress.step
            module.record({"mine/loss": module.recent_losses[-1]})
            module.results["mine"] = module.progress.step

    def on_validation_end(self, trainer, module):
        self.validations.append(module.valid_ppl)


def test_train_takes_released_settings_and_a_released_callback(settings, tmp_path):
    from lm.training.run import train as released_train

    watcher = Watcher()
    found = released_train(settings, tmp_path / "run", callbacks=[watcher])
    assert found == results(tmp_path / "run")
    assert found["mine"] == found["steps"] == 72
    assert watcher.validations == [point["valid_ppl"] for point in found["curve"]]
    assert dict(curve(tmp_path / "run", "mine/loss")) == losses(tmp_path / "run")


def test_training_pacing_and_saving_still_make_a_trainer(settings, tmp_path):
    from lm import schema
    from lm.training.checkpoints import AtomicCheckpointIO
    from lm.training.config import Config
    from lm.training.folder import RunFolder
    from lm.training.module import Training
    from lm.training.pacing import Pacing, Saving
    from lm.training.prepare import prepare
    from lm.training.run import train as released_train
    from lm.training.trainer_options import parse_trainer

    settings["trainer"] |= {"max_steps": 30, "val_check_interval": 10}
    expected = released_train(settings, tmp_path / "expected")
    handler = signal.getsignal(signal.SIGINT)

    config = schema.parse(Config, settings)
    options, _ = parse_trainer(config.trainer)
    folder = RunFolder(tmp_path / "run")
    prepared = prepare(config, options, folder, torch.device("cpu"))
    module = Training(config, options, prepared.corpus, prepared.model, time.monotonic())
    pacing = Pacing(module)
    saves = []
    saving = Saving(module, pacing, folder.checkpoints, lambda: saves.append(module.progress.step))
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=module.epochs,
        callbacks=[pacing, saving],
        plugins=[AtomicCheckpointIO()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(module)
    pacing.restore_signals()

    assert saves == [24, 30]
    assert [point["step"] for point in module.progress.curve] == [10, 20, 24, 30]
    assert module.valid_ppl == expected["curve"][-1]["valid_ppl"]
    assert checkpoint(folder.path)["global_step"] == 30
    assert signal.getsignal(signal.SIGINT) == handler


def test_functions_that_only_programs_still_call():
    from lm.data.reading import read_lines
    from lm.inference.generate import as_text

    assert [line for block in read_lines(b"a b\r\nc") for line in block] == ["a b", "c"]
    assert as_text(["a", "b", "<eos>", "c"]) == "a b\nc"


def test_a_models_ids_of_a_split_and_of_a_text(run, text):
    model = lm.load(run)
    lines = (text / "test.txt").read_text()
    expected = [number for line in lines.splitlines() for number in [*model.ids(line), 0]]
    assert model.split_ids(split="test").tolist() == expected
    assert [number for block in model.encode(pieces=[lines]) for number in block] == expected

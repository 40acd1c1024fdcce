"""The module and the data module in a Trainer that the user builds, with no callback of ours."""

import csv
import shutil

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.profilers import SimpleProfiler

import lm
from lm.training import LanguageModelModule, TextDataModule
from tests.support import OVERFITTING, arguments, checkpoint, plain_trainer, sentences, weights, write_lines

pytestmark = [
    pytest.mark.filterwarnings("error::lightning_fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("error:You have overridden"),
    pytest.mark.filterwarnings("ignore:(GPU available|The `srun` command)"),
]

NARROW_AWD = ["model=awd", "model.embedding_size=8", "model.bptt=10", "model.epochs=3", "model.keep=last"]
AVERAGED = ["model.dropout=0.3", "model.average=exponential"]


def parts(text, *overrides):
    config = lm.compose(*arguments("unused", text, *overrides))
    return LanguageModelModule(config), TextDataModule(config)


class EpochLengths(Callback):
    def __init__(self):
        self.windows = []

    def on_train_epoch_start(self, *_):
        self.windows.append(0)

    def on_train_batch_end(self, *_):
        self.windows[-1] += 1


@pytest.mark.parametrize("overrides", [["model.dropout=0.3", "model.epochs=3"], NARROW_AWD], ids=["small", "awd"])
def test_a_plain_trainer_gives_the_figures_of_train_py(overrides, text, tmp_path):
    expected = lm.fit(*arguments(tmp_path / "run", text, *overrides))
    module, data = parts(text, *overrides)
    lengths = EpochLengths()
    trainer = plain_trainer(max_epochs=3, callbacks=[lengths])
    torch.rand(5)  # what the user draws meanwhile changes nothing

    trainer.fit(module, data)

    assert trainer.global_step == sum(lengths.windows) == expected["steps"]
    assert len(set(lengths.windows)) == (1 if "model=awd" not in overrides else 2)
    assert trainer.callback_metrics["perplexity/valid"] == pytest.approx(expected["valid_ppl"], rel=1e-6)
    assert trainer.validate(module, data, verbose=False) == [{"perplexity/valid": pytest.approx(expected["valid_ppl"])}]
    assert trainer.test(module, data, verbose=False) == [{"perplexity/test": pytest.approx(expected["test_ppl"])}]


def test_lightnings_own_callbacks_logger_and_profiler_work(text, tmp_path):
    module, data = parts(text, *OVERFITTING)
    best = ModelCheckpoint(tmp_path, monitor="perplexity/valid")
    callbacks = [best, EarlyStopping("perplexity/valid", patience=2), LearningRateMonitor("step")]
    logger = CSVLogger(tmp_path)
    profiler = SimpleProfiler(tmp_path, "profile")
    trainer = plain_trainer(
        max_epochs=40, callbacks=callbacks, logger=logger, profiler=profiler, enable_checkpointing=True
    )

    trainer.fit(module, data)

    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    validations = [float(row["perplexity/valid"]) for row in rows if row["perplexity/valid"]]
    assert validations.index(min(validations)) == len(validations) - 3
    assert [float(row["lr-Optimizer"]) for row in rows if row["lr-Optimizer"]] == [0.05] * trainer.global_step
    assert "training_step" in (tmp_path / "fit-profile.txt").read_text()
    loaded = LanguageModelModule.load_from_checkpoint(best.best_model_path)
    (figures,) = plain_trainer().validate(loaded, data, verbose=False)
    assert figures["perplexity/valid"] == pytest.approx(min(validations))


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_loads_without_its_text_and_saves_the_average(weights_only, text, tmp_path):
    moved = shutil.copytree(text, tmp_path / "text")
    module, data = parts(moved, *AVERAGED)
    trainer = plain_trainer(max_epochs=1)
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=weights_only)
    (figures,) = trainer.test(module, data, verbose=False)
    shutil.rmtree(moved)

    LanguageModelModule.load_from_checkpoint(tmp_path / "a.ckpt").save_model(tmp_path / "model")

    assert lm.load(tmp_path / "model").perplexity(text / "test.txt") == pytest.approx(figures["perplexity/test"])


def test_a_run_of_train_py_loads_as_a_module(run, tmp_path):
    LanguageModelModule.load_from_checkpoint(run / "checkpoints/best.ckpt").save_model(tmp_path / "model")
    assert (tmp_path / "model/weights.safetensors").read_bytes() == (run / "model/weights.safetensors").read_bytes()


@pytest.mark.parametrize("step", [5, 24, 30])
def test_lightnings_checkpoints_resume_exactly_from_any_step(step, text, tmp_path):
    overrides = [*AVERAGED, "model.schedule=plateau", "model.decay=0.5"]
    whole, data = parts(text, *overrides)
    each_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    plain_trainer(max_epochs=2, callbacks=[each_step], enable_checkpointing=True).fit(whole, data)

    resumed, data = parts(text, *overrides)
    plain_trainer(max_epochs=2).fit(resumed, data, ckpt_path=tmp_path / f"step={step}.ckpt")

    assert torch.equal(weights(resumed), weights(whole))
    assert resumed.progress.history == whole.progress.history


@pytest.mark.parametrize("optimizer", ["sgd", "torch.optim.SGD"])
@pytest.mark.parametrize(("trainers_clip", "moved"), [(None, 0.01), (0.004, 0.004)])
def test_the_recipes_clipping_applies_and_so_does_the_trainers(optimizer, trainers_clip, moved, text):
    module, data = parts(text, "model.clip=0.01", "model.lr=1", f"model.optimizer={optimizer}")
    before = weights(module)
    plain_trainer(max_steps=1, gradient_clip_val=trainers_clip).fit(module, data)
    assert (weights(module) - before).norm() == pytest.approx(moved, rel=1e-3)


def test_a_frozen_weight_stays_as_it_is(text):
    module, data = parts(text, "model.weight_decay=0.1")
    embedding = module.model.embedding.weight.requires_grad_(False).clone()
    head = module.model.head.weight.detach().clone()
    plain_trainer(max_steps=2).fit(module, data)
    assert torch.equal(module.model.embedding.weight, embedding)
    assert not torch.equal(module.model.head.weight, head)


def test_a_trained_module_reads_other_text_in_its_own_vocabulary(run, text, tmp_path):
    for split in ("train", "valid", "test"):
        write_lines(tmp_path / f"{split}.txt", [f"novel {line}" for line in sentences(40, seed=7)])
    module = LanguageModelModule.load_from_checkpoint(run / "checkpoints/best.ckpt")
    (figures,) = plain_trainer().test(module, parts(tmp_path)[1], verbose=False)
    assert figures["perplexity/test"] == pytest.approx(lm.load(run).perplexity(tmp_path / "test.txt"))


def test_a_schedule_that_would_end_before_the_run_is_refused(text):
    with pytest.raises(lm.UserError, match="reaches a rate of zero"):
        plain_trainer(max_epochs=-1).fit(*parts(text, "model.schedule=linear"))


def test_a_checkpoint_cannot_name_code_to_import(run, text, tmp_path):
    planted = checkpoint(run)
    planted["wordlm"]["config"]["model"]["optimizer"] = "tests.saboteurs.Crash"
    torch.save(planted, tmp_path / "a.ckpt")
    module = LanguageModelModule.load_from_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(lm.UserError, match="cannot make wordlm import"):
        plain_trainer(max_steps=1).fit(module, parts(text)[1])

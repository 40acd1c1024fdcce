"""`trainer.` arguments mean what Lightning says, or are refused before the run has a folder."""

import logging
import shutil

import pytest
import torch
import yaml

import lm
from lm.tracking.compare import rows
from lm.tracking.ranking import find_runs
from lm.training.trainer_options import REFUSED
from tests.support import OVERFITTING, ROOT, arguments, checkpoint, curve, losses, refusal, results, train

ACROSS_EPOCHS = ["trainer.check_val_every_n_epoch=null", "trainer.val_check_interval=5"]


def validated_steps(run):
    return [point["step"] for point in results(run)["curve"]]


def saved(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize(
    ("overrides", "steps"),
    [
        ("trainer.val_check_interval=3", [3, 6, 7, 10, 13, 14, 17, 20, 21]),
        ("trainer.val_check_interval=0.5", [3, 6, 7, 10, 13, 14, 17, 20, 21]),
        ("trainer.val_check_interval=10 trainer.check_val_every_n_epoch=null", [10, 20, 21]),
        ("trainer.check_val_every_n_epoch=2", [14, 21]),
        ("trainer.num_sanity_val_steps=1", [7, 14, 21]),
        ("trainer.limit_val_batches=0", []),
        ("trainer.limit_val_batches=0.0 trainer.log_every_n_steps=0", []),
    ],
)
def test_validation_comes_when_it_is_asked_for(overrides, steps, text, tmp_path):
    run = train(tmp_path / "run", text, "trainer.limit_train_batches=7", "model.epochs=3", *overrides.split())
    assert validated_steps(run) == steps


@pytest.mark.usefixtures("logged")
def test_each_validation_across_epochs_counts_for_the_schedule_and_the_average(text, tmp_path):
    overrides = ["model.schedule=plateau", "model.decay=0.5", "model.average=triggered", "model.patience=0"]
    run = train(tmp_path / "run", text, *OVERFITTING, *ACROSS_EPOCHS, *overrides, "trainer.max_steps=60")
    figures = [point["valid_ppl"] for point in results(run)["curve"]]
    plateaus = sum(figure >= min(figures[:index]) for index, figure in enumerate(figures[:-1]) if index)
    progress = checkpoint(run)["wordlm"]["progress"]
    assert (progress["history"], len(figures), progress["triggered"]) == (figures, 12, True)
    assert curve(run, "lr")[-1][1] == pytest.approx(0.05 * 0.5**plateaus)


def test_each_validation_across_epochs_counts_for_early_stopping(text, tmp_path):
    run = train(tmp_path / "run", text, *OVERFITTING, *ACROSS_EPOCHS, "callbacks.early_stopping.patience=2")
    figures = [point["valid_ppl"] for point in results(run)["curve"]]
    assert figures.index(min(figures)) == len(figures) - 3


@pytest.mark.usefixtures("logged")
def test_a_run_with_no_limit_on_epochs_learns_throughout(text, tmp_path):
    run = train(tmp_path / "run", text, "model.schedule=constant", "trainer.max_epochs=-1", "trainer.max_steps=60")
    assert [rate for _, rate in curve(run, "lr")] == [1] * 60


def test_min_steps_outlasts_early_stopping(text, tmp_path):
    overrides = ["model.lr=0", "model.epochs=9", "callbacks.early_stopping.patience=1", "trainer.limit_train_batches=2"]
    assert results(train(tmp_path / "a", text, *overrides))["steps"] == 4
    assert results(train(tmp_path / "b", text, *overrides, "trainer.min_steps=7"))["steps"] == 7


@pytest.mark.usefixtures("logged")
def test_ddp_in_one_process_trains_the_same_model(text, tmp_path):
    alone = train(tmp_path / "a", text, "trainer.max_steps=5")
    run = train(tmp_path / "b", text, "trainer.max_steps=5", "trainer.strategy=ddp")
    assert losses(run) == pytest.approx(losses(alone), rel=1e-5)


def test_a_profiler_gives_its_report(text, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning.profilers"), "handlers", [caplog.handler])
    train(tmp_path / "run", text, "trainer.max_steps=2", "trainer.profiler=simple")
    assert "FIT Profiler Report" in caplog.text


def test_lightnings_model_checkpoint_works_beside_the_runs_own(text, tmp_path):
    overrides = [
        "+callbacks.top._target_=pytorch_lightning.callbacks.ModelCheckpoint",
        "+callbacks.top.monitor=perplexity/valid",
        "+callbacks.top.save_last=true",
    ]
    run = train(tmp_path / "run", text, *OVERFITTING, *overrides)
    (top,) = run.rglob("epoch=*.ckpt")
    assert top.name.endswith(f"step={checkpoint(run, 'best')['global_step']}.ckpt")
    assert checkpoint(run)["global_step"] == results(run)["steps"]


def test_a_trainer_file_changes_only_its_own_keys_on_resuming(text, tmp_path):
    run = train(tmp_path / "run", text, "trainer.max_steps=2", "trainer.max_epochs=5", "trainer.limit_val_batches=1")
    before = saved(run)["trainer"]
    train(run, None, f"resume={run}", "trainer=bf16")
    assert saved(run)["trainer"] == before | {"precision": "bf16-mixed"}


def test_a_key_that_a_run_predates_has_its_default(text, tmp_path):
    old = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "old")
    new = shutil.copytree(old, tmp_path / "new")
    assert "shortcut" not in saved(old)["model"]
    train(new, None, f"resume={new}", f"data.path={text}", "model.shortcut=false", "threads=2")
    assert saved(new)["model"]["shortcut"] is False
    assert [list(row["settings"]) for row in rows(find_runs([old, new]))] == [["data.path"]] * 2


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.schedule=linear trainer.max_epochs=-1 trainer.max_time=6", "reaches a rate of zero"),
        ("trainer.val_check_interval=25", "trainer.check_val_every_n_epoch=null"),
        ("trainer.strategy=ddp_spawn", "use one of auto, ddp"),
        ("trainer.devices=[]", "trainer.devices=[] is not valid"),
        ("trainer.profiler=bogus", "simple"),
        ("logger.tensorboard.flush_secs=abc", "flush_secs=abc is not valid"),
        ("logger.tensorboard.bogus=1", "logger.tensorboard cannot start"),
        (
            "trainer.logger=false +callbacks.x._target_=pytorch_lightning.callbacks.LearningRateMonitor",
            "needs a logger",
        ),
        ("trainer.min_steps=soon", "trainer.min_steps=soon is not valid"),
        *((f"trainer.{key}=1", reason) for key, reason in REFUSED.items()),
    ],
)
@pytest.mark.usefixtures("logged")
def test_what_cannot_be_honoured_is_refused_before_the_folder_is_made(overrides, words, text, tmp_path):
    assert words in refusal("train", *arguments(tmp_path / "run", text, *overrides.split()))
    assert not (tmp_path / "run").exists()


def test_a_released_run_whose_interval_outlasts_its_epoch_resumes(text, tmp_path):
    run = shutil.copytree(ROOT / "tests/formats/1", tmp_path / "run")
    resume = [f"resume={run}", f"data.path={text}", "trainer.max_steps=null", "trainer.max_epochs=2"]
    assert "more than the 24 windows" in refusal("train", *resume, "trainer.val_check_interval=99")
    settings = saved(run)
    settings["trainer"]["val_check_interval"] = 99
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    assert validated_steps(train(run, None, *resume))[-2:] == [24, 48]


@pytest.mark.parametrize(("has_it", "chosen"), [(True, "bf16-mixed"), (False, "32-true")])
def test_auto_precision_follows_the_hardware_and_the_run_keeps_it(has_it, chosen, text, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_it)
    monkeypatch.setattr("lm.system.hardware.matrix_unit_type", lambda: None)
    for preset, expected in {"quick": chosen, "strong": chosen, "medium": "32-true"}.items():
        for backend in ("fused", "cudnn", "unrolled"):
            config = lm.compose(f"model={preset}", f"backend={backend}", "trainer.accelerator=cpu")
            assert config.trainer.precision == expected
    run = train(tmp_path / "run", text, "trainer.precision=auto", "trainer.max_steps=1")
    assert f"precision {chosen}" in (run / "train.log").read_text()

    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: not has_it)
    train(run, None, f"resume={run}", "trainer.max_steps=2")
    assert results(run)["precision"] == chosen

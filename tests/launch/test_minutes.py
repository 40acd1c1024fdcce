"""`minutes=N`. A made-up machine stands in for the stopwatch, so that no test depends on this one's speed."""

import dataclasses
import re
from types import SimpleNamespace

import pytest

import lm
from lm.launch.budget import planning, stopwatch
from lm.launch.budget.stopwatch import Timing
from lm.model import sizes
from lm.training.optim.schedule import TrainingProgress, learning_rate
from tests.support import arguments, assert_same_weights, refusal, results, train

PTB_WINDOWS = 908


def timing_of(recipe):
    work = (
        sizes.training_flops(sizes.outline(recipe, 10_000), recipe.output_words(10_000))
        * recipe.batch_size
        * recipe.bptt
    )
    return Timing(window=0.004 + work / 500e9, epoch_end=recipe.head_width / 200, test=recipe.head_width / 150)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr(stopwatch, "measure", lambda config, corpus, seconds: timing_of(config.model))
    monkeypatch.setattr(planning, "time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr("lm.launch.requests.time", planning.time)


def minutes_of(config, windows=PTB_WINDOWS):
    epochs = config.trainer.max_epochs or config.model.epochs
    return timing_of(config.model).total(epochs, config.trainer.limit_train_batches or windows) / 60


def test_a_longer_budget_is_filled_by_a_wider_and_more_regularised_model(machine):
    configs = [lm.compose(f"minutes={minutes}") for minutes in (0.25, 1, 10)]
    for config in configs:
        assert 0.9 < minutes_of(config) / config.minutes < 1
    assert configs[2].model.hidden_size > 2 * configs[1].model.hidden_size
    for key in ("epochs", "dropout"):  # the width also fills what whole epochs leave, so it does not rise steadily
        values = [getattr(config.model, key) for config in configs]
        assert values == sorted(set(values))


@pytest.mark.parametrize(
    "given",
    [
        {"model.hidden_size": 256, "model.lr": 0.003},
        {"model.epochs": 4, "model.dropout": 0.03},
        {"trainer.max_epochs": 7, "model.embedding_size": 100},
    ],
)
def test_keys_that_the_user_gave_stay(given, machine):
    config = lm.compose("minutes=3", *(f"{key}={value}" for key, value in given.items()))
    assert {key: config.as_settings()[key.split(".")[0]][key.split(".")[1]] for key in given} == given
    assert 0.9 < minutes_of(config) / 3 < 1


def test_another_preset_keeps_its_recipe_and_its_schedule_ends_as_low(machine):
    whole, short = lm.compose("model=small").model, lm.compose("model=small", "minutes=4").model
    assert (short.epochs, short.flat_epochs) == (5, 2)
    assert dataclasses.replace(short, epochs=13, flat_epochs=4, decay=0.5) == whole
    assert learning_rate(short, TrainingProgress(epoch=4), 1, 5) == pytest.approx(0.5**9, rel=1e-4)


@pytest.mark.parametrize("given", ["model.rotate=false", "trainer.val_check_interval=900"])
def test_epochs_stay_whole_where_cutting_them_would_do_harm(given, machine):
    assert lm.compose("minutes=0.6", "model.hidden_size=256").trainer.limit_train_batches is not None
    assert lm.compose("minutes=0.6", "model.hidden_size=256", given).trainer.limit_train_batches is None


@pytest.mark.parametrize(
    ("interval", "every", "expected"),
    [("null", 1, 1), ("null", 4, 0.25), (30, 1, 4), (0.5, 1, 2), (400, "null", 0.25), ("00:00:00:10", "null", 5)],
)
def test_every_validation_is_budgeted(interval, every, expected):
    config = lm.compose(f"trainer.val_check_interval={interval}", f"trainer.check_val_every_n_epoch={every}")
    assert stopwatch._validations_an_epoch(config.trainer, text_windows=100, seconds_a_window=0.5) == expected


def test_too_small_a_budget_is_refused_with_one_that_would_do(machine):
    with pytest.raises(lm.UserError, match="too little") as refused:
        lm.compose("minutes=0.02")
    least = float(re.search(r"use minutes=(\S+) or more", str(refused.value))[1])
    assert least == 0.2
    assert minutes_of(lm.compose(f"minutes={least}")) < least


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["minutes=0"], "above 0"),
        (["minutes=inf"], "finite"),
        (["minutes=1", "trainer.devices=2"], "times one process"),
        (["minutes=1", "trainer.max_epochs=-1"], "drop one of the two"),
        (["minutes=1e-6"], "too little"),
    ],
)
def test_a_budget_that_cannot_be_kept_leaves_no_folder(overrides, words, text, tmp_path):
    assert words in refusal("train", *arguments(tmp_path / "run", text, *overrides))
    assert not (tmp_path / "run").exists()


def test_the_printed_overrides_repeat_the_run_and_resuming_keeps_the_choice(text, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_LONGEST_TIMING_SECONDS", 0.01)
    monkeypatch.setattr(planning, "_FIRST_TIMING_SECONDS", 0.01)
    own = ["data=text", f"data.path={text}", "model.batch_size=4", "model.bptt=6", "trainer.accelerator=cpu"]
    planned = train(tmp_path / "a", None, *own, f"hydra.run.dir={tmp_path / 'a'}", "minutes=999", "trainer.max_steps=3")
    train(None, None, f"resume={planned}", "minutes=999", "trainer.max_steps=30")
    assert "cannot change minutes" in refusal("train", f"resume={planned}", "minutes=5")

    (printed,) = re.findall(r"replace minutes=999 with: (.*)", (planned / "train.log").read_text())
    assert "model.hidden_size=256" in printed and "model.epochs=10" in printed, "so little text needs no more"
    again = train(
        tmp_path / "b", None, *own, f"hydra.run.dir={tmp_path / 'b'}", *printed.split(), "trainer.max_steps=30"
    )
    assert results(again)["steps"] == 30
    assert_same_weights(planned, again)

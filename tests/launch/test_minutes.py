"""`minutes=N`. A made-up machine stands in for the stopwatch, so that no test depends on this one's speed."""

import dataclasses
import re
import shlex
from types import SimpleNamespace

import pytest
from pytorch_lightning import Callback

import lm
from lm.launch.budget import planning, scaling, stopwatch
from lm.launch.budget.stopwatch import Timing
from lm.model import sizes
from lm.training import LanguageModelModule, TextDataModule
from lm.training.optim.schedule import TrainingProgress, learning_rate
from tests.support import arguments, assert_same_weights, curve, plain_trainer, refusal, results, train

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
    monkeypatch.setattr("lm.launch.settling.time", planning.time)


def minutes_of(config, windows=PTB_WINDOWS):
    epochs = config.trainer.max_epochs or config.model.epochs
    return timing_of(config.model).total(epochs, config.trainer.limit_train_batches or windows) / 60


def test_a_longer_budget_is_filled_by_a_wider_and_more_regularised_model(machine):
    configs = [lm.compose(f"minutes={minutes}") for minutes in (0.25, 1, 10)]
    for config in configs:
        assert 0.9 < minutes_of(config) / config.minutes < 1
    assert configs[2].model.hidden_size > 1.5 * configs[1].model.hidden_size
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


@pytest.mark.usefixtures("large_text")
def test_a_large_text_gets_the_defaults_steps_and_a_short_budget_reads_a_part_of_it(machine):
    short, long = (lm.compose(f"minutes={minutes}") for minutes in (2, 14))
    windows = 8301
    for config in (short, long):
        assert (config.model.batch_size, config.model.sampled_words, config.model.adversarial) == (64, 2000, 0)
        assert 0.9 < minutes_of(config, windows) / config.minutes < 1
    assert short.model.epochs == 1 and short.trainer.limit_train_batches < windows
    assert short.model.hidden_size > 128
    assert (long.model.epochs, long.trainer.limit_train_batches) == (2, None)


@pytest.mark.usefixtures("large_text")
def test_on_a_large_text_a_longer_budget_buys_epochs_as_well_as_width(machine):
    for minutes in (30, 45, 120):
        recipe = lm.compose(f"minutes={minutes}").model
        assert recipe.epochs > 2
        assert recipe.epochs * 17_000_000 > 0.7 * scaling.wanted_tokens(recipe.hidden_size, 17_000_000)


@pytest.mark.usefixtures("large_text")
def test_a_short_budget_reads_a_part_of_a_large_text_at_a_given_width_too(machine):
    config = lm.compose("minutes=2", "model.hidden_size=256")
    assert config.model.epochs == 1 and config.trainer.limit_train_batches < 8301
    assert 0.9 < minutes_of(config) / 2 < 1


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
        (["minutes=1", "model.cuts=[[1,2]]"], "drop one of the two"),
        (["model.cuts=[[1,3]]"], "after the run's last"),
        (["model.cuts=[[1,2],[0.5,1.5]]"], "pairs of epochs in order"),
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


@pytest.mark.parametrize("preset", ["quick", "strong"])
@pytest.mark.parametrize("spare", [1.0, 1.1, 1.4])
def test_a_budget_that_a_preset_fits_gives_at_least_that_preset(preset, spare, machine):
    fitting = lm.compose(f"model={preset}")
    planned = lm.compose(f"minutes={spare * minutes_of(fitting)}").model
    assert planned.hidden_size >= fitting.model.hidden_size and planned.epochs >= fitting.model.epochs


def test_cuts_bend_the_schedule_without_a_jump():
    def rates(*overrides):
        recipe = lm.compose("model=small", "model.epochs=4", "model.flat_epochs=1", *overrides).model
        places = [TrainingProgress(epoch=half // 2, window=half % 2) for half in range(7)]
        return [learning_rate(recipe, place, windows=2, epochs=4) for place in places]

    assert rates("model.schedule=linear", "model.cuts=[[1,2.5]]") == [1, 0.875, 0.75, 0.5, 0.25, 0, 0]
    assert rates("model.schedule=linear", "model.cuts=[[1,2.5],[2,3]]") == [1, 0.875, 0.75, 0.5, 0.25, 0.125, 0]
    assert rates("model.cuts=[[1,2.5]]")[:5] == [1, 1, 0.5, 0.25, 0.125]


def test_cuts_end_a_run_in_any_trainer(text, tmp_path):
    config = lm.compose(*arguments(tmp_path, text, "model.cuts=[[0.2,0.5]]"))
    trainer = plain_trainer(max_epochs=2, limit_train_batches=10)
    trainer.fit(LanguageModelModule(config), TextDataModule(config))
    assert trainer.global_step == 5


class SlowsDown(Callback):
    """Moves the run's clock on, so that its epochs would take 900 seconds, but three times as long while it is busy."""

    def __init__(self, busy_from, busy_until):
        self.busy = (busy_from, busy_until)

    def on_train_batch_end(self, trainer, module, *_):
        is_busy = self.busy[0] < module.ledger.seconds < self.busy[1]
        module.ledger.started -= (3 if is_busy else 1) * 900 / (module.ledger.epochs * module.ledger.windows)


@pytest.mark.parametrize(("busy", "cuts"), [((0, 0), False), ((300, 9999), True), ((100, 400), True)], ids=str)
@pytest.mark.usefixtures("logged")
def test_a_run_on_a_busy_machine_keeps_its_budget_and_can_be_repeated(busy, cuts, text, tmp_path, monkeypatch):
    monkeypatch.setattr(stopwatch, "measure", lambda *_: Timing(0.001, 0.0, 0.0))
    own = ["model.schedule=linear", "model.dropout=0.1", "model.bptt=3"]
    first = tmp_path / "first"
    lm.fit(*arguments(first, text, *own, "minutes=16"), callbacks=[SlowsDown(*busy)])
    assert results(first)["seconds"] == pytest.approx(16 * 60, rel=0.08)
    rates = [rate for _, rate in curve(first, "lr")]
    assert rates == sorted(rates, reverse=True) and rates[-1] < 0.03, "the schedule is complete"
    assert (results(first)["epochs"] < 2) == cuts
    if not cuts:
        return

    printed = re.findall(r"replace minutes=16 with: (.*)", (first / "train.log").read_text())[-1]
    again = train(tmp_path / "again", text, *own, *shlex.split(printed), "trainer.max_steps=20")
    train(None, None, f"resume={again}", "trainer.max_steps=null")
    train(None, None, f"resume={first}", "trainer.max_epochs=2")
    assert_same_weights(first, again)
    train(None, None, f"resume={first}", "model.epochs=3")
    assert results(first)["epochs"] == 3

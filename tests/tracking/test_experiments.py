"""Which runs are pooled, which are ranked together, and what their table shows. All of these runs are real."""

import argparse
import functools
import json
import shlex
import shutil
import sys
import types

import pytest
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import LearningRateMonitor, StochasticWeightAveraging

import lm
from lm import cli
from lm.callbacks.perplexity import Perplexity
from lm.export.hf.card import model_card
from lm.launch.budget import stopwatch
from lm.runs import model_folder
from lm.runs.reading import read_run
from lm.tracking.report.commands import commands_of
from tests.support import (
    OVERFITTING,
    ROOT,
    arguments,
    assert_same_weights,
    compare,
    refusal,
    results,
    sentences,
    train,
    write_lines,
)

SHORT = "trainer.max_steps=2"
LAYER = """
import torch

class Mine(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, width)

    def initial_state(self, batch):
        return ()

    def forward(self, x, state):
        return 0.5 * self.linear(x), state
"""


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path / "runs"
    sys.modules.pop("edited_layers", None)


@pytest.fixture
def rows(runs, capsys):
    """Returns the rows of `compare --json`, by the names of their runs."""
    return lambda: {row["run"].rpartition("/")[2]: row for row in json.loads(compare(capsys, runs, "--json"))}


@pytest.fixture(scope="module")
def long_validation(text, tmp_path_factory):
    """A text with three windows of validation, of which the first is the easiest."""
    folder = shutil.copytree(text, tmp_path_factory.mktemp("long") / "text")
    lines = sentences(700, seed=5)
    write_lines(folder / "valid.txt", [line if place % 70 < 30 else line[::-1] for place, line in enumerate(lines)])
    return folder


def pools(rows):
    """Returns the names of the runs that are pooled, each pool in one string."""
    by_experiment = {}
    for name, row in sorted(rows.items()):
        by_experiment.setdefault((row["experiment"], row["valid_ppl_mean"]), []).append(name)
    return sorted(map(" ".join, by_experiment.values()))


def columns(capsys, folder):
    """Returns the heading of the table of runs."""
    return next(line.split() for line in compare(capsys, folder).splitlines() if line.startswith("run "))


def rerun(original, name, *overrides):
    return train(original.with_name(name), None, f"rerun={original}", f"hydra.run.dir=runs/{name}", *overrides)


def test_a_callback_that_changes_training_makes_another_setting(text, runs, rows):
    swa = [
        "+callbacks.swa._target_=pytorch_lightning.callbacks.StochasticWeightAveraging",
        "+callbacks.swa.swa_lrs=0.1",
    ]
    for seed in (1, 2):
        train(runs / f"plain{seed}", text, SHORT, f"seed={seed}")
        train(runs / f"swa{seed}", text, SHORT, f"seed={seed + 2}", *swa)
    train(runs / "swa3", text, SHORT, *(word.replace(".swa.", ".other_name.") for word in swa))
    assert pools(rows()) == ["plain1 plain2", "swa1 swa2 swa3"]
    assert rows()["swa1"]["settings"]["callbacks.swa.swa_lrs"] == 0.1


def test_a_callback_that_is_an_object_counts_with_its_arguments_unless_it_only_watches(text, runs, rows):
    class Scale(Callback):
        def __init__(self, factor):
            self.factor = factor

    class Watch(Callback):
        only_watches = True

    class Louder(Perplexity):
        pass

    halve = Scale(0.5)
    callbacks = {
        "plain": [],
        "watched": [Watch(), LearningRateMonitor()],
        "half1": [halve],
        "half2": [halve],
        "third": [Scale(0.3)],
        "swa1": [StochasticWeightAveraging(0.1)],
        "swa2": [StochasticWeightAveraging(0.2)],
        "subclass": [Louder()],
        "held1": [Scale(argparse.Namespace(factor=functools.partial(pow, 1)))],
        "held2": [Scale(argparse.Namespace(factor=functools.partial(pow, 2)))],
    }
    for seed, (name, given) in enumerate(callbacks.items()):
        lm.fit(*arguments(runs / name, text, SHORT, f"seed={seed}", "logger=csv"), callbacks=given)
    assert pools(rows()) == ["half1 half2", "held1", "held2", "plain watched", "subclass", "swa1", "swa2", "third"]
    assert "had the callback Scale" in refusal("train", f"rerun={runs / 'third'}")


def test_edited_code_makes_another_setting_with_a_column(text, runs, rows, capsys):
    def write(source):
        write_lines(runs.parent / "edited_layers.py", [source])

    def run(name, seed):
        train(runs / name, text, SHORT, "model.layer=edited_layers.Mine", f"seed={seed}")

    write(LAYER)
    run("a1", 1)
    write(LAYER.replace("0.5", "0.9"))
    run("a2", 2)  # Python still has the code that it imported first.
    write(f"# A comment.\n{LAYER}\nclass Unused:\n    pass")
    del sys.modules["edited_layers"]
    run("a3", 3)
    assert "code.edited_layers.Mine" not in columns(capsys, runs)

    write(LAYER.replace("0.5", "0.9"))
    del sys.modules["edited_layers"]
    run("b1", 1)
    run("b4", 4)
    assert pools(rows()) == ["a1 a2 a3", "b1 b4"]
    assert compare(capsys, runs).count("code.edited_layers.Mine") == 2, "in both tables"


def test_code_that_has_no_file_counts_too(text, runs, rows, monkeypatch):
    for seed, (name, factor) in enumerate({"a1": "0.5", "a2": "0.5", "b": "0.9"}.items()):
        notebook = types.ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", notebook)
        exec(f"linear = {seed}\nFACTOR: float = {factor}" + LAYER.replace("0.5", "FACTOR"), vars(notebook))
        train(runs / name, text, SHORT, "model.layer=notebook.Mine", f"seed={seed}")
    assert pools(rows()) == ["a1 a2", "b"]


def test_other_first_weights_make_another_setting(text, runs, rows, capsys):
    base = train(runs.parent / "base", text, SHORT)
    copy = shutil.copytree(base, runs.parent / "copy")
    train(runs / "a1", text, SHORT, f"init_from={base}", "seed=1")
    train(runs / "a2", text, SHORT, f"init_from={copy}", "seed=2")
    train(base, None, f"resume={base}", "trainer.max_steps=9")
    train(runs / "b", text, SHORT, f"init_from={base}", "seed=3")
    assert pools(rows()) == ["a1 a2", "b"] and "init_from_hash" in columns(capsys, runs)
    (runs / "a2/results.json").unlink()
    train(None, None, f"resume={runs / 'a2'}")
    assert pools(rows()) == ["a1 a2", "b"]


def test_a_change_on_resuming_makes_another_setting_and_a_stop_does_not(text, runs, rows, capsys):
    recipe = ["model.schedule=linear", "trainer.limit_train_batches=3", "model.lr=0.5"]
    histories = {
        "unbroken": [[]],
        "stopped": [["trainer.max_steps=4"], ["trainer.max_steps=100", "backend=unrolled"]],
        "undone": [["trainer.max_steps=4"], ["model.lr=0.1"], ["model.lr=0.5", "trainer.max_steps=null"]],
        "slow_start1": [["model.lr=1e-5", "trainer.max_steps=4"], ["model.lr=0.5", "trainer.max_steps=null"]],
        "slow_start2": [["model.lr=1e-5", "trainer.max_steps=4"], ["model.lr=0.5", "trainer.max_steps=null"]],
        "extended": [["model.epochs=1"], ["trainer.max_epochs=2"]],
    }
    for seed, (name, (first, *later)) in enumerate(histories.items()):
        train(runs / name, text, *recipe, f"seed={seed}", *first)
        for overrides in later:
            train(None, None, f"resume={runs / name}", *overrides)
    assert pools(rows()) == ["extended", "slow_start1 slow_start2", "stopped unbroken undone"]
    (runs / "slow_start2/results.json").unlink()
    train(None, None, f"resume={runs / 'slow_start2'}")
    assert compare(capsys, runs).count("model.lr=1e-05 until step 4") == 3, "two runs, and their setting"


def test_a_limit_that_is_never_reached_splits_nothing(text, runs, rows):
    common = ["callbacks.early_stopping.patience=1", "model.lr=0", "model.epochs=3"]
    common.append("callbacks.partial_validation=null")  # The last release had no such callback.
    limits = ["trainer.max_steps=10000", "trainer.limit_train_batches=1000", "trainer.max_time=01:00:00"]
    train(runs / "free", text, *common)
    limited = train(runs / "limited", text, *common, *limits, "seed=2", "trainer.min_epochs=null")
    as_the_last_release_saved_it = {key: value for key, value in results(limited).items() if key != "timed_out"}
    old = shutil.copytree(limited, runs / "old")
    (old / "results.json").write_text(json.dumps(as_the_last_release_saved_it | {"format_version": 1}))
    assert results(limited)["epochs"] == 2 and pools(rows()) == ["free limited old"]


def test_a_table_shows_all_but_what_follows_from_a_preset(text, runs, capsys):
    common = ["data=text", f"data.path={text}", "trainer.max_steps=1", "model.bptt=8", "trainer.logger=false"]
    recipes = {"quick": ["model=quick"], "pointer": ["model=pointer"], "auto": []}
    for name, recipe in recipes.items():
        train(None, None, *common, *recipe, f"hydra.run.dir=runs/{name}")
        if name == "pointer":
            assert columns(capsys, runs)[-2:] == ["parameters", "model.name"]
    chosen_for_the_text = {"model.epochs", "model.batch_size", "model.dropout", "model.weight_decay"}
    assert chosen_for_the_text < set(columns(capsys, runs)) and "model.head" not in columns(capsys, runs)
    compare(capsys, runs, "--html", "report.html")
    assert all(f">{key}<" in (runs.parent / "report.html").read_text() for key in chosen_for_the_text)

    again = rerun(runs / "auto", "again", "model=quick", "model.bptt=8")
    assert results(again)["experiment"] == results(runs / "quick")["experiment"]

    train(None, None, *common, "model=pointer", "model.lr=0.00001", "hydra.run.dir=other/pointer")
    shutil.copytree(runs / "quick", "other/quick")
    assert columns(capsys, "other")[-2:] == ["model.name", "model.lr"]


def test_a_rerun_is_pooled_with_its_original_whatever_the_clock_chose(text, runs, rows, monkeypatch):
    timed = train(runs / "timed", text, "model.epochs=999", "trainer.max_time=0.02")
    rerun(timed, "timed2", "seed=2")
    monkeypatch.setattr(stopwatch, "measure", lambda *_: stopwatch.Timing(window=0.8, epoch_end=0, test=0))
    lm.fit(*arguments(runs / "budget", text, "minutes=1"))
    rerun(runs / "budget", "budget2", "seed=2")
    assert pools(rows()) == ["budget budget2", "timed timed2"] and rows()["budget"]["seeds"] == 2


def test_the_command_of_a_rerun_gives_that_run_without_its_original(text, runs):
    shutil.copytree(text, "my text")
    recipe = ["model=transformer", "model.embedding_size=8", "model.layer_args.window=5", "+extra.note=a b", SHORT]
    again = rerun(train(runs / "first", "my text", *recipe, "callbacks.early_stopping.patience=2"), "again", "seed=2")
    (command,) = commands_of(read_run(again))
    assert "rerun" not in command
    given = train(runs / "given", None, *shlex.split(command)[2:], "hydra.run.dir=runs/given")
    assert_same_weights(given, again)
    assert results(given)["experiment"] == results(again)["experiment"]


def test_the_command_of_a_rerun_from_a_model_has_only_settings(run, text, runs):
    first = train(runs / "first", text, "model=quick", f"init_from={run}", SHORT)
    (command,) = commands_of(read_run(rerun(first, "again", "seed=2")))
    assert "init_from=" in command and "also_in_train" not in command


def test_seeds_are_pooled_wherever_their_text_lies_and_whether_or_not_they_are_tested(text, runs, rows, capsys):
    train(runs / "here", text, SHORT)
    train(runs / "there", shutil.copytree(text, "copy"), SHORT, "seed=2", "trainer.limit_test_batches=0")
    assert pools(rows()) == ["here there"]
    assert f"{results(runs / 'here')['test_ppl']:.2f} (1 of 2 seeds)" in compare(capsys, runs)


def test_figures_from_other_tokens_are_ranked_apart_and_the_card_says_so(long_validation, runs, rows, capsys):
    train(runs / "whole", long_validation, SHORT)
    train(runs / "no_limit", long_validation, SHORT, "seed=2", "trainer.limit_val_batches=9")
    part = train(runs / "part", long_validation, SHORT, "trainer.limit_val_batches=1")
    assert {name: (row["text"], row["seeds"]) for name, row in rows().items()} == {
        "whole": (1, 2),
        "no_limit": (1, 2),
        "part": (2, 1),
    }
    read = f"only {results(part)['valid_tokens']:,} of {results(runs / 'whole')['valid_tokens']:,} tokens"
    assert f"Validated on {read}" in compare(capsys, runs)
    card = model_card(lm.load(part).model, model_folder.describe(part / "model"), part / "model")
    assert f"Validation read {read}" in card


@pytest.mark.parametrize("limits", [(1, "null"), ("null", 1)], ids=str)
def test_the_best_weights_are_chosen_by_one_measure(limits, long_validation, runs):
    before, after = (f"trainer.limit_val_batches={limit}" for limit in limits)
    recipe = [*OVERFITTING, "trainer.limit_train_batches=6", "model.epochs=4"]
    unbroken = results(train(runs / "unbroken", long_validation, *recipe, after))
    run = train(runs / "run", long_validation, *recipe, before, "model.epochs=1")
    assert results(run)["valid_ppl"] != pytest.approx(unbroken["curve"][0]["valid_ppl"], rel=0.01)
    worse = shutil.copytree(run, runs / "worse")
    train(None, None, f"resume={worse}", after, "model.epochs=2", "model.weight_decay=15")
    first_epochs = pytest.approx(unbroken["curve"][0]["valid_ppl"], rel=1e-6)
    assert results(worse)["curve"][-1]["valid_ppl"] > results(worse)["valid_ppl"] == first_epochs

    train(None, None, f"resume={run}", after, "model.epochs=4")
    assert results(run)["valid_ppl"] == pytest.approx(unbroken["valid_ppl"], rel=1e-6)
    assert results(run)["test_ppl"] == unbroken["test_ppl"]
    assert [point["step"] for point in results(run)["curve"]] == [12, 18, 24]


def test_two_test_texts_give_no_difference(text, runs, rows):
    other = shutil.copytree(text, "other")
    write_lines(runs.parent / other / "test.txt", sentences(30, seed=9))
    for seed in (1, 2):
        train(runs / f"a{seed}", text, SHORT, f"seed={seed}")
        train(runs / f"b{seed}", other, SHORT, f"seed={seed}", "model.lr=0.01")
    found = rows()["b1"]
    assert found["valid_ppl_diff_low"] is not None and found["test_ppl_mean"] is not None
    assert found["test_ppl_diff"] is None and found["test_bits_per_byte_diff"] is None


def test_todays_seed_is_pooled_with_one_of_the_last_release(text, runs, rows):
    shutil.copytree(ROOT / "tests/formats/sweep-2/0_seed-1", runs / "old")
    train(runs / "new", text, "model.hidden_size=8", "model.epochs=1", "seed=2")
    shutil.copytree(ROOT / "tests/formats/7", runs / "old_cell")
    rerun(runs / "old_cell", "new_cell", "seed=2", f"data.path={text}")
    assert pools(rows()) == ["new old", "new_cell old_cell"]


def test_naming_the_text_by_its_key_is_naming_its_group(text):
    for name in ("text", "prose"):
        assert lm.compose(f"data.name={name}", "model=small") == lm.compose(f"data={name}", "model=small")


def test_several_experiments_all_apply_in_order(runs):
    write_lines(runs.parent / "conf/experiment/a.yaml", ["# @package _global_", "model: {lr: 0.125, dropout: 0.25}"])
    write_lines(runs.parent / "conf/experiment/b.yaml", ["# @package _global_", "model: {lr: 0.5}"])
    groups = ["experiment=a", "trainer=bf16", "experiment=b", "trainer=ddp", "model=quick", "model=small"]
    config = lm.compose(*groups, "seed=2", "seed=3")
    assert (config.model.lr, config.model.dropout, config.model.name, config.seed) == (0.5, 0.25, "small", 3)
    assert (config.trainer.precision, config.trainer.devices) == ("bf16-mixed", 2)


def test_a_sweep_over_experiments_gives_each_the_one_that_follows(text, runs, rows):
    for name, model in {"a": "{lr: 0.125}", "b": "{lr: 0.5}", "both": "{dropout: 0.25}"}.items():
        write_lines(runs.parent / f"conf/experiment/{name}.yaml", ["# @package _global_", f"model: {model}"])
    tiny = arguments("unused", text, SHORT, "hydra.sweep.dir=runs")
    cli.main(["train", "-m", *tiny, "experiment=a,b", "experiment=both"])
    found = [results(runs / name)["settings"] for name in sorted(rows())]
    assert [(each["model.lr"], each["model.dropout"]) for each in found] == [(0.125, 0.25), (0.5, 0.25)]


def test_a_sweepers_unknown_argument_is_named(runs):
    assert "unexpected keyword argument 'pruner'" in refusal("train", "-m", "+hydra.sweeper.pruner=median")


@pytest.mark.parametrize("keep", ["best", "last"])
def test_a_stopped_run_has_the_figure_of_the_weights_that_it_would_keep(keep, text, runs):
    class Stop(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.model.head.bias.data.normal_(0, 3)
            if trainer.current_epoch == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lm.fit(*arguments(runs, text, *OVERFITTING, f"model.keep={keep}"), callbacks=[Stop()])
    curve = [point["valid_ppl"] for point in results(runs)["curve"]]
    assert min(curve) < curve[-1] and results(runs)["valid_ppl"] == (min(curve) if keep == "best" else curve[-1])

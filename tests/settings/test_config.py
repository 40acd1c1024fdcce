import numpy as np
import pytest
import torch
import yaml
from pytorch_lightning import Callback

import lm
from lm.data.config import TASKS
from lm.runs.monitor import Monitor
from lm.settings.composing import compose_request
from lm.training.initialisation import initial_model
from lm.training.optim.schedule import TrainingProgress, learning_rate
from tests.support import ROOT, arguments, book, recipe, refusal, results, train, write_lines

# Experiments choose launchers and sweepers, corpora are large, and two loggers start slowly: other tests run those.
OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in (ROOT / "conf").glob("*/*.yaml"))
ELSEWHERE = {
    "experiment=optuna",
    "experiment=parallel",
    "experiment=slurm",
    "trainer=ddp",
    "data=wikitext2",
    "data=ptb",
    "logger=mlflow",
    "logger=wandb",
    *("backend=fused", "callbacks=default", "data=text", "logger=tensorboard", "trainer=default"),  # as in model=small
}


@pytest.mark.parametrize("option", [option for option in OPTIONS if option not in ELSEWHERE])
def test_every_config_composes_and_trains(option, text, tmp_path):
    if option == "data=prose":
        text = write_lines(tmp_path / "book.txt", [book(30)])
    of_a_task = ["data.path=null", "data.lines=50"] if option.removeprefix("data=") in TASKS else []
    limits = ["trainer.max_steps=7", *(["trainer.limit_val_batches=0"] if of_a_task else [])]
    run = train(tmp_path / "run", text, option, *of_a_task, "model.embedding_size=8", *limits)
    assert results(run)["steps"] == 7
    assert results(run)["test_ppl"] == lm.load(run).perplexity()


def test_the_default_run_is_quick_on_penn_treebank_in_a_named_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(None, None, "trainer.max_steps=2", "+trainer.limit_val_batches=1", "trainer.limit_test_batches=1")
    (run,) = (tmp_path / "outputs").iterdir()
    assert run.name.endswith("_limit_test_batches-1") and results(run)["vocab_size"] == 10_000
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["name"] == "quick"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.dropuot=0.5", "did you mean model.dropout"),
        ("dropout=1.5", "did you mean model.dropout"),
        ("model.dropout=1.5", "model.dropout=1.5 is not valid; use a number from 0"),
        ("+model.depth=3", "unknown key model.depth"),
        ("backend=fast", "one of cudnn, fused, unrolled"),
        ("model=huge", "medium"),
        ("model.cell=rnn", "one of capped, coupled, gru"),
        ("model.hidden_size=1.5", "whole number"),
        ("model.tied=n", "use true or false"),
        ("data.rules=true", "use 1, 2 or 3"),
        ("model.bidirectional=true", "unknown key model.bidirectional"),
        ("model.hidden_size=3000000", "GiB is free"),
        ("model.bptt=500", "at least 2,000 tokens"),
        ("seed=1,2", "add -m"),
        ("seed", "cannot read the override"),
        ("trainer.max_epoch=3", "did you mean trainer.max_epochs"),
        ("trainer.max_time=soon", "HH:MM:SS"),
        ("trainer.devices=3", "multiple of 3"),
        ("trainer.gradient_clip_val=1", "model.clip"),
        ("callbacks.sample.words=0", "callbacks.sample"),
        ("data.path=/no/such/file", "does not exist"),
        ("data.path=null", "needs data.path"),
        ("init_from=/no/such/run", "holds no model"),
        ("resume=/no/such/run", "not a run folder"),
    ],
)
def test_bad_settings_get_one_line_and_leave_no_run(override, words, text, tmp_path, capfd):
    assert words in refusal("train", *arguments(tmp_path / "run", text, override))
    assert not (tmp_path / "run").exists() and capfd.readouterr() == ("", "")


def test_cudnn_refuses_zoneout(text, tmp_path):
    assert "fused" in refusal("train", *arguments(tmp_path / "run", text, "backend=cudnn", "model.zoneout_h=0.1"))


def test_a_tiny_corpus_says_how_much_text_is_needed(tmp_path):
    tiny = write_lines(tmp_path / "tiny.txt", ["the cat", "the dog", "a cat", "a dog", "the fish", "a fish"])
    assert "at least 24 tokens" in refusal("train", *arguments(tmp_path / "run", tiny))


@pytest.mark.parametrize("name", ["2024", "a b, é (1)=[x] 語", "it's ${x}"])
def test_any_path_works(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).symlink_to(text)
    train(f"{name}0", name, "trainer.max_steps=1")
    train(None, None, f"resume={name}0", "trainer.max_steps=2")
    assert results(tmp_path / f"{name}0")["steps"] == 2


def test_a_run_on_a_path_that_is_not_utf8_resumes(text, tmp_path):
    (tmp_path / "t\udcff").symlink_to(text)
    run = train(tmp_path / "run", tmp_path / "t\udcff", "trainer.max_steps=1")
    assert results(train(run, None, f"resume={run}", "trainer.max_steps=2"))["steps"] == 2


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("small", (200, 0.1, 20, 0.0, 5, 4, 13, 0.5)),
        ("medium", (650, 0.05, 35, 0.5, 5, 6, 39, 0.8)),
        ("large", (1500, 0.04, 35, 0.65, 10, 14, 55, 1 / 1.15)),
    ],
)
def test_the_classic_presets_are_as_published(name, published):
    r = recipe(f"model={name}")
    assert (r.hidden_size, r.init_range, r.bptt, r.dropout, r.clip, r.flat_epochs, r.epochs, r.decay) == published
    assert (r.num_layers, r.batch_size, r.tied, r.recurrent_bias, r.loss) == (2, 20, False, False, "sum_over_time")
    rates = [learning_rate(r, TrainingProgress(epoch=r.flat_epochs + n), 9, r.epochs) for n in (-1, 0, 1)]
    assert rates == pytest.approx([1, r.decay, r.decay**2])


@pytest.mark.parametrize(("schedule", "rates"), [("linear", [0.25, 0.75, 0.5]), ("cosine", [0.25, 0.853553, 0.5])])
def test_schedules_warm_up_and_decay(schedule, rates):
    r = recipe(f"model.schedule={schedule}", "model.lr=1", "model.warmup_steps=4")
    places = [TrainingProgress(), TrainingProgress(step=5, window=5), TrainingProgress(step=10, epoch=1)]
    assert [learning_rate(r, place, 10, 2) for place in places] == pytest.approx(rates)


def test_plateaus_lower_the_rate_and_trigger_averaging():
    r, progress, seen = recipe("model=tied650", "model.average=triggered", "model.patience=1"), TrainingProgress(), []
    for valid_ppl in (100, 90, 95, 96, 80):
        progress.finish_epoch(r, Monitor(), valid_ppl)
        seen.append((learning_rate(r, progress, 9, 9), progress.triggered))
    assert seen == [(1, False), (1, False), (1, False), (0.25, True), (0.25, True)]


def test_rotating_streams_start_at_a_new_place_in_each_epoch(text, tmp_path):
    class Starts(Callback):
        def on_train_batch_start(self, trainer, module, window, index):
            if index == 0:
                starts.append(window.targets.tolist())

    for rotate, distinct in (("false", 1), ("true", 2)):
        starts = []
        lm.fit(*arguments(tmp_path / rotate, text, f"model.rotate={rotate}"), callbacks=[Starts()])
        assert len(starts) == 2 and len(set(map(str, starts))) == distinct


def test_rotating_epochs_that_are_cut_short_leave_no_text_out(text, tmp_path):
    class Rows(Callback):
        def on_train_batch_start(self, trainer, module, window, index):
            rows.extend(window.targets.tolist())

    rows = []
    cut = ["model.rotate=true", "trainer.limit_train_batches=8"]
    lm.fit(*arguments(tmp_path / "cut", text, *cut, "model.epochs=3"), callbacks=[Rows()])
    in_three_epochs, rows = rows, []
    lm.fit(*arguments(tmp_path / "whole", text, cut[0], "model.epochs=1"), callbacks=[Rows()])
    assert len(rows) > 2 * 8 * 6 and in_three_epochs[: len(rows)] == rows


@pytest.mark.parametrize(("cell", "added"), [("lstm", [0, 2, 0, 0]), ("gru", [0, 2, 0]), ("rnn_tanh", [0])])
def test_the_forget_bias_goes_to_the_forget_gate_of_each_layer(cell, added):
    settings = [recipe("model=small", f"model.cell={cell}", f"model.forget_bias={bias}") for bias in (2, 0)]
    biases = []
    for each in settings:
        torch.manual_seed(0)
        biases.append(initial_model(each, np.ones(5), "unrolled").rnn.bias_ih_l1.view(-1, 200))
    torch.testing.assert_close(biases[0] - biases[1], torch.tensor(added).float()[:, None].expand(-1, 200))


def test_default_folders_are_short_and_differ_from_their_first_characters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs/2026-01-31_12-00-00.000000_seed-1").mkdir(parents=True)
    names = []
    for _ in range(3):
        folder = compose_request(["model=small", "model.hidden_size=64", "model.dropout=0.25", "seed=3"]).folder
        folder.mkdir()
        names.append(folder.name)
    assert [name[:4] for name in names] == ["001-", "002-", "003-"]
    assert names[0].endswith("_dropout-0.25_seed-3") and len(names[0]) <= 40

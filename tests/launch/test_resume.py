import errno
import os
import shutil
import signal

import pytest
import torch
import yaml
from filelock import FileLock

import lm
from lm.tracking.ranking import find_runs
from tests.saboteurs import Planted
from tests.support import (
    ROOT,
    arguments,
    assert_board_is_true,
    assert_same_weights,
    checkpoint,
    curve,
    finish,
    losses,
    refusal,
    results,
    saboteur,
    sentences,
    snapshot,
    start,
    train,
    write_lines,
)

DROPOUT = ["model.dropout=0.3", "model.epochs=3", "model.flat_epochs=1"]
RECIPES = {
    "classic": DROPOUT,
    "adamw": [
        "model=quick",
        "model.embedding_size=8",
        "model.sampled_words=9",
        "model.epochs=3",
        "model.average=exponential",
    ],
    "awd": [
        "model=awd",
        "model.embedding_size=8",
        "model.epochs=8",
        "model.patience=0",
        "model.schedule=plateau",
        "model.decay=0.5",
    ],
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.usefixtures("logged")
def test_stopping_anywhere_and_resuming_equals_an_unbroken_run(name, text, tmp_path):
    overrides = [*RECIPES[name], "model.keep=last", "callbacks=minimal"]
    whole = train(tmp_path / "whole", text, *overrides)
    epoch, total = results(whole)["curve"][0]["step"], results(whole)["steps"]
    cut = train(tmp_path / "cut", text, *overrides, "trainer.max_steps=3")
    for steps in (epoch - 1, epoch, epoch + 1, total - 5, "null"):
        train(cut, None, f"resume={cut}", f"trainer.max_steps={steps}")
        assert results(cut)["steps"] == (total if steps == "null" else steps)
    assert_same_weights(whole, cut)
    for tag in ("loss/train", "lr"):
        assert curve(cut, tag) == curve(whole, tag)
    assert [results(cut)[key] for key in ("train_ppl", "test_ppl")] == [
        results(whole)[key] for key in ("train_ppl", "test_ppl")
    ]
    if name == "awd":
        assert checkpoint(whole)["wordlm"]["progress"]["triggered"]


@pytest.fixture(scope="module")
def whole(text, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole") / "run", text, *DROPOUT, "trainer.logger=true")


@pytest.mark.parametrize(
    ("name", "step"),
    [("SIGTERM", 30), ("SIGINT", 24), ("SIGHUP", 3), ("SIGUSR1", 25), ("SIGUSR2", 47), ("SIGKILL", 30)],
)
@pytest.mark.slow
@pytest.mark.usefixtures("logged")
def test_a_killed_run_resumes_bit_for_bit(name, step, whole, text, tmp_path):
    number, cut = signal.Signals[name], tmp_path / "cut"
    overrides = arguments(cut, text, *DROPOUT, *saboteur("Signal", number=number, step=step))
    if number == signal.SIGKILL:
        finish(start(ROOT / "train.py", *overrides), -number)
        assert checkpoint(cut)["global_step"] < max(losses(cut))
    else:
        with pytest.raises(SystemExit, match=str(128 + number)):
            train(None, None, *overrides)
        assert results(cut)["status"] == "interrupted" and step <= checkpoint(cut)["global_step"] <= step + 1
        assert_board_is_true(cut)
    assert find_runs([cut])[0].status == "interrupted"
    assert "outside wordlm" in refusal("train", f"resume={cut}")
    train(cut, None, f"resume={cut}", "+callbacks.kill=null")
    assert_same_weights(whole, cut)
    assert_board_is_true(cut)
    on_other_axes = ["by_tokens/perplexity/train", "by_tokens/perplexity/valid", "by_epochs_x1000/perplexity/train"]
    for tag in ("loss/train", "perplexity/valid", "progress/tokens", "progress/epoch", *on_other_axes):
        assert curve(cut, tag) == curve(whole, tag), tag


def test_a_run_under_nohup_goes_on_after_a_hang_up(text, tmp_path):
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = train(tmp_path / "run", text, "trainer.max_steps=4", *saboteur("Signal", number=signal.SIGHUP, step=2))
    finally:
        signal.signal(signal.SIGHUP, handler)
    assert (results(run)["status"], results(run)["steps"]) == ("finished", 4)


def test_checkpoints_are_written_by_the_clock_in_mid_epoch(whole, text, tmp_path):
    cut = tmp_path / "cut"
    crash = saboteur("Crash", step=9)
    with pytest.raises(RuntimeError, match="sabotage"):
        train(cut, text, *DROPOUT, "checkpoint_minutes=1e-9", *crash)
    assert (results(cut)["status"], checkpoint(cut)["global_step"]) == ("failed", 8)
    train(cut, None, f"resume={cut}", "+callbacks.kill=null", "checkpoint_minutes=5")
    assert_same_weights(whole, cut)


@pytest.mark.usefixtures("logged")
def test_a_finished_run_can_be_saved_again_or_extended_on_another_backend(whole, text, tmp_path):
    cut = train(tmp_path / "cut", text, *DROPOUT, "trainer.max_epochs=1")
    before = results(cut)
    shutil.rmtree(cut / "model")
    train(cut, None, f"resume={cut}")
    assert (results(cut)["steps"], lm.load(cut).perplexity()) == (before["steps"], before["test_ppl"])
    train(cut, None, f"resume={cut}", "trainer.max_epochs=3", "backend=cudnn")
    assert losses(cut) == pytest.approx(losses(whole), rel=1e-4) and results(cut)["backend"] == "cudnn"


@pytest.fixture
def stopped(text, tmp_path):
    return train(tmp_path / "run", shutil.copytree(text, tmp_path / "text"), "trainer.max_steps=3")


def test_what_cannot_be_resumed_is_refused_by_name_and_loses_nothing(stopped, text, tmp_path):
    before, resume = snapshot(stopped), ("train", f"resume={stopped}")
    for override, words in (("model.hidden_size=8",) * 2, ("model=medium", "hidden_size"), ("data=ptb", "data.name")):
        assert words.partition("=")[0] in refusal(*resume, override)
    assert "already holds a run" in refusal("train", *arguments(stopped, text))
    with FileLock(stopped / ".lock"):
        assert "another process" in refusal(*resume)
    write_lines(tmp_path / "text/valid.txt", sentences(9, seed=9))
    assert "valid text" in refusal(*resume)
    assert snapshot(stopped) == before
    train(stopped, None, resume[1], f"data.path={text}", "trainer.max_steps=4")  # the same text, elsewhere
    assert results(stopped)["steps"] == 4


def test_damaged_newer_and_executable_checkpoints_are_refused(stopped, tmp_path):
    path, saved = stopped / "checkpoints/last.ckpt", checkpoint(stopped)
    path.write_bytes(path.read_bytes()[:999])
    assert "last.ckpt is damaged" in refusal("train", f"resume={stopped}")
    torch.save(saved | {"extra": Planted(tmp_path / "ran")}, path)
    assert "last.ckpt is damaged" in refusal("train", f"resume={stopped}") and not (tmp_path / "ran").exists()
    torch.save(saved | {"wordlm": {"format_version": 99}}, path)
    assert "upgrade" in refusal("train", f"resume={stopped}")


def test_a_full_disk_leaves_the_last_checkpoint_whole(stopped, monkeypatch):
    save = torch.save

    class Full:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            if self.file.tell() > 2000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(data)

    monkeypatch.setattr(torch, "save", lambda value, file: save(value, Full(file)))
    assert "free some space" in refusal("train", f"resume={stopped}", "trainer.max_steps=9")
    assert checkpoint(stopped)["global_step"] == 3
    assert sorted(path.name for path in (stopped / "checkpoints").iterdir()) == ["best.ckpt", "last.ckpt"]


def test_init_from_takes_weights_shape_and_vocabulary_to_other_text(run, tmp_path):
    other = write_lines(tmp_path / "other.txt", [f"{line} novel" for line in sentences(300, seed=5)])
    new = tmp_path / "new"
    overrides = ["data=text", f"data.path={other}", f"init_from={run}", f"hydra.run.dir={new}", "model.lr=0"]
    assert "hidden_size" in refusal("train", *overrides, "model.hidden_size=9")
    train(new, None, *overrides, "trainer.max_steps=1")
    train(new, None, f"resume={new}", "trainer.max_steps=2")
    for name in ("vocab.txt", "weights.safetensors"):
        assert (new / "model" / name).read_bytes() == (run / "model" / name).read_bytes()
    assert yaml.safe_load((new / "config.yaml").read_text())["model"]["hidden_size"] == 16
    assert lm.load(new).perplexity() == results(new)["test_ppl"]

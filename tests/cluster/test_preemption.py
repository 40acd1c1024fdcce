"""A batch job, by its variables and a stand-in for `scontrol`."""

import os
import signal
from pathlib import Path

import pytest

import lm
from lm import cli
from tests.support import TINY, assert_same_weights, refusal, results, saboteur, snapshot, train


@pytest.fixture
def command(text, tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> asked\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.chdir(tmp_path)
    return [*TINY, "data=text", f"data.path={text}", "trainer.max_steps=6", "model.dropout=0.2"]


def outputs():
    return sorted(Path("outputs").iterdir())


@pytest.mark.parametrize(("number", "asks"), [(signal.SIGUSR1, True), (signal.SIGTERM, False)])
@pytest.mark.parametrize("launch", [lambda *words: cli.main(["train", *words]), lm.fit], ids=["train.py", "fit"])
def test_a_requeued_job_goes_on_in_the_folder_of_its_id(number, asks, launch, command, tmp_path, monkeypatch):
    warned = [*command, *saboteur("SignalOnce", number=number, step=3, marker=tmp_path / "marker")]
    with pytest.raises(SystemExit, match=str(128 + number)):
        launch(*warned)
    assert Path("asked").exists() == asks and (not asks or Path("asked").read_text() == "requeue 42\n")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    launch(*warned)
    (run,) = outputs()
    assert run.name.startswith("job-42-") and "Resuming" in (run / "train.log").read_text()
    assert_same_weights(run, train(tmp_path / "whole", None, *command, f"hydra.run.dir={tmp_path / 'whole'}"))

    finished = snapshot(run)
    launch(*warned)  # as when a later command of the script was the one interrupted
    assert outputs() == [run] and snapshot(run) == finished


def test_each_command_of_a_job_and_each_repeat_has_its_own_folder(command):
    for seed in (1, 2, 2):
        cli.main(["train", *command, f"seed={seed}"])
    assert [run.name.startswith("job-42-") for run in outputs()] == [False, True, True]


def test_a_requeued_job_takes_up_its_own_run_in_a_named_folder_and_no_other(command, tmp_path, monkeypatch):
    warned = [*command, "hydra.run.dir=mine", *saboteur("SignalOnce", number=signal.SIGUSR1, step=3, marker="marker")]
    with pytest.raises(SystemExit):
        cli.main(["train", *warned])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "already holds a run" in refusal("train", *warned, "seed=2")
    cli.main(["train", *warned])
    assert results(tmp_path / "mine")["status"] == "finished"


@pytest.mark.slow
def test_a_requeued_job_finishes_its_sweep(command, monkeypatch):
    warning = saboteur("SignalOnce", number=signal.SIGUSR1, step=3, marker="marker", trial=1)
    with pytest.raises(SystemExit):
        cli.main(["train", "-m", *command, *warning, "seed=1,2,3"])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    cli.main(["train", "-m", *command, *warning, "seed=1,2,3"])
    (sweep,) = outputs()
    assert [results(trial)["status"] for trial in sweep.glob("*_seed-*")] == ["finished"] * 3


def test_latest_is_the_newest_run_in_every_command(command, monkeypatch, capsys):
    monkeypatch.delenv("SLURM_JOB_ID")
    assert "has none" in refusal("generate", "latest")
    for seed in (2, 1):
        cli.main(["train", *command, f"seed={seed}"])
    older, newer = outputs()
    assert len(newer.name) < 70 and newer.name.endswith("_dropout-0.2_seed-1")
    cli.main(["train", "resume=latest", "trainer.max_steps=7"])
    assert (results(older)["steps"], results(newer)["steps"]) == (6, 7)
    assert lm.load("latest").perplexity() == results(newer)["test_ppl"]
    capsys.readouterr()
    cli.main(["compare", "latest"])
    assert newer.name in capsys.readouterr().out

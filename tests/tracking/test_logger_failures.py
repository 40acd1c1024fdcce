"""A logger can neither end a run nor hold it up."""

import itertools
import shutil
import socket
import sqlite3
import threading
import time
from typing import ClassVar

import pytest
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger, TensorBoardLogger

import lm
from lm.tracking.loggers import relay
from tests.support import arguments, losses
from tests.tracking.test_loggers import csv_points, wandb_points

pytestmark = pytest.mark.usefixtures("logged")
STEPS = list(range(1, 49))


class Remote(Logger):
    """Keeps the steps of `loss/train`. `fault` is called first, with each call's step."""

    name = "remote"
    version = 0
    fault = None
    received: ClassVar[list[int]] = []

    def __init__(self):
        super().__init__()
        self.connection = None

    @property
    def experiment(self):
        Remote.fault("experiment")
        self.connection = self.connection or sqlite3.connect(":memory:")  # which keeps to the thread that made it
        return self.connection

    def log_hyperparams(self, params):
        Remote.fault(None)

    def log_metrics(self, metrics, step=None):
        self.experiment.execute("select 1")
        Remote.fault(step)
        if "loss/train" in metrics:
            self.received.append(step)


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, module, *_):
        if module.progress.step == self.step:
            self.action(trainer)


@pytest.fixture
def fit(text, tmp_path, monkeypatch, capsys):
    """Trains with `Remote` beside TensorBoard, and returns the warnings."""
    monkeypatch.setattr(Remote, "received", [])
    monkeypatch.setattr(relay, "_RETRY_SECONDS", 0.01)

    def run(fault, *overrides, callbacks=()):
        monkeypatch.setattr(Remote, "fault", fault)
        remote = "+logger.remote._target_=tests.tracking.test_logger_failures.Remote"
        assert lm.fit(*arguments(tmp_path / "run", text, remote, *overrides), callbacks=callbacks)["test_ppl"] > 1
        screen = capsys.readouterr().err
        assert "Traceback" not in screen
        return [line for line in screen.splitlines() if line.startswith("warning: logger")]

    return run


def test_an_outage_gets_one_line_and_loses_no_point(fit, tmp_path):
    is_down = threading.Event()

    def fault(step):
        if is_down.is_set():
            raise ConnectionError("refused")

    outage = [AtStep(5, lambda _: is_down.set()), AtStep(40, lambda _: is_down.clear())]
    (line,) = fit(fault, callbacks=outage)
    assert "logger.remote failed (ConnectionError: refused); training goes on" in line
    assert sorted(Remote.received) == list(losses(tmp_path / "run")) == STEPS


def test_a_server_that_never_comes_back_costs_the_run_nothing(fit):
    is_down = threading.Event()

    def fault(step):
        if is_down.is_set():
            raise ConnectionError("refused")

    failed, missed = fit(fault, callbacks=[AtStep(30, lambda _: is_down.set())])
    assert "logger.remote failed" in failed and "has missed" in missed
    assert Remote.received[:24] == STEPS[:24]


def test_passing_failures_lose_nothing_and_keep_the_order(fit):
    calls = itertools.count()

    def fault(step):
        if step != "experiment" and next(calls) % 3 == 2:
            raise ConnectionError("503")

    assert len(fit(fault)) == 1
    assert Remote.received == STEPS


def test_a_slow_upload_to_wandb_does_not_refuse_the_next_run(fit, text, tmp_path, monkeypatch):
    from wandb.sdk.wandb_run import Run

    monkeypatch.setattr(relay, "_SILENT_SECONDS", 1)
    monkeypatch.setattr(relay, "_BRIEF_SECONDS", 1)
    released = threading.Event()
    finish = Run.finish
    with monkeypatch.context() as patch:
        patch.setattr(Run, "finish", lambda run, **options: released.wait() and finish(run, **options))
        fit(lambda step: None, "logger=wandb", "trainer.max_steps=1")
    try:
        lm.fit(*arguments(tmp_path / "next", text, "logger=wandb", "trainer.max_steps=2"))
    finally:
        released.set()
    ids = {(tmp_path / name / "wandb/run_id.txt").read_text() for name in ("run", "next")}
    assert len(ids) == 2 and list(wandb_points(tmp_path / "next")["loss/train"]) == [1, 2]


def test_a_call_that_always_fails_blocks_no_later_one(fit):
    def fault(step):
        if step is None or step == 7:
            raise ValueError("not this one")

    def wait_for_step_30(trainer):
        deadline = time.monotonic() + 60
        while len(Remote.received) < 29 and time.monotonic() < deadline:
            trainer.loggers[1].log_metrics({"other": 1.0}, 30)
            time.sleep(0.01)
        in_time.extend(Remote.received)

    in_time = []
    failed, missed = fit(fault, callbacks=[AtStep(30, wait_for_step_30)])
    assert sorted(in_time) == [step for step in STEPS[:30] if step != 7]
    assert "ValueError: not this one" in failed and "has missed" in missed


def test_a_logger_that_hangs_is_left_behind(fit, monkeypatch, tmp_path):
    monkeypatch.setattr(relay, "_SILENT_SECONDS", 0.5)
    monkeypatch.setattr(relay, "_BRIEF_SECONDS", 0.5)
    released = threading.Event()
    try:
        lines = fit(lambda step: step == 3 and released.wait(), "logger=csv")
        assert Remote.received == [1, 2]
    finally:
        released.set()
    assert any("logger.remote has not answered" in line for line in lines)
    assert "logger.remote has missed" in lines[-1]


def test_our_loggers_go_on_when_their_folders_have_been_deleted(fit, tmp_path):
    def delete(trainer):
        assert isinstance(trainer.logger, TensorBoardLogger)
        trainer.logger.log_graph(None)  # it waits for the calls before it
        for name in ("tensorboard", "csv"):
            (tmp_path / "run" / name).rename(tmp_path / name)
            shutil.rmtree(tmp_path / name, ignore_errors=True)

    fit(lambda step: None, "logger=[tensorboard,csv]", callbacks=[AtStep(10, delete)])
    assert set(STEPS[30:]) <= set(losses(tmp_path / "run"))
    assert set(STEPS[30:]) <= set(csv_points(tmp_path / "run")["loss/train"])


def test_a_run_starts_and_ends_while_mlflows_server_is_down(fit):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        uri = f"logger.mlflow.tracking_uri=http://127.0.0.1:{closed.getsockname()[1]}"
        failed, missed = fit(lambda step: None, "logger=mlflow", uri)
    assert "logger.mlflow failed" in failed and "logger.mlflow has missed" in missed
    assert Remote.received == STEPS

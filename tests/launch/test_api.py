"""`lm.fit` and `lm.compose`."""

import gc
import logging
import os
import signal
import threading
import warnings

import hydra
import pytest
import torch

import lm
from tests.saboteurs import Crash, Signal
from tests.support import arguments, assert_same_weights, checkpoint, results, train


def state_of_process():
    loggers = [logging.getLogger(name) for name in ("", "wordlm", "pytorch_lightning.utilities.rank_zero")]
    return {
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "warnings": list(warnings.filters),
        "logging": [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "threads": torch.get_num_threads(),
        "random": torch.get_rng_state().tolist(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "frozen": gc.get_freeze_count(),
    }


def test_fit_does_what_train_py_does_any_number_of_times_and_leaves_no_trace(text, tmp_path):
    overrides = ["model.dropout=0.3", "trainer.deterministic=true"]
    by_command = train(tmp_path / "command", text, *overrides)
    before = state_of_process()
    for folder in (tmp_path / "a", tmp_path / "b"):
        assert lm.fit(*arguments(folder, text, *overrides)) == results(folder)
        assert_same_weights(folder, by_command)
    assert state_of_process() == before


def test_fit_raises_errors_and_restores_the_process(text, tmp_path):
    before = state_of_process()
    with pytest.raises(lm.UserError, match=r"did you mean model\.dropout"):
        lm.fit(*arguments(tmp_path / "run", text, "model.dropuot=0.1"))
    assert not (tmp_path / "run").exists()
    with pytest.raises(RuntimeError, match="sabotage"):
        lm.fit(*arguments(tmp_path / "run", text), callbacks=[Crash(2)])
    assert results(tmp_path / "run")["status"] == "failed"
    assert state_of_process() == before


def test_ctrl_c_saves_a_checkpoint_and_raises_keyboard_interrupt(text, tmp_path):
    whole = train(tmp_path / "whole", text)
    cut = tmp_path / "cut"
    before = state_of_process()
    with pytest.raises(KeyboardInterrupt):
        lm.fit(*arguments(cut, text), callbacks=[Signal(signal.SIGINT, 5)])
    assert state_of_process() == before
    assert results(cut)["status"] == "interrupted"
    assert checkpoint(cut)["global_step"] == 6
    lm.fit(f"resume={cut}")
    assert_same_weights(whole, cut)


def test_fit_works_in_a_thread(text, tmp_path):
    thread = threading.Thread(target=lm.fit, args=arguments(tmp_path / "run", text, "trainer.max_steps=2"))
    thread.start()
    thread.join()
    assert results(tmp_path / "run")["status"] == "finished"


def test_compose_is_typed_and_leaves_the_callers_hydra_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        config = lm.compose("model=medium", "backend=cudnn")
        assert hydra.compose("mine").answer == 42
    assert (config.backend, config.model.hidden_size) == ("cudnn", 650)
    assert os.listdir(tmp_path) == ["mine.yaml"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.dropout=2", "is not valid"),
        ("trainer.devices=[]", "is not valid"),
        ("-m", "loop in Python to sweep"),
        (["seed=1"], "a string of its own"),
    ],
)
def test_compose_checks(override, words):
    with pytest.raises(lm.UserError, match=words):
        lm.compose(override)

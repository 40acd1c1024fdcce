"""A long job says what it is doing, also off a terminal."""

import re

from lm.system import progress
from tests.support import train, write_lines, zipf_lines


def test_a_short_task_says_nothing(capsys):
    with progress.task("Reading", 2) as task:
        task.update(2)
    assert capsys.readouterr().err == ""


def test_a_long_task_prints_a_line_now_and_then(capsys):
    now = 0.0
    with progress.task("Reading", 100) as task:
        task._time = lambda: task.start_t + now
        for now in range(1, 51):  # noqa: B007
            task.update()
    assert capsys.readouterr().err.splitlines() == ["Reading 5%, 01:35 left", "Reading 35%, 01:05 left"]


def test_a_task_does_not_pass_its_estimated_total():
    with progress.task("Reading", 100) as task:
        task.update(120)
        assert str(task).startswith("Reading 100%")


def test_every_stage_of_a_run_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress._Lines, "update", lambda task, count=1: task.display())
    monkeypatch.setattr("lm.data.spool._PIECE_BYTES", 100)
    text = write_lines(tmp_path / "text.txt", zipf_lines(333))
    train(tmp_path / "run", text, "trainer.max_steps=2", "trainer.enable_progress_bar=true")
    stages = re.findall(r"^([A-Za-z ]+) \d+%, \S+ left$", capsys.readouterr().err, re.MULTILINE)
    assert list(dict.fromkeys(stages)) == [
        "Reading the text",
        "Looking for copies",
        "Tokenising train",
        "Tokenising valid",
        "Tokenising test",
        "Validating",
        "Testing",
    ]

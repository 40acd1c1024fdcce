"""`snapshots=`, and the commands' `--snapshots`."""

import json
import shutil
import signal
from types import SimpleNamespace

import pytest

import lm
from lm.runs.model_folder import snapshots_of
from tests.support import arguments, assert_same_weights, output, refusal, saboteur, train, write_lines

# A step has 24 tokens, and an epoch 568. Rows lag and weights are averaged, which a snapshot must not disturb.
RECIPE = ["model=quick", "model.embedding_size=8", "model.sampled_words=6", "model.average=exponential"]
COUNTS = [50, 100, 200, 500, 1000]


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    return train(tmp_path_factory.mktemp("snapshots") / "run", text, *RECIPE, "snapshots=log")


def weights_by_count(run):
    return {count: (folder / "weights.safetensors").read_bytes() for count, folder in snapshots_of(run).items()}


def test_snapshots_change_nothing_and_survive_a_stop_and_a_crash(unbroken, text, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(SystemExit, match="143"):
        train(run, text, *RECIPE, "snapshots=log", *saboteur("Signal", number=signal.SIGTERM, step=5))
    assert list(snapshots_of(run)) == [50, 100]
    with pytest.raises(RuntimeError):
        train(run, None, f"resume={run}", "+callbacks.kill=null", *saboteur_named("crash", "Crash", step=22))
    assert list(snapshots_of(run)) == [50, 100, 200, 500]
    notes = write_lines(run / "snapshots/20261230/notes.txt", ["mine"])
    train(run, None, f"resume={run}", "+callbacks.crash=null")
    assert notes.exists()

    assert_same_weights(run, train(tmp_path / "without", text, *RECIPE))
    assert list(snapshots_of(run)) == COUNTS and weights_by_count(run) == weights_by_count(unbroken)


def saboteur_named(name, kind, **given):
    return [override.replace("callbacks.kill", f"callbacks.{name}") for override in saboteur(kind, **given)]


def test_a_snapshot_is_the_model_of_the_first_step_past_its_count(unbroken, text, tmp_path):
    short = train(tmp_path / "run", text, *RECIPE, "trainer.max_steps=5", "snapshots=[96,97,5e3]")
    assert weights_by_count(short)[97] == weights_by_count(unbroken)[100] != weights_by_count(short)[96]
    assert weights_by_count(short)[97] == (short / "model/weights.safetensors").read_bytes()
    assert "before its snapshot at 5,000" in (short / "train.log").read_text()


def test_each_command_gives_its_usual_output_for_each_snapshot(unbroken, tmp_path, capsys, monkeypatch):
    lines = write_lines(tmp_path / "lines.txt", ["the cat sees a dog", "a dog"])
    pairs = write_lines(tmp_path / "pairs.csv", ["good,bad", "the cat sees a dog,cat the a sees dog"])
    words = write_lines(tmp_path / "words.csv", ["snapshot,word", "x,the", "y,cat"])
    folders = snapshots_of(unbroken)
    for command, *given in [("evaluate",), ("evaluate", "--text", lines), ("score", lines), ("pairs", pairs)]:
        found = output(capsys, command, unbroken, *given, "--snapshots", "--json").splitlines()
        expected = [
            [("snapshot", count), *json.loads(line).items()]
            for count, folder in folders.items()
            for line in output(capsys, command, folder, *given, "--json").splitlines()
        ]
        assert [list(json.loads(line).items()) for line in found] == expected

    header, *rows = output(capsys, "score", unbroken, words, "--word-column", "word", "--snapshots").splitlines()
    assert header.startswith("snapshot\tinput_snapshot\tword\t") and rows[2].startswith("100\tx\tthe\t")
    header, *rows = output(capsys, "pairs", unbroken, pairs, "--snapshots").splitlines()
    assert header.split()[:2] == ["snapshot", "paradigm"] and rows[-1].split()[:2] == ["1000", "overall"]
    with lines.open() as given:
        monkeypatch.setattr("sys.stdin", given)
        rows = output(capsys, "score", unbroken, "--snapshots").splitlines()
    assert [row.split("\t")[:2] for row in rows[1::2]] == [[str(count), "a dog"] for count in COUNTS]
    assert lm.load(folders[1000]).perplexity() < lm.load(folders[50]).perplexity()


def test_what_cannot_be_done_is_refused(run, text, tmp_path, monkeypatch):
    assert "train with snapshots=log" in refusal("evaluate", run, "--snapshots")
    assert "counts of tokens" in refusal("train", *arguments(tmp_path / "run", text, "snapshots=[0]"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=200_000))
    assert "5 snapshots and the checkpoints need" in refusal(
        "train", *arguments(tmp_path / "run", text, "snapshots=log")
    )
    assert not (tmp_path / "run").exists()

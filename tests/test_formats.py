"""Runs saved by every release still open. The folders in formats/ are never regenerated."""

import shutil

import pytest

import lm
from lm.runs.compare import find_runs
from tests.support import ROOT, losses, results, train

RUNS = sorted((ROOT / "tests/formats").iterdir())


@pytest.mark.parametrize("saved", RUNS, ids=lambda path: path.name)
def test_a_saved_run_is_compared_scored_and_resumed(saved, text, tmp_path):
    run, before = shutil.copytree(saved, tmp_path / "run"), results(saved)
    assert find_runs([run])[0].figure("valid_ppl") == before["valid_ppl"]
    assert lm.load(run).perplexity(text / "test.txt") == pytest.approx(before["test_ppl"], rel=1e-5)
    train(run, None, f"resume={run}", f"data.path={text}", "trainer.max_steps=null")
    assert results(run)["curve"][0] == before["curve"][0] and results(run)["status"] == "finished"
    assert list(losses(run)) == list(range(before["steps"] + 1, results(run)["steps"] + 1)) != []

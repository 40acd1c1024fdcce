"""Runs saved by every release still open. The folders in formats/ are never regenerated."""

import shutil

import pytest

import lm
from lm.runs.compare import find_runs
from lm.training import LanguageModelModule
from tests.support import ROOT, losses, results, train

RUNS = sorted((ROOT / "tests/formats").iterdir())
# Each run stopped in mid-epoch. This is its last validation when resumed by the code that saved it.
LAST_VALID_PPL = {
    "1": 15.578681277698053,
    "2": 10.370184121122358,
    "3": 14.354866054945527,
    "4": 13.477008611227673,
    "4-pieces": 23.426854066609955,
}


@pytest.mark.parametrize("saved", RUNS, ids=lambda path: path.name)
def test_a_saved_run_is_compared_scored_and_resumed(saved, text, tmp_path):
    run = shutil.copytree(saved, tmp_path / "run")
    before = results(saved)
    assert find_runs([run])[0].figure("valid_ppl") == before["valid_ppl"]
    assert lm.load(run).perplexity(text / "test.txt") == pytest.approx(before["test_ppl"], rel=1e-5)

    train(run, None, f"resume={run}", f"data.path={text}", "trainer.max_steps=null")

    after = results(run)
    assert after["status"] == "finished"
    assert after["curve"][0] == before["curve"][0]
    assert after["curve"][-1]["valid_ppl"] == pytest.approx(LAST_VALID_PPL[saved.name], rel=1e-5)
    assert list(losses(run)) == list(range(before["steps"] + 1, after["steps"] + 1))


@pytest.mark.parametrize("saved", RUNS, ids=lambda path: path.name)
def test_a_saved_checkpoint_loads_as_a_module(saved, tmp_path):
    LanguageModelModule.load_from_checkpoint(saved / "checkpoints/last.ckpt").save_model(tmp_path / "model")
    for name in ("weights.safetensors", "vocab.txt"):
        assert (tmp_path / "model" / name).read_bytes() == (saved / "model" / name).read_bytes()


def test_naming_a_retuned_preset_again_keeps_the_saved_recipe_and_shape():
    resumed = lm.compose(f"resume={RUNS[0]}", "model=quick")
    assert resumed == lm.compose(f"resume={RUNS[0]}")
    assert (resumed.model.rotate, resumed.model.adversarial, resumed.trainer["precision"]) == (False, 0, "32-true")
    assert lm.compose(f"init_from={RUNS[0]}", "model=quick").model.hidden_size == 8

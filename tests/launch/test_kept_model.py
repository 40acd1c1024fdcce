"""Whatever stops and resumes a run, its model is the right one and results.json describes it."""

import shutil

import pytest

import lm
from tests.support import OVERFITTING, refusal, results, snapshot, train

# Validation is best at step 16 among the epochs' ends, and better still at step 14.
RECIPE = [*OVERFITTING, "trainer.limit_train_batches=4", "model.epochs=8", "logger=csv"]


def saved_weights(run):
    return (run / "model/weights.safetensors").read_bytes()


def assert_describes_its_model(run, text, scratch):
    """Validates the saved weights again, by a run that does not move them."""
    again = train(scratch, text, *RECIPE, f"init_from={run}", "model.lr=0", "trainer.max_steps=1")
    for key in ("valid_ppl", "test_ppl"):
        assert results(run)[key] == pytest.approx(results(again)[key], rel=1e-6)


@pytest.fixture(scope="module")
def whole(text, tmp_path_factory):
    run = train(tmp_path_factory.mktemp("whole") / "run", text, *RECIPE)
    assert results(run)["valid_ppl"] < 0.95 * results(run)["curve"][-1]["valid_ppl"], "it must overfit"
    return run


@pytest.mark.parametrize("checkpointing", ["true", "false"])
@pytest.mark.parametrize("stop", [6, 14])
def test_a_stop_does_not_change_which_weights_are_best(stop, checkpointing, whole, text, tmp_path):
    run = train(tmp_path / "run", text, *RECIPE, f"trainer.max_steps={stop}")
    assert_describes_its_model(run, text, tmp_path / "again")
    assert (results(run)["valid_ppl"] < results(whole)["valid_ppl"]) == (stop == 14)
    train(run, None, f"resume={run}", "trainer.max_steps=null", f"trainer.enable_checkpointing={checkpointing}")
    assert saved_weights(run) == saved_weights(whole)
    assert results(run)["valid_ppl"] == results(whole)["valid_ppl"]
    assert results(run)["test_ppl"] == lm.load(run).perplexity()


def test_a_stop_before_the_first_validation_does_not_either(text, tmp_path):
    rarely = [*RECIPE, "trainer.check_val_every_n_epoch=8"]
    run = train(tmp_path / "run", text, *rarely, "trainer.max_steps=14")
    at_stop = results(run)["valid_ppl"]
    train(run, None, f"resume={run}", "trainer.max_steps=null")
    assert at_stop < results(run)["valid_ppl"]
    assert saved_weights(run) == saved_weights(train(tmp_path / "whole", text, *rarely))


def test_the_best_weights_are_kept_without_checkpoints(whole, text, tmp_path):
    run = train(tmp_path / "run", text, *RECIPE, "trainer.enable_checkpointing=false")
    assert saved_weights(run) == saved_weights(whole)
    assert not (run / "checkpoints").exists()


@pytest.mark.parametrize("name", ["best.ckpt", "last.ckpt"])
@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_a_lost_checkpoint_is_noticed_before_anything_is_written(harm, name, whole, tmp_path):
    run = shutil.copytree(whole, tmp_path / "run")
    path = run / "checkpoints" / name
    if harm == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:999])
    before = snapshot(run)
    assert f"{name} is {harm}" in refusal("train", f"resume={run}", "trainer.max_epochs=9")
    assert snapshot(run) == before


def test_a_run_that_stopped_early_trains_on_only_with_more_patience(text, tmp_path):
    run = train(tmp_path / "run", text, *RECIPE, "model.keep=last", "callbacks.early_stopping.patience=1")
    steps = results(run)["steps"]
    weights = saved_weights(run)
    train(run, None, f"resume={run}")
    train(run, None, f"resume={run}", "callbacks=default")
    assert (results(run)["steps"], saved_weights(run)) == (steps, weights)
    train(run, None, f"resume={run}", "callbacks.early_stopping.patience=2")
    assert results(run)["steps"] == steps + 4


def test_a_shorter_run_cannot_replace_a_model_that_was_trained_without_checkpoints(text, tmp_path):
    run = train(tmp_path / "run", text, *RECIPE, "trainer.max_steps=6")
    train(run, None, f"resume={run}", "trainer.max_steps=null", "trainer.enable_checkpointing=false")
    before = snapshot(run)
    assert "reached step 32 without checkpoints" in refusal("train", f"resume={run}", "trainer.max_steps=7")
    assert "try it in a new run" in refusal("train", f"resume={run}", "trainer.fast_dev_run=true")
    assert snapshot(run) == before

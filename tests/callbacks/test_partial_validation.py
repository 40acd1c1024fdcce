"""A long epoch is validated on a part of the text meanwhile."""

import time

import pytest

import lm
from lm.callbacks import partial_validation
from tests.support import OVERFITTING, arguments, assert_same_weights, curve, events, results, train

pytestmark = pytest.mark.usefixtures("logged")
OFTEN = "callbacks.partial_validation.every_n_tokens=240"
PART = "perplexity/valid_part"


@pytest.mark.parametrize(
    "overrides",
    [["model.sampled_words=8", "model.weight_decay=0.1"], ["model.average=exponential"], ["data.context=line"]],
    ids=["lagging rows", "an average", "lines"],
)
def test_it_draws_a_curve_and_changes_nothing_in_the_run(overrides, text, tmp_path):
    recipe = [*OVERFITTING, "model.dropout=0.2", "model.epochs=1", *overrides]
    watched = train(tmp_path / "watched", text, *recipe, OFTEN)
    plain = train(tmp_path / "plain", text, *recipe, "callbacks.partial_validation=null")
    assert_same_weights(watched, plain)
    assert len(curve(watched, PART)) == results(watched)["curve"][-1]["tokens"] // 240 == 2
    assert len(results(watched)["curve"]) == len(curve(watched, "perplexity/valid")) == 1
    assert "on a part of validation" in (watched / "train.log").read_text()


def test_its_figure_is_that_of_a_validation_of_as_many_windows(text, tmp_path, monkeypatch):
    monkeypatch.setattr("lm.training.loaders._VALIDATION_STEPS", 20)
    run = train(tmp_path, text, "model.dropout=0.5", OFTEN, "trainer.max_steps=10", "trainer.limit_val_batches=5")
    assert results(run)["valid_tokens"] == 200 < results(run)["measures"]["valid"]["tokens"]
    assert curve(run, PART) == [(10, pytest.approx(results(run)["valid_ppl"]))]


def test_a_resumed_run_has_each_point_once(text, tmp_path):
    run = train(tmp_path, text, OFTEN, "trainer.max_steps=15")
    train(None, None, f"resume={run}", "trainer.max_steps=31")
    assert [step for step, _ in curve(run, PART)] == [10, 20, 31]


@pytest.mark.parametrize("given", [[], [OFTEN, "trainer.val_check_interval=7"], [OFTEN, "trainer.limit_val_batches=0"]])
def test_it_is_left_out_of_a_short_epoch_and_where_the_user_chooses_the_validations(given, text, tmp_path):
    run = train(tmp_path, text, "trainer.max_steps=11", *given)
    assert PART not in events(run).Tags()["scalars"]


def test_its_time_is_no_part_of_the_throughput(text, tmp_path, monkeypatch):
    hours = []
    true_clock, true_total = time.perf_counter, partial_validation.total_of
    monkeypatch.setattr(time, "perf_counter", lambda: true_clock() + 3600 * len(hours))
    monkeypatch.setattr(partial_validation, "total_of", lambda *given: hours.append(1) or true_total(*given))
    found = lm.fit(*arguments(tmp_path, text, OFTEN, "trainer.max_steps=15"))
    assert hours and found["words_per_sec"] > 1

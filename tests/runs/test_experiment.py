"""The digest of an experiment, over every field of the settings."""

import dataclasses
import functools

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import lm
from lm.runs import experiment
from lm.runs.settings import flatten, preset, set_key, with_defaults
from lm.settings.arguments import options_of
from lm.settings.keys import declared_keys
from lm.system.fields import Facts, Role
from lm.training import Config
from lm.training.trainer_options import PassedOn
from tests.support import ROOT

KEYS = declared_keys() | {f"trainer.{each.name}": each.metadata[Facts] for each in dataclasses.fields(PassedOn)}
RESULTS = {
    "status": "running",
    "token_hashes": {"train": "a", "valid": "b", "test": "c"},
    "vocabulary_hash": "d",
    "valid_tokens": 5,
}
VALUES = st.one_of(st.booleans(), st.integers(1, 99), st.floats(0.01, 0.99), st.text("abc", min_size=1))
IS_A_SECTION = ("model.layer_args", "model.head_args", "model.optimizer_args", "extra", "callbacks", "logger")


@functools.cache
def settings_on_a_gpu():
    """TF32 is used only there."""
    return flatten(with_defaults({"backend": "fused", "trainer": {"accelerator": "cuda"}}))


def digest_with(changes, results=RESULTS):
    nested = {}
    for key, value in (settings_on_a_gpu() | changes).items():
        set_key(nested, key, value)
    return experiment.record(experiment.comparable(nested), results)["experiment"]


@pytest.mark.parametrize("key", sorted(KEYS))
@settings(max_examples=4)
@given(st.lists(VALUES, min_size=2, max_size=2, unique=True))
def test_a_key_changes_the_experiment_if_and_only_if_it_is_learnt_from(key, values):
    if isinstance(settings_on_a_gpu().get(key), bool):
        values = [True, False]
    elif key in ("trainer.max_epochs", "trainer.max_steps"):
        values = [3, 4]
    elif key == "trainer.accelerator":
        values = ["cpu", "cuda"]
    name = f"{key}.own" if key in IS_A_SECTION else key
    without_tf32 = {"tf32": False} if key == "trainer.accelerator" else {}
    first, second = (digest_with(without_tf32 | {name: value}) for value in values)
    assert (first != second) == (KEYS[key].role == Role.LEARNT)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"model.epochs": 3}, {"trainer.max_epochs": 3}),
        ({"model.embedding_size": None}, {"model.embedding_size": 200}),
        ({"model.dropout": 0.5}, {f"model.{place}_dropout": 0.5 for place in ("input", "hidden", "output")}),
        ({"trainer.limit_train_batches": 1.0}, {"trainer.limit_train_batches": None}),
        ({"trainer.max_steps": -1}, {"trainer.max_steps": None}),
        ({"trainer.accelerator": "cpu", "tf32": True}, {"trainer.accelerator": "cpu", "tf32": False}),
    ],
    ids=str,
)
def test_settings_that_mean_the_same_are_one_experiment(first, second):
    assert digest_with(first) == digest_with(second)


def test_the_tokens_count_and_one_window_is_not_the_whole_epoch():
    other_text = RESULTS | {"token_hashes": RESULTS["token_hashes"] | {"train": "e"}}
    digests = [digest_with({}), digest_with({}, other_text), digest_with({"trainer.limit_train_batches": 1})]
    assert len(set(digests)) == 3


def test_every_key_that_the_first_release_lacked_has_its_former_value():
    """Otherwise adding it would change the digest of every recipe."""
    first = flatten(yaml.safe_load((ROOT / "tests/formats/1/config.yaml").read_text()))
    today = experiment.comparable(Config.from_settings({"backend": "fused", "callbacks": {}}).as_settings())
    assert set(today) - set(first) - set(experiment.FORMER_VALUES) == set()


def test_a_new_key_leaves_the_digest_alone_while_it_has_its_former_value(monkeypatch):
    before = digest_with({})
    monkeypatch.setitem(experiment.FORMER_VALUES, "model.loss_scale", 1.0)
    assert before == digest_with({"model.loss_scale": 1.0}) != digest_with({"model.loss_scale": 2.0})


@pytest.mark.parametrize("name", sorted(set(options_of("model")) - {"auto"}))
def test_a_preset_is_read_as_hydra_composes_it(name):
    assert preset(name) == lm.compose(f"model={name}").as_settings()["model"]

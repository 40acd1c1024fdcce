"""`model=auto`, the default, which fits `quick` to a small or a large text."""

import dataclasses
import re

import pytest

import lm
from lm.launch.budget import scaling
from lm.runs.migrations.settings import sweep_record
from lm.runs.settings import saved_settings
from tests.support import train


@pytest.fixture
def own(text):
    return ["data=text", f"data.path={text}", "model.batch_size=4", "trainer.accelerator=cpu"]


def test_penn_treebank_gets_quick():
    assert lm.compose() == lm.compose("model=quick")
    assert lm.compose("model.epochs=9") == lm.compose("model=quick", "model.epochs=9")


def test_only_a_text_well_below_penn_treebanks_size_is_small():
    assert [scaling.is_small(tokens) for tokens in (2_000, 300_000, 900_000, 10**8)] == [True, True, False, False]


def test_a_small_text_gets_more_epochs_and_dropout_and_the_printed_overrides_give_the_same(own, capsys):
    chosen = lm.compose(*own)
    (printed,) = re.findall(r"the recipe is: (.*)", capsys.readouterr().err)
    assert chosen == lm.compose(*own, *printed.split())
    quick = lm.compose(*own, "model=quick").model
    assert (quick.epochs, quick.dropout) == (4, 0.03)
    assert chosen.model.epochs > quick.epochs and chosen.model.dropout > quick.dropout


def test_a_larger_text_gets_a_wider_model_and_fewer_epochs():
    sizes = [929_589, 2_088_628, 17_000_000, 100_000_000]
    assert [scaling.default_width(tokens) for tokens in sizes] == [256, 288, 384, 480]
    assert [scaling.default_epochs(tokens) for tokens in sizes] == [4, 4, 2, 1]


@pytest.mark.usefixtures("large_text")
def test_a_large_text_gets_its_own_recipe_and_the_printed_overrides_give_the_same(capsys):
    chosen = lm.compose()
    (printed,) = re.findall(r"the recipe is: (.*)", capsys.readouterr().err)
    assert printed.replace("model.", "") == (
        "model=quick hidden_size=384 embedding_size=224 epochs=2 batch_size=64 sampled_words=2000 "
        "lr=0.0068 weight_decay=0.041 dropout=0.0 adversarial=0.0"
    )
    assert chosen == lm.compose(*printed.split())
    assert lm.compose("model=quick").model.hidden_size == 256


@pytest.mark.usefixtures("large_text")
def test_the_trials_of_an_earlier_releases_sweep_keep_quick_on_a_large_text():
    upgraded = sweep_record({"format_version": 2, "overrides": ["seed=2"]})
    assert lm.compose(*upgraded["overrides"]).model == lm.compose("model=quick").model


@pytest.mark.usefixtures("large_text")
def test_on_a_large_text_the_rate_and_the_decay_follow_the_keys_that_are_given():
    usual = lm.compose().model
    wide = lm.compose("model.hidden_size=768").model
    assert wide.hidden_size == 768 and wide.embedding_size > usual.embedding_size and wide.lr < usual.lr
    assert lm.compose("model.epochs=1").model.weight_decay > usual.weight_decay
    assert lm.compose("model.batch_size=32").model.weight_decay == pytest.approx(usual.weight_decay / 2, rel=0.05)


def test_keys_that_the_user_gave_stay_even_at_quicks_values(own):
    chosen = lm.compose(*own, "model.epochs=4", "model.dropout=0.03").model
    assert (chosen.epochs, chosen.dropout) == (4, 0.03) and chosen.weight_drop > 0


def test_another_architecture_keeps_quicks_training(own):
    assert lm.compose(*own, "model.layer=attention") == lm.compose(*own, "model.layer=attention", "model=quick")


def test_the_choice_is_saved_and_kept_on_resuming(own, tmp_path):
    run = tmp_path / "run"
    train(run, None, *own, f"hydra.run.dir={run}", "callbacks=minimal", "trainer.max_steps=1")
    train(run, None, f"resume={run}", "model=auto", "trainer.max_steps=2")
    assert saved_settings(run)["model"].items() <= dataclasses.asdict(lm.compose(*own).model).items()


def test_a_preset_with_a_pointer_cannot_go_on_from_a_model_without_one(run):
    with pytest.raises(lm.UserError, match=r"init_from has model\.head=softmax"):
        lm.compose("model=pointer", f"init_from={run}")


def test_a_tiny_text_gets_half_the_batch_unless_one_is_given(text):
    own = ["data=text", f"data.path={text}"]
    assert [lm.compose(*own, *given).model.batch_size for given in ([], ["model.batch_size=32"])] == [16, 32]

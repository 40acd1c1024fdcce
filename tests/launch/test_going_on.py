"""A run that starts from a model: what that model has seen, and whether training has improved on it."""

import importlib
import shutil
import sys

import pytest

import lm
from tests.support import (
    OVERFITTING,
    ROOT,
    arguments,
    compare,
    curve,
    random_model,
    refusal,
    results,
    train,
    write_lines,
    zipf_lines,
)

LINES = zipf_lines(600)
SHORT = ["trainer.max_steps=1", "model.num_layers=1"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return train(folder / "run", write_lines(folder / "text.txt", LINES), *SHORT)


def trained_share(base, run, split):
    """The share of a run's held-out tokens that stand in lines which the base has trained on."""

    def lines(ids):
        return " ".join(map(str, ["", *ids, ""])).split(" 0 ")

    seen = {line.strip() for line in lines(lm.load(base).corpus.ids("train"))}
    held_out = lines(lm.load(run).corpus.ids(split))
    return sum(len(line) for line in held_out if line.strip() in seen) / sum(map(len, held_out))


@pytest.mark.parametrize("grows", ["false", "true"])
def test_what_the_first_model_has_trained_on_is_also_in_train(grows, base, tmp_path, capsys):
    text = write_lines(tmp_path / "part.txt", LINES[:250] + zipf_lines(100, seed=1))
    run = train(tmp_path / "run", text, *SHORT, f"init_from={base}", f"data.grow_vocab={grows}")
    overlap = results(run)["overlap"]
    assert f"also in train {overlap['valid']:.2%}\n" in capsys.readouterr().err
    assert min(overlap.values()) > 0.1
    if grows == "false":
        assert overlap == pytest.approx({split: trained_share(base, run, split) for split in overlap}, abs=0.1)
    resumed = results(train(run, None, f"resume={run}", "trainer.max_steps=2"))
    assert resumed["overlap"] == overlap and resumed["changed_on_resuming"] == []
    assert f"{overlap['test']:.0%} of test" in compare(capsys, run, base)


def test_so_is_what_the_model_before_that_has_trained_on(base, tmp_path):
    other = write_lines(tmp_path / "other.txt", zipf_lines(200, seed=2))
    between = train(tmp_path / "between", other, *SHORT, f"init_from={base}")
    assert max(results(between)["overlap"].values()) < 0.05
    part = write_lines(tmp_path / "part.txt", LINES[:250])
    overlap = lm.training.TextDataModule(
        lm.compose(*arguments("x", part, *SHORT, f"init_from={between}"))
    ).corpus.overlap
    assert min(overlap.values()) > 0.1


def test_no_overlap_is_claimed_if_the_first_models_text_is_gone(tmp_path, capsys):
    gone = write_lines(tmp_path / "gone.txt", zipf_lines(200, seed=3))
    first = train(tmp_path / "first", gone, *SHORT)
    gone.unlink()
    capsys.readouterr()
    run = train(
        tmp_path / "run", write_lines(tmp_path / "part.txt", zipf_lines(90, seed=3)), *SHORT, f"init_from={first}"
    )
    screen = capsys.readouterr().err
    assert "also in train unknown" in screen and "also in train 0" not in screen
    train(run, None, f"resume={run}", "trainer.max_steps=2")
    assert results(run)["overlap"] == {"valid": None, "test": None}


def test_a_model_outside_its_run_may_have_learnt_more_than_its_text(base, tmp_path):
    alone = shutil.copytree(base / "model", tmp_path / "alone")
    part = write_lines(tmp_path / "part.txt", LINES[:250])
    corpus = lm.training.TextDataModule(lm.compose(*arguments("x", part, *SHORT, f"init_from={alone}"))).corpus
    assert corpus.summary()[1].endswith("% or more")


@pytest.mark.usefixtures("logged")
@pytest.mark.parametrize("checkpoints", ["true", "false"])
def test_the_first_weights_are_validated_and_kept_if_none_are_better(checkpoints, run, text, tmp_path, capsys):
    recipe = [*OVERFITTING, "model.embedding_size=12", "model.lr=0.3", "model.epochs=1"]
    worse = train(tmp_path / "run", text, *recipe, f"init_from={run}", f"trainer.enable_checkpointing={checkpoints}")
    if checkpoints == "true":
        train(worse, None, f"resume={worse}", "model.epochs=2")
    first, *later = (point["valid_ppl"] for point in results(worse)["curve"])
    assert first == pytest.approx(results(run)["valid_ppl"]) and min(later) > first
    assert results(worse)["valid_ppl"] == first and results(worse)["kept_first_weights"]
    assert curve(worse, "perplexity/valid")[0] == (0, pytest.approx(first))
    assert (worse / "model/weights.safetensors").read_bytes() == (run / "model/weights.safetensors").read_bytes()
    screen = capsys.readouterr().err
    assert f"Before training: valid {first:.5g}" in screen and "No validation was better" in screen


def test_a_preset_goes_on_from_the_run_that_it_has_made_however_that_was_sized(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = "layer: [tests.own_parts.Stateless, attention, attention]"
    write_lines(tmp_path / "conf/model/lab.yaml", ["defaults: [quick, _self_]", "name: lab", layers])
    shared = ["data=text", f"data.path={text}", "model=lab", "model.batch_size=4", "model.bptt=6"]
    lm.fit(*shared, "model.parameters=5000", "trainer.max_steps=1", "hydra.run.dir=base", "trainer.logger=false")
    width = lm.load("base", imports=["tests.own_parts"]).network.architecture.embedding_size
    assert lm.compose(*shared, "init_from=base").model.embedding_size == width

    shutil.copytree("base/model", "alone")
    assert "drop model=lab, which has that shape" in refusal("train", *shared, "init_from=alone")
    write_lines(tmp_path / "conf/model/sized.yaml", ["defaults: [lab, _self_]", "name: sized", "parameters: 5000"])
    assert lm.compose(*shared, "model=sized", "init_from=alone").model.num_layers == 3


def test_a_model_outside_its_run_notices_that_its_layer_has_changed(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = (ROOT / "tests/own_parts.py").read_text()
    write_lines(tmp_path / "lent_parts.py", [source])
    layer = "model.layer=lent_parts.Stateless"
    random_model(tmp_path / "alone", text, layer)

    def edit(old, new):
        del sys.modules["lent_parts"]
        write_lines(tmp_path / "lent_parts.py", [source.replace(old, new)])
        importlib.import_module("lent_parts")

    monkeypatch.syspath_prepend(tmp_path)
    edit("class Peeks(", "# A comment.\nclass Peeks(")
    lm.load("alone", imports=["lent_parts"])
    edit("self.output(self.mix(x)), state", "-self.output(self.mix(x)), state")
    assert "Stateless has changed since" in refusal("generate", "alone", "--import", "lent_parts")
    assert "Stateless has changed since" in refusal("train", "init_from=alone", layer)
    lm.load("alone", imports=["lent_parts"], allow_changes=True)

"""Everything that wordlm does, on each kind of layer and head."""

import itertools
import json
import math
import random
import shutil

import numpy as np
import onnxruntime
import pytest
import torch

import lm
from lm.model import parts
from lm.tracking.ranking import find_runs
from lm.training import LanguageModelModule
from tests.support import (
    arguments,
    assert_same_weights,
    compare,
    curve,
    events,
    losses,
    output,
    refusal,
    results,
    sentences,
    train,
    write_lines,
)

OWN = "tests.own_parts"
QUICK = ["model=quick", "model.embedding_size=12", "model.dropout=0.1", "model.warmup_steps=0", "model.keep=last"]
ATTENTION = ["model.layer_args.window=9", "model.layer_args.heads=2"]
SHAPES = {
    "transformer": ["model=transformer", *ATTENTION, "model.sampled_words=9"],
    "pointer": ["model.head=pointer", "model.head_args.window=9", "model.sampled_words=9"],
    "hybrid": ["model.layer=[recurrent,attention]", *ATTENTION, "model.conv=3", "model.mlp=1", "model.weight_drop=0.1"],
    "own": [f"model.layer={OWN}.RunningMean", "model.layer_args.rate=0.2", f"model.head={OWN}.Recent"],
}
LINES = ["the cat sees a dog", "", "the fish likes a gnu today", " ".join(sentences(30))]


def named_again(name):
    return [override for override in SHAPES[name] if OWN in override]


@pytest.fixture(scope="module")
def runs(text, tmp_path_factory):
    class Runs(dict):
        def __missing__(self, name):
            self[name] = train(tmp_path_factory.mktemp(name) / "run", text, *QUICK, *SHAPES[name])
            return self[name]

    return Runs()


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.usefixtures("logged")
def test_a_resumed_run_equals_an_unbroken_one_that_was_not_replayed(name, runs, text, tmp_path):
    cut = train(tmp_path / "cut", text, *QUICK, *SHAPES[name], "trainer.max_steps=29", "cuda_graph=false")
    train(cut, None, f"resume={cut}", "trainer.max_steps=null", *named_again(name))
    assert_same_weights(runs[name], cut)
    assert losses(cut) == losses(runs[name])
    assert results(cut)["train_ppl"] < 14


@pytest.mark.parametrize("name", SHAPES)
def test_steps_scores_and_perplexity_agree_and_sum_to_one(name, runs):
    model = lm.load(runs[name], imports=[OWN])
    assert model.perplexity() == pytest.approx(results(runs[name])["test_ppl"], rel=1e-6)
    for line, score in zip(LINES, model.score(LINES * 20, spell=False), strict=False):
        log_probs, state = model.start(3)
        stepped = []
        for word in [*model.ids(line), 0]:
            assert log_probs.exp().sum(1).tolist() == pytest.approx([1] * 3, abs=1e-5)
            stepped.append((-log_probs[0, word].item(), torch.special.entr(log_probs[0].exp()).sum().item()))
            log_probs, state = model.step([3, word, 4], state[[1, 0, 0]])
            log_probs, state = log_probs[[1, 0, 2]], state[[1, 0, 2]]
        scored = [(word.surprisal * math.log(2), word.entropy * math.log(2)) for word in score.words]
        np.testing.assert_allclose(scored, stepped, atol=1e-4)
        assert model.score(line, spell=False).logprob == pytest.approx(score.logprob, rel=1e-5)
    with pytest.raises(lm.UserError, match="has no rows"):
        state[[7]]
    whole = model.score("the cat sees a dog").words
    assert model.score("a dog", context="the cat sees").words[1].surprisal == pytest.approx(whole[4].surprisal, 1e-4)
    assert -math.log2(model.next_word_probabilities("the cat")["sees"]) == pytest.approx(whole[2].surprisal, 1e-4)
    assert [len(layer) for layer in model.hidden_states("the cat")] == [2] * model.description.architecture.num_layers


@pytest.mark.parametrize("name", SHAPES)
def test_random_words_cannot_be_predicted(name, tmp_path):
    generator = random.Random(0)
    for split in ("train", "valid", "test"):  # one line, so that <eos> plays no part
        write_lines(tmp_path / "text" / f"{split}.txt", [" ".join(generator.choices("abcdefghij", k=3000))])
    larger = ["model.batch_size=16", "model.bptt=8", "model.sampled_words=0", "model.lr=0.01"]
    run = train(tmp_path / "run", tmp_path / "text", *QUICK, *SHAPES[name], *larger)
    assert 9.9 < results(run)["test_ppl"] < 10.5


@pytest.mark.parametrize("name", ["pointer", "own"])
def test_the_commands_and_the_methods_of_evaluation_work(name, runs, tmp_path, capsys):
    run = [runs[name], "--import", OWN]
    found = json.loads(output(capsys, "evaluate", *run, "--split", "valid", "--cache", "--dynamic", "--json"))
    assert found["cache_ppl"] <= found["static_ppl"] * 1.0001 and found["dynamic_ppl"] < found["static_ppl"] * 1.05
    pairs = write_lines(tmp_path / "pairs.tsv", ["good\tbad", "the cat sees a dog\tcat the a sees dog"])
    assert json.loads(output(capsys, "pairs", *run, pairs, "--json"))["correct"] == 1
    assert len(output(capsys, "generate", *run, "--words", 30, "--seed", 0).split()) > 15


@pytest.mark.parametrize("name", ["hybrid", "pointer", "own"])
@pytest.mark.slow
def test_the_export_steps_as_the_model_does(name, runs, tmp_path):
    model = lm.load(runs[name], imports=[OWN])
    model.export_onnx(tmp_path / "step.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    given = {port.name: np.zeros((2, port.shape[1]), types[port.type]) for port in session.get_inputs()[1:]}
    expected, state = model.start(2)
    for words, following in itertools.pairwise(
        [np.zeros(2, np.int64), *np.random.default_rng(0).integers(19, size=(14, 2))]
    ):
        log_probs, *next_state = session.run(None, {"token": words, **given})
        np.testing.assert_allclose(log_probs, expected, atol=1e-4)
        given = dict(zip(given, next_state, strict=True))
        expected, state = model.step(following, state)


@pytest.mark.slow
def test_sherpas_offline_graph_takes_any_state(runs, tmp_path):
    model = lm.load(runs["own"], imports=[OWN])
    model.export_onnx(tmp_path / "lines.onnx", "sherpa-offline")
    given = {"x": np.array([model.ids(LINES[0])]), "x_lens": np.array([5])}
    (loss,) = onnxruntime.InferenceSession(tmp_path / "lines.onnx").run(None, given)
    assert -loss[0] == pytest.approx(model.score(LINES[0]).logprob, rel=1e-4)


def test_sherpas_online_graph_is_refused(runs, tmp_path):
    words = ["export", runs["pointer"], "--format", "sherpa-online", "--onnx", tmp_path / "x.onnx"]
    assert "use --format sherpa-offline" in refusal(*words)


@pytest.mark.usefixtures("logged")
def test_a_hybrid_trains_one_model_on_every_backend_and_logs_each_blocks_norm(runs, text, tmp_path):
    short = [*QUICK, *SHAPES["hybrid"], "trainer.precision=32-true", "trainer.max_steps=20"]
    fused, *others = (
        train(tmp_path / each, text, *short, f"backend={each}") for each in ("fused", "cudnn", "unrolled")
    )
    for run in others:
        assert losses(run) == pytest.approx(losses(fused), rel=1e-4)
    tags = [tag for tag in events(fused).Tags()["scalars"] if tag.startswith("grad_norm/")]
    norms = {tag.removeprefix("grad_norm/"): curve(fused, tag)[-1][1] for tag in tags}
    total, _ = norms.pop("total"), norms.pop("clipped_fraction")
    assert {"block_0", "block_1"} < set(norms) and math.hypot(*norms.values()) == pytest.approx(total, rel=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("logged")
def test_two_processes_equal_one_and_resume_exactly(text, tmp_path):
    shape = [f"model.layer=[attention,{OWN}.RunningMean]", "model.layer_args.rate=0", "model.head=pointer"]
    recipe = [*QUICK, *shape, "trainer.precision=32-true", "threads=1", "model.epochs=1"]
    alone = train(tmp_path / "alone", text, *recipe)
    whole = train(tmp_path / "whole", text, *recipe, "trainer.devices=2")
    assert losses(whole) == pytest.approx(losses(alone), rel=1e-4)
    cut = train(tmp_path / "cut", text, *recipe, "trainer.devices=2", "trainer.max_steps=9")
    assert_same_weights(whole, train(cut, None, f"resume={cut}", shape[0], "trainer.max_steps=null"))


def test_a_folder_cannot_make_wordlm_import_a_part(runs, text, tmp_path, monkeypatch):
    run = shutil.copytree(runs["own"], tmp_path / "run")
    monkeypatch.setattr(parts, "import_class", lambda *_: pytest.fail("it was imported"))
    assert f"--import {OWN}" in refusal("score", run, "--import", "tests")
    again = f"give model.layer={OWN}.RunningMean model.head={OWN}.Recent again"
    assert again in refusal("train", f"resume={run}")
    assert again in refusal("train", f"init_from={run}", "data=text", f"data.path={text}")


@pytest.mark.parametrize("name", ["pointer", "own"])
def test_init_from_takes_any_shape_and_grows_its_vocabulary(name, runs, tmp_path):
    other = write_lines(tmp_path / "other.txt", [f"{line} novel" for line in sentences(300, seed=5)])
    given = ["data=text", f"data.path={other}", f"init_from={runs[name]}", "data.grow_vocab=true", *named_again(name)]
    train(None, None, *given, f"hydra.run.dir={tmp_path / 'run'}", "model.lr=0", "trainer.max_steps=1")
    old, new = (lm.load(run, imports=[OWN]).next_word_probabilities() for run in (runs[name], tmp_path / "run"))
    assert new["the"] / new["a"] == pytest.approx(old["the"] / old["a"], rel=1e-4) and 0 < new["novel"] < new["<unk>"]


def test_a_presets_keys_that_a_head_cannot_honour_are_dropped_aloud(capsys):
    found = lm.compose(f"model.head={OWN}.Plain").model
    assert (found.sampled_words, found.adversarial, found.tied, found.unigram_bias) == (0, 0, False, False)
    assert "The preset's model.sampled_words=1000 is dropped" in capsys.readouterr().err
    assert lm.compose("model=transformer", f"model.layer={OWN}.Stateless").model.layer_args == {}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (f"model.head={OWN}.Plain model.sampled_words=9", "model.sampled_words=9 cannot be honoured"),
        (f"model.head={OWN}.Recent model.tied=false", "needs the `embedding`"),
        (f"model.layer={OWN}.Peeks", "sees later words"),
        (f"model.layer={OWN}.BareState", "gave a Tensor as the state"),
        ("model.layer=torch.nn.LayerNorm", "has no initial_state"),
        ("model.layer=nowhere.Layer", "put nowhere.py in the current folder"),
        ("model.layer=atention", "one of recurrent, attention"),
        ("model.layer=attention model.layer_args.haeds=2", "attention takes heads, window"),
        ("model.layer=attention model.layer_args.window=0", "model.layer_args.window=0 is not valid"),
        ("model.layer=attention model.block=plain", "holds only recurrent layers"),
        ("model.layer=[attention,recurrent] model.num_layers=1", "raise model.num_layers"),
        ("model.layer=attention model.layer_args.window=1000000000", "is free; lower model.layer_args.window"),
        ("model.head=pointer model.head_args.window=1000000000", "is free; lower model.head_args.window"),
        ("model.head_args.window=3", "softmax takes temperature"),
        ("model.parameters=1M", "chooses model.hidden_size; drop one"),
        ("extra.rate=1", "+extra.NAME=1"),
        ("model.parameters=many", "such as 2.5M"),
        (f"module={OWN}.Plain", "no subclass of LanguageModelModule called Plain"),
    ],
)
def test_what_cannot_be_built_is_refused_before_the_folder_is_made(overrides, words, text, tmp_path):
    assert words in refusal("train", *arguments(tmp_path / "run", text, *overrides.split()))
    assert not (tmp_path / "run").exists()


def test_the_memory_check_measures_what_a_head_keeps(text, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr("lm.launch.memory_check.memory.require", lambda needed, *_: asked.append(needed))
    train(
        tmp_path / "run",
        text,
        "model.head=pointer",
        "model.head_args.window=50000",
        "model.head_args.key_size=1",
        "trainer.max_steps=1",
        "trainer.limit_val_batches=0",
        "trainer.limit_test_batches=0",
        "callbacks=minimal",
    )
    shares = 4 * (4 * 6 * 50_000)
    assert shares < max(asked) < 4 * shares


@pytest.mark.parametrize(
    "shape",
    ["model.cell=gru", "model=small", "model.layer=attention", "model.layer=[recurrent,attention] model.head=pointer"],
)
def test_a_count_of_parameters_chooses_the_width(shape, text):
    config = lm.compose(*shape.split(), "model.parameters=0.9M", "data=text", f"data.path={text}")
    assert LanguageModelModule(config).results["parameters"] == pytest.approx(900_000, rel=0.01)


def test_the_chosen_width_suits_the_layer_and_a_resumed_run_keeps_it(text, tmp_path):
    given = [f"model.layer={OWN}.InFives", "model.parameters=4000"]
    words = [word for word in arguments(tmp_path / "run", text, *given) if "hidden_size" not in word]
    lm.fit(*words, "trainer.max_steps=1")
    assert lm.compose(f"resume={tmp_path / 'run'}", *given).model.embedding_size == 35
    with pytest.raises(lm.UserError, match=r"the nearest model\.hidden_size gives [\d,]+ weights"):
        lm.compose("model.parameters=1000", "data=text", f"data.path={text}")


def test_a_preset_that_is_sized_by_its_parameters_can_go_on_from_its_own_run(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "conf/model/sized.yaml", ["defaults: [small, _self_]", "name: sized", "parameters: 5000"])
    words = [word for word in arguments("run", text, "model=sized") if "hidden_size" not in word]
    lm.fit(*words, "trainer.max_steps=1")
    further = lm.compose("init_from=run", "model=sized", "data=text", f"data.path={text}")
    assert further.model.hidden_size == 16
    with pytest.raises(lm.UserError, match=r"init_from has model\.hidden_size=16, but this run asks for 200"):
        lm.compose("init_from=run", "model=small")
    write_lines(tmp_path / "conf/model/thin.yaml", ["defaults: [sized, _self_]", "embedding_size: 4"])
    with pytest.raises(lm.UserError, match=r"init_from has model\.embedding_size=None, but this run asks for 4"):
        lm.compose("init_from=run", "model=thin")


@pytest.mark.usefixtures("logged")
def test_a_labs_presets_module_and_keys_serve_sweeps_and_resuming(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "conf/model/mine.yaml", ["defaults: [quick, _self_]", "name: mine", f"layer: {OWN}.Normed"])
    write_lines(
        tmp_path / "conf/callbacks/rate.yaml", ["rate: {_target_: pytorch_lightning.callbacks.LearningRateMonitor}"]
    )
    given = ["model=mine", f"module={OWN}.Smoothed", "callbacks=rate", "model.embedding_size=8", "model.epochs=1"]
    given.append("trainer.precision=32-true")
    train("unused", text, "-m", *given, "+extra.smoothing=0,0.5", "hydra.sweep.dir=sweep")
    plain, smoothed = find_runs([tmp_path / "sweep"])
    assert smoothed.settings["extra.smoothing"] == 0.5 and "extra.smoothing" in compare(capsys, "sweep")
    ordinary = lm.fit(*arguments("ordinary", text, *given[:1], *given[2:], "model.adversarial=0"))
    assert plain.figure("train_ppl") == pytest.approx(ordinary["train_ppl"], rel=1e-3)

    cut = train(tmp_path / "cut", text, *given, "+extra.smoothing=0.5", "trainer.max_steps=9")
    assert f"module={OWN}.Smoothed again" in refusal("train", f"resume={cut}", "model=mine")
    assert_same_weights(smoothed.path, train(cut, None, f"resume={cut}", *given[:2], "trainer.max_steps=null"))
    assert lm.load(cut, imports=[OWN]).perplexity() == smoothed.figure("test_ppl")

    shutil.rmtree(smoothed.path)
    assert "give that override again" in refusal("train", "resume=sweep")
    train(None, None, "resume=sweep", given[1])
    assert_same_weights(smoothed.path, cut)


@pytest.mark.parametrize("override", ["++model.layer.0=x.Y", "model.layer=[attention,x.Y]", "model.head=x.Y"])
def test_a_sweeps_record_cannot_name_a_part(override, tmp_path):
    write_lines(tmp_path / "sweep.yaml", [json.dumps({"format_version": 2, "overrides": [override]})])
    assert "could run code" in refusal("train", f"resume={tmp_path}")


def test_a_labs_file_cannot_be_hidden_by_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "conf/model/small.yaml", ["hidden_size: 3"])
    assert "rename your file" in refusal("train", "model=small")


def test_a_conf_within_a_resumed_run_is_not_trusted(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs["pointer"], tmp_path / "run"))
    (tmp_path / "run/conf").mkdir()
    assert "resume from another folder" in refusal("train", "resume=.")

"""`model.cell`: the built-in cells, and the user's own from a file that may then be gone."""

import itertools
import json
import sys

import numpy as np
import onnxruntime
import pytest

import lm
from lm import cli
from lm.rnn import naming
from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import DefinedCell
from lm.tracking.compare import rows
from lm.tracking.ranking import find_runs
from lm.training import LanguageModelModule
from tests.support import arguments, assert_same_weights, finish, losses, refusal, results, start, train

SOURCE = """
import torch
from lm.rnn import define_cell
from tests.random_cells import random_cell

@define_cell(gates=3, states=2, vectors=1)
def leaky(x, r, state, v):
    f, g, o = (a + b for a, b in zip(x, r))
    c = torch.sigmoid(f + v[0]) * state[1] + 0.5 * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c

everything = random_cell(0)

class Plain(torch.nn.LSTMCell):
    pass

class Forgetful(torch.nn.LSTMCell):
    states = 3

    def forward(self, x, state):
        return super().forward(x, state[:2])

not_a_cell = torch.tanh
"""
LINE = "the cat sees a dog"


def forget_imports():
    sys.modules.pop("owncells", None)
    naming._named.clear()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "owncells.py").write_text(SOURCE)
    yield tmp_path / "owncells.py"
    forget_imports()


def starting_from(model, text):
    return [f"init_from={model}", "data=text", f"data.path={text}", "model.zoneout_c=0.1", "model.batch_size=4"]


def assert_exports(run, *flags, cell=None):
    """The exported step scores a line as the model does, in a batch of any size."""
    cli.main(["export", str(run), "--onnx", str(run / "step.onnx"), *flags])
    session = onnxruntime.InferenceSession(run / "step.onnx")
    state = {port.name: np.zeros((2, port.shape[1]), np.float32) for port in session.get_inputs()[1:]}
    model = lm.load(run, cell=cell)
    ids = [0, *model.vocabulary.encode(LINE.split()), 0]
    total = 0
    for token, target in itertools.pairwise(ids):
        log_probs, *parts = session.run(["log_probs", *(f"next_{n}" for n in state)], {"token": [1, token], **state})
        state = dict(zip(state, parts, strict=True))
        total += log_probs[1, target]
    assert total == pytest.approx(model.score(LINE).logprob, abs=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("logged")
def test_a_users_cell_gives_one_model_on_both_backends_and_outlives_its_file(file, text, tmp_path):
    options = ["model.cell=owncells.leaky", "model.dropout=0.2", "model.zoneout_c=0.1"]
    whole = train(tmp_path / "whole", text, *options)
    unrolled = train(tmp_path / "unrolled", text, *options, "backend=unrolled")
    assert losses(unrolled) == pytest.approx(losses(whole), rel=1e-4)
    stopped = train(tmp_path / "stopped", text, *options, "trainer.max_steps=9")
    expected = lm.load(whole).score(LINE).logprob

    file.unlink()
    forget_imports()
    train(stopped, None, f"resume={stopped}", "trainer.max_steps=20", options[0])
    train(stopped, None, f"resume={stopped}", "trainer.max_steps=null")
    assert_same_weights(stopped, whole)
    for backend in ("fused", "unrolled"):
        assert lm.load(stopped, backend).score(LINE).logprob == pytest.approx(expected, rel=1e-5)
    assert_exports(stopped)
    LanguageModelModule.load_from_checkpoint(stopped / "checkpoints/last.ckpt").save_model(tmp_path / "saved")
    assert lm.load(tmp_path / "saved").score(LINE).logprob == expected
    tuned = lm.fit(*starting_from(tmp_path / "saved", text), "model.lr=0", "model.epochs=1")
    assert tuned["test_ppl"] == pytest.approx(results(whole)["test_ppl"])
    assert "owncells" not in sys.modules


def test_every_operation_is_exported(file, text, tmp_path):
    options = ["model.init_range=0.5", "model.zoneout_h=0.1", "model.zoneout_c=0.2", "trainer.max_steps=1"]
    assert_exports(train(tmp_path / "run", text, "model.cell=owncells.everything", "model.num_layers=1", *options))


def test_an_edited_cell_is_noticed_by_resuming_and_by_compare(file, text, tmp_path):
    options = ["model.cell=owncells.leaky", "backend=unrolled", "trainer.max_steps=2"]
    run = train(tmp_path / "runs/a", text, *options)
    train(tmp_path / "runs/lstm", text, *options[1:])
    assert list(rows(find_runs([tmp_path / "runs"]))[0]["settings"]) == ["model.cell"]

    file.write_text(SOURCE.replace("0.5 *", "0.25 *"))
    forget_imports()
    assert f"owncells.leaky in {file} has changed" in refusal("train", f"resume={run}", options[0])
    assert f"owncells.leaky in {file} has changed" in refusal(
        "train", *arguments(tmp_path / "b", text, f"init_from={run}", *options)
    )
    assert "holds its own cell" in refusal("generate", run, "--cell", "owncells.leaky")
    train(tmp_path / "runs/b", text, *options, "seed=2")
    assert [row["seeds"] for row in rows(find_runs([tmp_path / "runs"]))] == [1, 1, 1]


@pytest.mark.slow
def test_a_users_module_must_be_named_again(file, text, tmp_path):
    options = ["model.cell=owncells.Plain", "backend=unrolled", "model.tied=true", "model.embedding_size=8"]
    options += ["model.num_layers=3", "model.weight_drop=0.2", "model.epochs=1"]
    whole = train(tmp_path / "whole", text, *options)
    run = train(tmp_path / "run", text, *options, "trainer.max_steps=9")
    forget_imports()
    assert "--cell owncells.Plain" in refusal("score", run)
    assert "give model.cell=owncells.Plain again" in refusal("train", f"resume={run}")
    assert "give model.cell=owncells.Plain again" in refusal("train", *starting_from(run, text))
    with pytest.raises(lm.UserError, match="has not been imported"):
        LanguageModelModule.load_from_checkpoint(run / "checkpoints/last.ckpt")
    assert "owncells" not in sys.modules

    train(run, None, f"resume={run}", "trainer.max_steps=null", options[0])
    assert_same_weights(run, whole)
    assert "use --backend unrolled" in refusal("generate", run, "--cell", "owncells.Plain", "--backend", "fused")
    assert "name that module" in refusal("generate", run, "--cell", "lstm")
    assert "trained with owncells.Plain, not mogrifier" in refusal("generate", run, "--cell", "mogrifier")
    assert "does not fit the module" in refusal("generate", run, "--cell", "mogrifier", "--allow-changes")
    assert_exports(run, "--cell", "owncells.Plain", cell=sys.modules["owncells"].Plain)


@pytest.mark.parametrize(
    ("cell", "backend", "words"),
    [
        ("peephol", "fused", "use one of capped, coupled"),
        ("nowhere.leaky", "fused", "put nowhere.py in the current folder"),
        ("owncells.leeky", "fused", "its cells are leaky, everything"),
        ("owncells.not_a_cell", "fused", "put @define_cell"),
        ("owncells.leaky", "cudnn", "use backend=fused or backend=unrolled"),
        ("owncells.Plain", "fused", "use backend=unrolled"),
        ("owncells.Forgetful", "unrolled", "owncells.py, line 20: owncells.Forgetful must return 3 new states"),
        ("faulty.leaky", "fused", "faulty.py, line 9: sin is not supported"),
        ("torch.nn.GRUCell", "unrolled", "must take x and a tuple of 2 states"),
        ("typo.leaky", "fused", "typo.py, line 2: importing typo raised NameError"),
        ("broken.leaky", "fused", "importing broken raised SyntaxError"),
    ],
)
def test_a_wrong_cell_is_refused_before_the_folder_is_made(cell, backend, words, file, text, tmp_path):
    (tmp_path / "faulty.py").write_text(SOURCE.replace("torch.tanh(g)", "torch.sin(g)"))
    (tmp_path / "typo.py").write_text("import torch\ntorhc.tanh")
    (tmp_path / "broken.py").write_text("def leaky(")
    assert words in refusal("train", *arguments(tmp_path / "run", text, f"model.cell={cell}", f"backend={backend}"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cell": "this.s"}, "name it again with --cell"),
        ({"cell": "lstm; abort()"}, "is damaged"),
        ({"cell": "this.s", "cell_equations": {"operations": ["abort()"]}}, "equations are damaged"),
    ],
)
def test_a_model_folder_cannot_cause_an_import(change, words, model_copy):
    description = json.loads((model_copy / "config.json").read_text())
    description["architecture"] |= change
    (model_copy / "config.json").write_text(json.dumps(description))
    assert words in refusal("generate", model_copy)
    assert "this" not in sys.modules


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"lstm", "gru"}))
def test_a_built_in_cell_learns_and_exports(name, text, tmp_path):
    is_defined = isinstance(BUILT_IN[name], DefinedCell)
    options = ["model=quick", "model.embedding_size=16", "model.sampled_words=0", "model.lr=0.03", "model.epochs=3"]
    options += ["model.warmup_steps=0", "model.shortcut=false", "trainer.logger=false"]
    run = train(tmp_path / "run", text, *options, f"model.cell={name}", *([] if is_defined else ["backend=unrolled"]))
    assert results(run)["test_ppl"] < 8, "the words' frequencies alone give 15"
    if name in ("mingru", "peephole", "slstm"):  # These have no recurrent matrix, vectors, and four states.
        assert_exports(run)


@pytest.mark.slow
@pytest.mark.usefixtures("logged")
def test_two_processes_share_a_users_module(file, text, tmp_path):
    options = ["model.cell=owncells.Plain", "backend=unrolled", "trainer.max_steps=4"]
    finish(start("-m", "lm", "train", *arguments(tmp_path / "two", text, *options, "trainer.devices=2"), cwd=tmp_path))
    assert losses(tmp_path / "two") == pytest.approx(losses(train(tmp_path / "one", text, *options)), rel=1e-4)

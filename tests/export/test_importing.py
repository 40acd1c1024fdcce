"""`import`: models in the layout of pytorch/examples' word_language_model."""

import sys
import types

import pytest
import torch
from torch import nn

import lm
from lm import cli
from tests.saboteurs import Planted
from tests.support import refusal, results, train, write_lines

LINE = "the cat sees a dog"


class RNNModel(nn.Module):
    """Has the attributes of that example's class, and is pickled under its name."""

    def __init__(self, rnn_type, words, tied=False):
        super().__init__()
        self.rnn_type, self.drop = rnn_type, nn.Dropout(0)
        width = 6 if tied else 5
        self.encoder = nn.Embedding(words, width)
        options = {"nonlinearity": rnn_type[4:].lower()} if "_" in rnn_type else {}
        self.rnn = getattr(nn, rnn_type.partition("_")[0])(width, 6, 2, **options)
        self.decoder = nn.Linear(6, words)
        if tied:
            self.decoder.weight = self.encoder.weight

    @torch.no_grad()
    def log_probability(self, ids):
        ids = torch.tensor(ids)
        log_probabilities = self.decoder(self.rnn(self.encoder(ids[:-1]))[0]).log_softmax(1)
        return float(log_probabilities.gather(1, ids[1:, None]).sum())


@pytest.fixture(autouse=True)
def named_as_theirs(monkeypatch):
    monkeypatch.setattr(RNNModel, "__module__", "model")
    monkeypatch.setitem(sys.modules, "model", types.SimpleNamespace(RNNModel=RNNModel))


@pytest.fixture
def words(text):
    lines = [line for split in ("train", "valid", "test") for line in (text / f"{split}.txt").read_text().splitlines()]
    return list(dict.fromkeys(word for line in lines for word in [*line.split(), "<eos>"]))


def importing(tmp_path, saved, *flags):
    torch.save(saved, tmp_path / "model.pt")
    return list(map(str, ["import", tmp_path / "model.pt", "--output", tmp_path / "ours", *flags]))


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(("kind", "tied"), [("LSTM", True), ("GRU", False), ("RNN_TANH", False), ("RNN_RELU", True)])
def test_an_imported_model_gives_the_same_probabilities(kind, tied, whole, words, text, tmp_path):
    theirs = RNNModel(kind, len(words), tied)
    source = ["--data", text] if whole else ["--vocab", write_lines(tmp_path / "vocab.txt", words)]
    command = importing(tmp_path, theirs if whole else theirs.state_dict(), *source)
    if "_" in kind and not whole:
        assert "give --cell rnn_tanh or --cell rnn_relu" in refusal(*command)
        command += ["--cell", kind.lower()]
    cli.main(command)
    ours = lm.load(tmp_path / "ours")
    ids = [words.index(word) for word in ["<eos>", *LINE.split(), "<eos>"]]
    assert ours.score(LINE).logprob == pytest.approx(theirs.log_probability(ids), abs=1e-4)
    assert ours.description.architecture.tied == tied


def test_it_is_an_ordinary_model_to_evaluate_export_and_train(words, text, tmp_path):
    command = importing(tmp_path, RNNModel("LSTM", len(words)), "--data", text)
    cli.main(command)
    assert "add --force" in refusal(*command)
    ours = tmp_path / "ours"
    cli.main(["export", str(ours), "--onnx", str(tmp_path / "step.onnx")])
    own = ["data=text", f"data.path={text}", "model.batch_size=4", "model.bptt=6", "callbacks=minimal"]
    run = train(
        tmp_path / "run", None, f"init_from={ours}", *own, "model.epochs=4", f"hydra.run.dir={tmp_path / 'run'}"
    )
    assert "belongs to a run" in refusal(*command[:3], run / "model", *command[4:], "--force")
    assert results(run)["test_ppl"] < 0.8 * lm.load(ours).perplexity()


@pytest.mark.parametrize(("end", "flags"), [("</s>", []), ("END", ["--eos", "END"])])
def test_a_vocabulary_without_our_two_words(end, flags, tmp_path, capsys):
    words = [*LINE.split(), end]
    theirs = RNNModel("GRU", len(words), tied=True)
    command = importing(tmp_path, theirs, "--vocab", write_lines(tmp_path / "vocab.txt", words))
    if flags:
        assert "--eos WORD" in refusal(*command)
    cli.main([*command, *flags])
    assert "had no <unk>" in capsys.readouterr().err
    score = lm.load(tmp_path / "ours").score(LINE)
    assert score.logprob == pytest.approx(theirs.log_probability([5, 0, 1, 2, 3, 4, 5]), abs=1e-4)


def test_what_is_not_such_a_model_is_refused_and_nothing_runs(words, text, tmp_path):
    good = RNNModel("LSTM", len(words)).state_dict()
    both_ways = good | {f"rnn.{name}": value for name, value in nn.LSTM(5, 6, bidirectional=True).state_dict().items()}
    for saved, cause in [
        (good | {"extra": Planted(tmp_path / "ran")}, "mkdir, so it is refused"),
        (nn.Linear(2, 2).state_dict(), "holds something else"),
        ([1, 2], "holds something else"),
        (both_ways, "has an unexpected rnn.weight_ih_l0_reverse"),
        (good | {"decoder.bias": good["decoder.bias"] / 0}, "not all finite"),
        (RNNModel("LSTM", len(words) + 1), f"has {len(words)} words, and the model"),
    ]:
        assert cause in refusal(*importing(tmp_path, saved, "--data", text))
    assert "is lstm, not gru" in refusal(*importing(tmp_path, good, "--data", text, "--cell", "gru"))
    for lines, cause in [(["a", "b 12"], "line 2, has 2 words"), (["a", "b", "a"], "on lines 1 and 3")]:
        assert cause in refusal(*importing(tmp_path, good, "--vocab", write_lines(tmp_path / "vocab.txt", lines)))
    assert "not a file that torch.save wrote" in refusal(
        "import", text / "test.txt", "--data", text, "--output", tmp_path / "ours"
    )
    assert not (tmp_path / "ran").exists() and not (tmp_path / "ours").exists()

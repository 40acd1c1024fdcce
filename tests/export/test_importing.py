"""`import`: models in the layout of pytorch/examples' word_language_model."""

import os
import sys
import types

import pytest
import torch
from torch import nn

import lm
from lm import cli
from tests.saboteurs import Planted
from tests.support import refusal, results, sentences, train, write_lines, zipf_lines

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


def importing(tmp_path, saved, *flags, zipped=True):
    torch.save(saved, tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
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
    lines = write_lines(tmp_path / "lines.txt", ["the zebra"])
    assert "no probability for 'zebra'" in refusal("score", tmp_path / "ours", lines)
    assert "no probability for 1 of the text's words" in refusal("evaluate", tmp_path / "ours", "--text", lines)


def test_what_is_not_such_a_model_is_refused_and_nothing_runs(words, text, tmp_path):
    good = RNNModel("LSTM", len(words)).state_dict()
    both_ways = good | {f"rnn.{name}": value for name, value in nn.LSTM(5, 6, bidirectional=True).state_dict().items()}
    for saved, cause in [
        (good | {"extra": Planted(tmp_path / "ran")}, "mkdir, so it is refused"),
        ({name: value.to(torch.float8_e4m3fn) for name, value in good.items()}, "is torch.float8_e4m3fn"),
        (nn.Linear(2, 2).state_dict(), "holds something else"),
        ([1, 2], "holds something else"),
        (both_ways, "has an unexpected rnn.weight_ih_l0_reverse"),
        (good | {"decoder.bias": good["decoder.bias"] / 0}, "not all finite"),
        (RNNModel("LSTM", len(words) + 1), f"has {len(words)} words, and the model"),
    ]:
        assert cause in refusal(*importing(tmp_path, saved, "--data", text))
    planted = RNNModel("LSTM", len(words))
    planted.extra = Planted(tmp_path / "ran")
    assert "mkdir, so it is refused" in refusal(*importing(tmp_path, planted, "--data", text, zipped=False))
    assert "is lstm, not gru" in refusal(*importing(tmp_path, good, "--data", text, "--cell", "gru"))
    for lines, cause in [(["a", "b 12"], "line 2, has 2 words"), (["a", "b", "a"], "on lines 1 and 3")]:
        assert cause in refusal(*importing(tmp_path, good, "--vocab", write_lines(tmp_path / "vocab.txt", lines)))
    assert "not a file that torch.save wrote" in refusal(
        "import", text / "test.txt", "--data", text, "--output", tmp_path / "ours"
    )
    assert not (tmp_path / "ran").exists() and not (tmp_path / "ours").exists()


def test_a_whole_model_from_before_the_zip_format(words, text, tmp_path):
    theirs = RNNModel("LSTM", len(words), tied=True)
    theirs.second_drop = nn.Dropout(0)  # A class that comes twice is written the second time by reference.
    cli.main(importing(tmp_path, theirs, "--data", text, zipped=False))
    ids = [words.index(word) for word in ["<eos>", *LINE.split(), "<eos>"]]
    assert lm.load(tmp_path / "ours").score(LINE).logprob == pytest.approx(theirs.log_probability(ids), abs=1e-4)


def test_the_current_folder_stays_the_same_folder(words, text, tmp_path, monkeypatch):
    command = importing(tmp_path, RNNModel("GRU", len(words)), "--data", text)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    for flags in ([], ["--force"]):
        cli.main([*command[:3], ".", *command[4:], *flags])
        assert sorted(os.listdir()) == ["config.json", "vocab.txt", "weights.safetensors"]


def corpus_of(folder, lines):
    for split in ("train", "valid", "test"):
        write_lines(folder / f"{split}.txt", lines if split == "train" else lines[:9])
    return list(dict.fromkeys(word for line in lines for word in [*line.split(), "<eos>"]))


@pytest.mark.parametrize("source", ["--data", "--vocab"])
def test_words_with_decomposed_accents_or_soft_hyphens_are_known(source, tmp_path):
    line = "cafe\u0301 co\xadop nin\u0303o ni\xf1o"
    words = corpus_of(tmp_path / "corpus", [line] * 3)
    theirs = RNNModel("GRU", len(words))
    given = tmp_path / "corpus" if source == "--data" else write_lines(tmp_path / "vocab.txt", words)
    cli.main(importing(tmp_path, theirs, source, given))
    ours = lm.load(tmp_path / "ours")
    for score in ours.score([line, "caf\xe9 coop ni\xf1o ni\xf1o"]):
        assert score.oov == 0 and score.logprob == pytest.approx(theirs.log_probability([4, 0, 1, 2, 2, 4]), abs=1e-4)
    assert source == "--vocab" or ours.evaluate().oov == 0


def trained_on(lines, words):
    """A model that has learnt the lines a little."""
    ids = torch.tensor([words.index(word) for line in lines for word in [*line.split(), "<eos>"]])
    ids = ids[: len(ids) // 20 * 20].view(-1, 20).T
    theirs = RNNModel("GRU", len(words))
    optimizer = torch.optim.Adam(theirs.parameters(), 0.05)
    for _ in range(40):
        optimizer.zero_grad()
        logits = theirs.decoder(theirs.rnn(theirs.encoder(ids[:-1]))[0])
        nn.functional.cross_entropy(logits.flatten(0, 1), ids[1:].flatten()).backward()
        optimizer.step()
    return theirs


def test_a_text_that_gives_the_words_other_ids_is_refused(tmp_path):
    lines = zipf_lines(60)
    theirs = trained_on(lines, corpus_of(tmp_path / "true", lines))
    corpus_of(tmp_path / "sorted", sorted(lines))
    assert "does not predict" in refusal(*importing(tmp_path, theirs, "--data", tmp_path / "sorted"))
    assert not (tmp_path / "ours").exists()
    cli.main(importing(tmp_path, theirs, "--data", tmp_path / "true"))


@pytest.mark.parametrize("grows", ["true", "false"])
def test_new_words_start_from_their_counts_though_the_model_had_no_unknown_word(grows, tmp_path):
    lines = [line.replace(" <unk>", "") for line in sentences(60)]
    theirs = trained_on(lines, corpus_of(tmp_path / "corpus", lines))
    cli.main(importing(tmp_path, theirs, "--data", tmp_path / "corpus"))
    new = write_lines(tmp_path / "new.txt", [f"so {line} zebra" for line in lines])
    given = [f"init_from={tmp_path / 'ours'}", f"data.grow_vocab={grows}", "data=text", f"data.path={new}"]
    module = lm.training.LanguageModelModule(lm.compose(*given))
    ids = torch.tensor(module.corpus.ids["train"], dtype=torch.int64)[:, None]
    with torch.no_grad():
        losses, _ = module.model.token_scores(module.model.eval()(ids[:-1]), ids[1:])
    zebra = module.corpus.vocabulary.encode(["zebra"])[0]
    assert losses[ids[1:] == zebra].mean() < 4  # One token in nine is that word, which is 2.2 nats.

"""The commands and the examples of the README, the tutorial and the guides."""

import csv
import json
import shutil
import sys
from pathlib import Path

import onnx
import pytest
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import lm
from lm.inference.score import score_ids
from lm.tracking.ranking import find_runs
from tests.docs.following import Reader, blocks_of
from tests.support import (
    ROOT,
    assert_same_weights,
    book,
    checkpoint,
    curve,
    finish,
    losses,
    refusal,
    results,
    sentences,
    start,
    train,
    write_lines,
)


@pytest.fixture
def reader(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # as the `wordlm` command has it
    write_lines(tmp_path / "book.txt", [book(100)])
    write_lines(tmp_path / "sentences.txt", sentences(400))
    write_lines(tmp_path / "news.txt", sentences(20, seed=5))
    reader = Reader(text, monkeypatch)
    yield reader
    for name in reader.modules:
        sys.modules.pop(name, None)


def finished(folder="outputs"):
    """Returns the runs under a folder in the order of their names, and checks that none has failed."""
    runs = sorted(find_runs([Path(folder)]), key=lambda run: run.path)
    assert {run.status for run in runs} == {"finished"}
    return runs


def values(key, folder="outputs"):
    return [run.settings.get(key) for run in finished(folder)]


def table(name):
    return list(csv.DictReader(Path(name).read_text().splitlines(), delimiter="\t"))


def test_every_page_with_commands_has_a_test():
    pages = [ROOT / "README.md", ROOT / "docs/tutorial.md", ROOT / "docs/install.md", *ROOT.glob("docs/guides/*.md")]
    source = Path(__file__).read_text()
    assert [page.name for page in pages if f'follow("{page.relative_to(ROOT)}")' not in source] == []


@pytest.mark.slow
def test_the_readme(reader):
    reader.follow("README.md")
    assert {"lstm", "mycells.ugrnn"} <= set(values("model.cell"))
    assert "medium" in values("model.name")
    assert "surprisal" in reader.printed


def test_installing(reader):
    reader.follow("docs/install.md")
    assert blocks_of("docs/install.md")[0][1].startswith("make setup\n")


@pytest.mark.slow
def test_the_tutorial(reader):
    reader.follow("docs/tutorial.md")
    assert values("model.cell", "outputs/cells") == ["lstm", "lstm", "gru", "gru"]
    assert lm.load("latest").data.tokenizer == "words"
    assert "surprisal" in reader.printed


@pytest.mark.slow
def test_training(reader):
    reader.follow("docs/guides/training.md")
    assert values("model.name")[:3] == ["quick", "strong", "quick"]
    assert [run.results["backend"] for run in finished()][-2:] == ["cudnn", "fused"]
    assert values("model.optimizer")[-1] == "torch.optim.RMSprop"


def test_your_own_text(reader, text):
    shutil.copytree(text, "corpus")
    write_lines(Path("reviews.csv"), ["stars,review", *(f"5,{line}." for line in sentences(400))])
    write_lines(Path("kitap.txt"), [book(100)])
    reader.follow("docs/guides/own-text.md")
    tokenizers = [lm.load(run.path).data.tokenizer for run in finished()]
    assert tokenizers == ["words", "whitespace", "whitespace", "words", "sentencepiece"]


def test_a_large_corpus(reader):
    write_lines(Path("novels/book.txt"), [book(50)])
    pair = {"sentence_good": "The cat sees a dog.", "sentence_bad": "Cat the sees dog a."}
    write_lines(Path("blimp/data/order.jsonl"), [json.dumps(pair)])
    reader.follow("docs/guides/large-corpus.md")
    assert values("model.hidden_size") == [256, 576]
    assert "order" in reader.printed


def test_resuming_and_repeating(reader):
    reader.follow("docs/guides/resuming.md")
    again, other_seed, *_ = finished()
    assert_same_weights(again.path, Path("outputs/first"))
    assert other_seed.results["test_ppl"] != again.results["test_ppl"]
    assert "snapshot" in reader.printed


@pytest.mark.slow
def test_watching(reader):
    Path("outputs").mkdir()
    reader.shorter.append("trainer.max_steps=12")
    reader.follow("docs/guides/watching.md")
    detailed, with_csv, with_mlflow = (run.path for run in finished())
    assert (detailed / "trace.json").is_file()
    assert (with_csv / "csv/metrics.csv").is_file()
    assert (with_mlflow / "mlflow/mlflow.db").is_file()


@pytest.mark.slow
def test_sweeps(reader):
    reader.follow("docs/guides/sweeps.md")
    assert sorted(values("model.dropout")) == [0.0] * 6 + [0.2] * 6
    assert all(Path(name).is_file() for name in ("curves.png", "dropout.png", "report.html"))


@pytest.mark.slow
def test_studies(reader):
    reader.follow("docs/guides/studies.md")
    assert values("model.name", "outputs/study") == ["quick"] * 3 + ["transformer"] * 3
    assert Path("outputs/study/table.tex").is_file()
    assert Path("outputs/search/optimization_results.yaml").is_file()


@pytest.mark.slow
def test_tasks(reader):
    for split in ("train", "valid", "test"):
        write_lines(Path(f"my_task/{split}.txt"), ["1 0 1 = @ 0", "1 1 1 0 = @ 1"] * 10)
    reader.follow("docs/guides/tasks.md")
    _, own, parity, _, with_news, monitored, *_ = (run.results for run in finished())
    assert 0 <= own["test_accuracy"] <= 1 and 0 <= parity["longer_accuracy"] <= 1
    assert with_news["news_ppl"] > 1
    assert monitored["monitored"] == monitored["longer_accuracy"]


def test_using_a_model(reader):
    reader.type("python train.py")
    reader.follow("docs/guides/using.md")
    assert reader.printed.startswith("text\tlogprob\ttokens\toov\nthe market fell sharply\t")
    assert sum(reader.names["probabilities"].values()) == pytest.approx(1)
    together = lm.load(["outputs/second", "outputs/third"]).perplexity()
    assert float(reader.printed.splitlines()[-1].split()[1]) == pytest.approx(together, abs=0.01)


def test_surprisal(reader):
    reader.follow("docs/guides/surprisal.md")
    tokens, words, rows = (table(f"{name}.tsv") for name in ("surprisal", "story", "scored"))
    assert list(tokens[0]) == ["line", "word", "surprisal", "entropy", "oov"]
    assert [row["word"] for row in tokens if row["line"] == "2"] == ["The", "horse", "fell", ".", "<eos>"]
    assert [row["word"] for row in words if row["line"] == "2"] == ["The", "horse", "fell.", "<eos>"]
    assert [row["word"] for row in rows if row["eos_surprisal"]] == ["fell.", "what?", "Hello."]
    assert results(Path("outputs/mine"))["unknown_rate"]["train"] > 0


def test_grammar(reader):
    reader.shorter = []
    reader.follow("docs/guides/grammar.md")
    found = json.loads(Path("accuracy.json").read_text())
    assert (found["pairs"], found["correct"], list(found["paradigms"])) == (2, 2, ["agreement", "order"])


@pytest.mark.usefixtures("one_trace")
def test_speech(reader):
    write_lines(Path("transcripts"), [f"utt{number} {line}" for number, line in enumerate(sentences(300))])
    SentencePieceTrainer.train(sentence_iterator=iter(sentences(300)), model_prefix="bpe", vocab_size=45, minloglevel=2)
    reader.shorter = []
    reader.follow("docs/guides/speech.md")
    right, wrong = table("scores.tsv")
    assert right["id"] == "utt1-1" and float(right["logprob"]) > float(wrong["logprob"])
    best = score_ids(reader.names["model"].model, [reader.names["beams"][0]], 1)[0]
    assert reader.names["totals"][0].item() == pytest.approx(-best[0].sum(), abs=1e-4)
    recognisers_pieces = SentencePieceProcessor("bpe.model").id_to_piece(list(range(45)))
    for name in ("online.onnx", "offline.onnx"):
        metadata = {entry.key: entry.value for entry in onnx.load(name).metadata_props}
        assert json.loads(metadata["vocabulary"]) == recognisers_pieces


@pytest.mark.slow
def test_sharing(reader, run, text, tmp_path):
    shutil.copytree(run, "outputs/run")
    shutil.copytree(text, "corpus")
    words = set((text / "train.txt").read_text().replace("\n", " <eos> ").split())
    nn = torch.nn
    theirs = {"encoder": nn.Embedding(len(words), 4), "rnn": nn.GRU(4, 4), "decoder": nn.Linear(4, len(words))}
    torch.save(nn.ModuleDict(theirs).state_dict(), "model.pt")

    def in_another_process(code):
        environment = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
        reader.names["text"], _ = finish(start("-c", f"{code}print(text)", cwd=tmp_path, env=environment))

    reader.run_python = in_another_process
    reader.follow("docs/guides/sharing.md")
    assert reader.names["text"].startswith("<eos> the cat sees a ")
    assert onnx.load("step.onnx").graph.input[0].name == "token"
    assert reader.printed.count("\nthe ") >= 29, "a row for each line of the test split"


@pytest.mark.slow
def test_cells(reader, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    reader.follow("docs/guides/cells.md")
    assert sorted(values("model.cell", "outputs/three-cells")) == sorted(["gru", "lstm", "mycells.ugrnn"] * 2)
    assert results(tmp_path / "outputs/ugrnn")["valid_ppl"] in [
        run.figure("valid_ppl") for run in finished("outputs/three-cells")
    ]
    assert "stock is a Python loop" in reader.printed
    assert reader.names["output"].shape == (35, 20, 65)

    in_the_readme = {}
    exec(next(code for _, code in blocks_of("README.md") if code.startswith("# mycells")), in_the_readme)
    given = [tuple(torch.randn(2, 3, 4))] * 2 + [(torch.randn(3, 4),), ()]
    torch.testing.assert_close(in_the_readme["ugrnn"](*given), reader.names["ugrnn"](*given))
    assert in_the_readme["ugrnn"].forget_gate == reader.names["ugrnn"].forget_gate


@pytest.mark.slow
def test_layers(reader):
    reader.shorter += ["model.parameters=0.2M", "data.fraction=1"]
    reader.follow("docs/guides/architectures.md")
    assert values("model.name", "outputs/equal") == ["quick"] * 3 + ["retnet"] * 3
    assert [run.results["parameters"] for run in finished("outputs/equal")] == pytest.approx([0.2e6] * 6, rel=0.05)
    assert "| Retention" in reader.printed


def test_heads_and_losses(reader):
    reader.follow("docs/guides/heads.md")
    mixture = lm.load("outputs/mixture", imports=["myheads"])
    assert mixture.model.head.prior.out_features == 3
    assert mixture.perplexity() == results(Path("outputs/mixture"))["test_ppl"]
    assert lm.load("outputs/smoothed").perplexity() == results(Path("outputs/smoothed"))["test_ppl"]


def test_optimizers_callbacks_and_loggers(reader):
    reader.shorter += ["model=small", "model.hidden_size=16", "trainer.max_steps=9", "trainer.log_every_n_steps=1"]
    reader.follow("docs/guides/extending.md")
    optimizer, callback, logger, named_logger = (run.path for run in finished())

    assert checkpoint(optimizer)["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.8
    override = "model.optimizer=sign_descent.SignDescent"
    assert f"give {override} again" in refusal("train", f"resume={optimizer}")
    train(optimizer, None, f"resume={optimizer}", override, "trainer.max_steps=40")
    assert losses(optimizer)[40] < losses(optimizer)[1] - 0.05

    assert dict(curve(callback, "loss/worst")) == losses(callback)
    assert results(callback)["worst_loss"] == pytest.approx(max(losses(callback).values()))

    train(named_logger, None, f"resume={named_logger}", "trainer.max_steps=12")
    for run in (logger, named_logger):
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        assert {row["step"]: row["loss/train"] for row in rows if "loss/train" in row} == pytest.approx(losses(run))


@pytest.mark.filterwarnings("ignore:.*(LeafSpec|logging interval)")
def test_training_from_python(reader):
    reader.shorter.append("model.hidden_size=16")
    reader.follow("docs/guides/python.md")
    assert reader.names["results"] == results(Path("outputs/dropout-0.3"))
    assert lm.load("outputs/my-model").perplexity() < 19, "better than a guess among the 19 words"


@pytest.mark.slow
def test_machines(reader):
    reader.follow("docs/guides/machines.md")
    assert len(finished()) == 2
    assert "SlurmLauncher" in reader.printed

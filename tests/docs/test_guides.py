"""The commands, examples and tables in the docs."""

import contextlib
import csv
import glob
import json
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

import lm
from lm import cli
from lm.data.config import DataConfig
from lm.data.sources import WHOLE, find_sources
from lm.inference.score import score_ids
from lm.rnn.cells import BUILT_IN
from lm.tracking.ranking import find_runs
from lm.training.trainer_options import REFUSED
from tests.support import (
    ROOT,
    TINY,
    arguments,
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


def page(name):
    return (ROOT / "docs" / name).read_text()


def blocks_of(name):
    return re.findall(r"```(sh|python|yaml)\n(.*?)```", page(name), re.S)


@pytest.mark.usefixtures("logged")
def test_the_examples_of_extending(text, tmp_path, monkeypatch):
    commands = []
    for language, code in blocks_of("extending.md"):
        if language == "sh":
            commands.append(shlex.split(code)[2:])
        else:
            write_lines(tmp_path / code.splitlines()[0].removeprefix("# "), [code])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # as the `wordlm` command has it
    optimizer, callback, logger, named_logger = (
        train(tmp_path / str(number), text, "trainer.max_steps=9", *words) for number, words in enumerate(commands)
    )

    assert checkpoint(optimizer)["optimizer_states"][0]["param_groups"][0]["momentum"] == 0.8
    assert "give model.optimizer=sign_descent.SignDescent again" in refusal("train", f"resume={optimizer}")
    train(optimizer, None, f"resume={optimizer}", commands[0][0], "trainer.max_steps=40")
    assert losses(optimizer)[40] < losses(optimizer)[1] - 0.05

    assert dict(curve(callback, "loss/worst")) == losses(callback)
    assert results(callback)["worst_loss"] == pytest.approx(max(losses(callback).values()))

    train(named_logger, None, f"resume={named_logger}", "trainer.max_steps=12")
    for run in (logger, named_logger):
        rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        assert {row["step"]: row["loss/train"] for row in rows if "loss/train" in row} == pytest.approx(losses(run))


@pytest.mark.filterwarnings("ignore:.*(LeafSpec|logging interval)")
def test_the_examples_of_the_api(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("fit", "compose"):
        whole = getattr(lm, name)
        monkeypatch.setattr(lm, name, lambda *words, whole=whole: whole(*arguments("unused", text, *words)))
    names = {}
    for _, code in blocks_of("api.md"):
        exec(code, names)
    assert names["results"] == results(tmp_path / "outputs/dropout-0.3")
    assert lm.load("outputs/mine").perplexity() < 19, "better than a guess among the 19 words"

    for name in re.findall(r"`(lm\.[\w.]+)", page("api.md")):
        assert pkgutil.resolve_name(name)
    for name in re.findall(r"`module\.(\w+)", page("api.md")):
        assert name in dir(names["module"])


@pytest.mark.slow
def test_the_walk_from_a_papers_equations_to_a_sweep(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    for language, code in blocks_of("cells.md"):
        if language == "sh":
            for words in map(shlex.split, code.splitlines()):
                if words[1] == "train.py":
                    smaller = [*TINY[1:], "model.weight_drop=0.1"]  # on the default preset
                    cli.main(["train", *smaller, "data=text", f"data.path={text}", "trainer.max_steps=3", *words[2:]])
                else:
                    cli.main([*words[3:], *["--seconds", "0.01"] * ("bench" in words)])
        elif code.startswith("# "):
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
        else:
            exec(code, names)
    readme_cell = {}
    exec(re.search(r"```python\n(# mycells.*?)```", (ROOT / "README.md").read_text(), re.S)[1], readme_cell)
    del sys.modules["mycells"], sys.modules["mymodules"]

    runs = find_runs([tmp_path / "outputs/cells"])
    assert sorted(run.settings["model.cell"] for run in runs if run.status == "finished") == sorted(
        ["gru", "lstm", "mycells.ugrnn"] * 2
    )
    assert results(tmp_path / "outputs/ugrnn")["valid_ppl"] in [run.figure("valid_ppl") for run in runs]
    assert "stock is a Python loop" in capsys.readouterr().out
    assert names["output"].shape == (35, 20, 65)
    given = [tuple(torch.randn(2, 3, 4))] * 2 + [(torch.randn(3, 4),), ()]
    torch.testing.assert_close(readme_cell["ugrnn"](*given), names["ugrnn"](*given))
    assert readme_cell["ugrnn"].forget_gate == names["ugrnn"].forget_gate


@pytest.mark.slow
def test_the_walk_from_a_papers_equations_to_a_table(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    smaller = [*TINY[2:4], *TINY[5:], "data=text", f"data.path={text}", "trainer.max_steps=3"]
    for language, code in blocks_of("architectures.md"):
        if language != "sh":
            write_lines(tmp_path / re.search(r"^# (\w\S+)$", code, re.M)[1], [code])
            continue
        for words in map(shlex.split, code.splitlines()):
            shorter = ["model.parameters=0.2M", "hydra.sweeper.n_trials=2"] if "-m" in words[2:] else []
            cli.main(["train", *words[2:], *smaller, *shorter] if words[1] == "train.py" else words[3:])

    runs = find_runs([tmp_path / "outputs/equal"])
    assert sorted(run.settings["model.name"] for run in runs) == sorted(["quick", "retnet"] * 3)
    assert [run.results["parameters"] for run in runs] == pytest.approx([0.2e6] * 6, rel=0.05)
    assert "| Retention" in capsys.readouterr().out
    mixture = lm.load("outputs/mixture", imports=["myheads"])
    assert mixture.model.head.prior.out_features == 3
    assert mixture.perplexity() == results(tmp_path / "outputs/mixture")["test_ppl"]
    assert lm.load("outputs/smoothed").perplexity() == results(tmp_path / "outputs/smoothed")["test_ppl"]
    del sys.modules["mylab"], sys.modules["myheads"], sys.modules["myloss"]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert sorted(listed) == sorted(path.name for path in (ROOT / "docs").glob("*.md"))


def test_the_readme_can_train_on_the_manual():
    assert '"data.path=docs/*.md"' in (ROOT / "README.md").read_text()
    sources, _ = find_sources(DataConfig(name="prose", path=str(ROOT / "docs/*.md")))
    assert sources == {WHOLE: tuple(sorted((ROOT / "docs").glob("*.md")))}


def test_every_built_in_cell_is_listed():
    assert set(BUILT_IN) <= set(re.findall(r"^\| `(\w+)`", page("cells.md"), re.M))


def test_every_refused_trainer_argument_is_listed_with_its_reason():
    for key, reason in REFUSED.items():
        assert f"| {key} | {reason} |" in page("training.md").replace("`", "")


def follow_guide(name, folder, monkeypatch):
    """The shell runs the lines that write files. wordlm's commands run in this process, which is much quicker."""
    monkeypatch.chdir(folder)
    names = {}
    for language, code in blocks_of(name):
        if language == "python":
            exec(code, names)
            continue
        for part in re.split(r"^(python .*)$", code, flags=re.M):
            if not part.startswith("python "):
                subprocess.run(["bash", "-ec", part], check=True)
                continue
            command, _, target = part.partition(" > ")
            words = shlex.split(command.replace("python train.py", "train").removeprefix("python -m lm"))
            words = [path for word in words for path in (sorted(glob.glob(word)) if "*" in word else [word])]
            with open(target or os.devnull, "w") as file, contextlib.redirect_stdout(file):
                cli.main(words)
    return names


def table(path):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter="\t"))


def test_the_guide_to_reading_times_and_grammar_tests(tmp_path, monkeypatch):
    write_lines(tmp_path / "book.txt", [book(100)])
    follow_guide("surprisal.md", tmp_path, monkeypatch)
    tokens, words, rows = (table(tmp_path / f"{name}.tsv") for name in ("surprisal", "story", "scored"))
    assert list(tokens[0]) == ["line", "word", "surprisal", "entropy", "oov"]
    assert [row["word"] for row in tokens if row["line"] == "2"] == ["The", "horse", "fell", ".", "<eos>"]
    assert [row["word"] for row in words if row["line"] == "2"] == ["The", "horse", "fell.", "<eos>"]
    assert [row["word"] for row in rows if row["eos_surprisal"]] == ["fell.", "what?", "Hello."]
    assert results(tmp_path / "outputs/mine")["unknown_rate"]["train"] > 0
    found = json.loads((tmp_path / "accuracy.json").read_text())
    assert (found["pairs"], found["correct"], list(found["paradigms"])) == (2, 2, ["agreement", "order"])


def test_the_guide_to_a_large_corpus(tmp_path, monkeypatch):
    write_lines(tmp_path / "novels/book.txt", [book(50)])
    pair = {"sentence_good": "The cat sees a dog.", "sentence_bad": "Cat the sees dog a."}
    write_lines(tmp_path / "blimp/data/order.jsonl", [json.dumps(pair)])
    follow_guide("large-corpus.md", tmp_path, monkeypatch)
    assert results(tmp_path / "outputs/novels")["status"] == "finished"


@pytest.mark.usefixtures("one_trace")
def test_the_guide_to_speech(tmp_path, monkeypatch):
    write_lines(tmp_path / "transcripts", [f"utt{number} {line}" for number, line in enumerate(sentences(300))])
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences(300)), model_prefix=tmp_path / "bpe", vocab_size=45, minloglevel=2
    )
    names = follow_guide("speech.md", tmp_path, monkeypatch)
    right, wrong = table(tmp_path / "scores.tsv")
    assert right["id"] == "utt1-1" and float(right["logprob"]) > float(wrong["logprob"])
    best = score_ids(names["model"].model, [names["beams"][0]], 1)[0]
    assert names["totals"][0].item() == pytest.approx(-best[0].sum(), abs=1e-4)
    recognisers_pieces = SentencePieceProcessor(str(tmp_path / "bpe.model")).id_to_piece(list(range(45)))
    for name in ("online.onnx", "offline.onnx"):
        metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / name).metadata_props}
        assert json.loads(metadata["vocabulary"]) == recognisers_pieces


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_in_the_docs_lead_somewhere():
    for path in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            target = path.parent / file if file else path
            assert target.exists(), f"{path.name}: {file}"
            assert not anchor or anchor in anchors_of(target), f"{path.name}: {file}#{anchor}"


@pytest.mark.slow
def test_the_page_on_other_tools(run, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "outputs/RUN")
    shutil.copytree(text, "corpus")
    words = list(dict.fromkeys((text / "train.txt").read_text().replace("\n", " <eos> ").split()))
    write_lines(tmp_path / "vocab.txt", words)
    nn = torch.nn
    theirs = {"encoder": nn.Embedding(len(words), 4), "rnn": nn.GRU(4, 4), "decoder": nn.Linear(4, len(words))}
    torch.save(nn.ModuleDict(theirs).state_dict(), "model.pt")

    for language, code in blocks_of("other-tools.md"):
        if language == "python":
            environment = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
            assert finish(start("-c", f"{code}print(text)", cwd=tmp_path, env=environment))[0].startswith(
                "<eos> the cat sees a "
            )
            continue
        for command in code.splitlines():
            capsys.readouterr()
            cli.main(shlex.split(command)[3:])
    together = float(capsys.readouterr().out.split()[1])
    assert lm.load(run).perplexity() < together < 2 * lm.load(run).perplexity()

"""Scoring, evaluating, generating and exporting."""

import json
import math
import random
import subprocess

import numpy as np
import onnxruntime
import pytest

import lm
from lm import cli
from lm.inference import score
from tests.support import finish, output, refusal, results, sentences, start, train, write_lines

LINES = [*sentences(20, seed=7), "", "the zebra sees a gnu", " ".join(sentences(9, seed=8))]


@pytest.fixture(scope="module")
def model(run):
    return lm.load(run)


@pytest.mark.parametrize("backend", ["fused", "cudnn", "unrolled"])
def test_scores_do_not_depend_on_neighbours_batch_size_or_backend(backend, model, run, monkeypatch):
    alone = {line: model.score(line).logprob for line in LINES}
    monkeypatch.setattr(score, "_WINDOW_TOKENS", 20)
    for size in (1, 3, 100):
        scores = lm.load(run, backend).score(random.Random(size).sample(LINES, len(LINES)), size)
        assert {line.text: line.logprob for line in scores} == pytest.approx(alone, abs=1e-4)


def test_word_surprisals_add_up_and_follow_the_next_word_distribution(model):
    line = model.score("the zebra sees a cat", spell=False)
    assert (line.tokens, line.oov) == (6, 1)
    assert [(w.word, w.oov) for w in line.words][1::4] == [("zebra", True), ("<eos>", False)]
    assert sum(word.surprisal for word in line.words) * math.log(2) == pytest.approx(-line.logprob)
    for place, word in enumerate(line.words):
        chances = model.next_word_probabilities(" ".join(w.word for w in line.words[:place]))
        assert sum(chances.values()) == pytest.approx(1)
        assert 0 < word.surprisal == pytest.approx(-math.log2(chances["<unk>" if word.oov else word.word]), abs=1e-4)
        assert word.entropy == pytest.approx(-sum(p * math.log2(p) for p in chances.values()), abs=1e-4)


def test_there_is_one_row_for_every_line(model, run, tmp_path, capsys):
    lines = ["the cat", "", 'a\t"b\u2028c', '"open']
    path = write_lines(tmp_path / "a b, é.txt", lines)
    rows = [json.loads(row) for row in output(capsys, "score", run, "--json", "--words", path, path).splitlines()]
    assert [row["text"] for row in rows] == lines * 2
    assert [(row["tokens"], row["oov"], len(row["words"])) for row in rows[:3]] == [(3, 0, 3), (1, 0, 1), (4, 2, 4)]
    table = [row.split("\t") for row in output(capsys, "score", run, path, "--header").splitlines()]
    assert table[0] == ["text", "logprob", "tokens", "oov"] and {len(row) for row in table} == {4}
    assert [row[0] for row in table[1:]] == ["the cat", "", '"a ""b c"', '"""open"']
    assert output(capsys, "score", run, path, "--words").splitlines()[3].startswith("2\t<eos>\t")


def test_scoring_streams_imports_no_trainer_and_ends_quietly_on_a_closed_pipe(run, tmp_path):
    with (tmp_path / "err").open("w") as err:
        process = start("-X", "importtime", "-m", "lm", "score", run, stdin=subprocess.PIPE, stderr=err)
        print("the cat", file=process.stdin, flush=True)
        assert process.stdout.readline().startswith("the cat\t")  # before the input ends
        process.stdout.close()
        print("the dog", file=process.stdin)
        process.stdin.close()
        assert process.wait(60) == 0
    lines = (tmp_path / "err").read_text().splitlines()
    assert all(line.startswith("import time") and "lightning" not in line and "hydra" not in line for line in lines)


@pytest.mark.parametrize("backend", ["fused", "cudnn", "unrolled"])
def test_a_copy_of_the_model_folder_reproduces_the_test_perplexity(backend, run, model_copy, text, capsys):
    for source in (["--split", "test"], ["--text", text / "test.txt"]):
        found = json.loads(output(capsys, "evaluate", model_copy, *source, "--backend", backend, "--json"))
        assert found["ppl"] == pytest.approx(results(run)["test_ppl"], rel=1e-6)
        assert found["tokens"] == results(run)["test_tokens"]
        assert found["oov"] == (text / "test.txt").read_text().count("<unk>")


def test_python_takes_text_lines_or_a_file(model, text):
    content = (text / "test.txt").read_text()
    assert {model.perplexity(given) for given in (None, content, content.splitlines(), text / "test.txt")} == {
        model.perplexity()
    }


def test_the_tokenizer_is_saved_and_changed_text_is_noticed(tmp_path):
    path = write_lines(tmp_path / "text", sentences(200))
    run = train(tmp_path / "run", path, "data.tokenizer=basic_english", "trainer.max_steps=1")
    assert [(word.word, word.oov) for word in lm.load(run).score("The CAT!").words[:3]] == [
        ("the", False),
        ("cat", False),
        ("!", True),
    ]
    write_lines(path, sentences(200, seed=1))
    assert "has changed" in refusal("evaluate", run)
    path.unlink()
    assert f"data.path={path} does not exist; put it back, or evaluate --text FILE" in refusal("evaluate", run)


def test_a_tied_model_stays_tied(model):
    assert model.model.head.weight is model.model.embedding.weight


def test_temperature_zero_is_the_argmax_of_the_scored_distribution(model):
    chances = model.next_word_probabilities("the cat")
    greedy = model.generate("the cat", 8, temperature=0)
    assert greedy.split()[0] == max(chances, key=chances.get)
    for options in ({"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-9}):
        assert model.generate("the cat", 8, **options) == greedy


def test_sampling_follows_the_distribution_and_its_seed(model, run, capsys):
    chances, draws = model.next_word_probabilities("the"), [model.generate("the", 1, seed=seed) for seed in range(600)]
    assert draws.count("cat") / 600 == pytest.approx(chances["cat"], abs=0.05)
    assert model.generate(seed=0) == model.generate(seed=0) != model.generate(seed=1)
    shown = output(capsys, "generate", run, "--prompt", "the cat", "--words", 9, "--seed", 0)
    assert shown.split() == ["the", "cat", *model.generate("the cat", 9, seed=0).split()]
    assert "the temperature is -1.0; use a number of 0 or more" in refusal("generate", run, "--temperature", -1)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=quick", "model.embedding_size=8", "model.zoneout_h=0.2", "model.zoneout_c=0.4"],
        ["model.cell=gru", "model.tied=true", "model.embedding_size=8"],
    ],
)
def test_onnx_runtime_reproduces_the_scores(overrides, text, tmp_path):
    run = train(tmp_path / "run", text, *overrides)
    cli.main(["export", str(run), "--onnx", str(tmp_path / "step.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    words = json.loads(session.get_modelmeta().custom_metadata_map["vocabulary"])
    state = {port.name: np.zeros((1, port.shape[1]), np.float32) for port in session.get_inputs()[1:]}
    previous, total = "<eos>", 0.0
    for word in [*LINES[0].split(), "<eos>"]:
        feed = {"token": np.array([words.index(previous)])} | state
        log_probs, *following = session.run(["log_probs", *(f"next_{name}" for name in state)], feed)
        previous, total, state = word, total + log_probs[0, words.index(word)], dict(zip(state, following, strict=True))
    assert total == pytest.approx(lm.load(run).score(LINES[0]).logprob, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", lambda data: data[:20], "config.json is damaged"),
        ("config.json", lambda data: b"[]", "config.json is damaged"),
        ("config.json", lambda data: data.replace(b'"format_version": ', b'"format_version": 9'), "upgrade wordlm"),
        ("config.json", lambda data: data.replace(b'"hidden_size": 16', b'"hidden_size": 15'), "does not match"),
        ("config.json", lambda data: data.replace(b'"hidden_size": 16', b'"hidden_size": 9999999'), "too short"),
        ("config.json", lambda data: data.replace(b"whitespace", b"os.system"), "tokenizer"),
        ("weights.safetensors", lambda data: data[:-9], "weights.safetensors is damaged"),
        ("weights.safetensors", None, "weights.safetensors is damaged (missing)"),
        ("vocab.txt", lambda data: data.replace(b"cat", b"cot"), "vocab.txt is damaged"),
        ("vocab.txt", None, "vocab.txt is damaged (missing)"),
    ],
)
def test_a_damaged_model_folder_gets_one_line(name, change, words, model_copy):
    path = model_copy / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert words in refusal("generate", model_copy)


def test_bad_text_gets_one_line_and_a_failing_status(run, tmp_path):
    (tmp_path / "latin").write_bytes(b"caf\xe9\n")
    _, err = finish(start("-m", "lm", "score", run, tmp_path / "latin"), 1)
    cure = "name the encoding it was saved in with --encoding NAME"
    cure += ", which for a file from Windows or Excel is usually --encoding cp1252"
    assert err == f"error: {tmp_path / 'latin'}, line 1: not valid utf-8; {cure}\n"
    assert "does not exist" in refusal("score", run, tmp_path / "absent")
    assert "the text is empty" in refusal("evaluate", run, "--text", write_lines(tmp_path / "empty", []))


FORKED = """
import os, sys, torch, lm
torch.set_num_threads(2)
model = lm.load(sys.argv[1])
busy = lambda: torch.ones(10**6).exp().sum()
busy()
if os.fork() == 0:
    import signal
    signal.alarm(30)
    busy()
    print(model.score("the cat").logprob, flush=True)
    os._exit(0)
os.wait()
"""


def test_scoring_works_in_a_forked_child(run):
    out, _ = finish(start("-c", FORKED, run))
    assert float(out) == pytest.approx(lm.load(run).score("the cat").logprob)

"""The benchmarks run and report consistently. Their speeds are not judged here."""

import json
from collections import Counter

import pytest

from lm import cli, rnn
from lm.system import hardware
from tests.support import refusal

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def report(capsys, *words):
    cli.main([*map(str, words), "--device", "cpu", "--json"])
    out, err = capsys.readouterr()
    assert "\r" not in err, "no progress bar is drawn off a terminal"
    return json.loads(out)


def test_selfcheck_passes(capsys):
    found = report(capsys, "selfcheck")
    assert found["ok"] is True
    checked = Counter(row["backend"] for row in found["rows"])
    assert checked == {"fused": 15, "cudnn": 12, "unrolled": 15}  # cudnn has no zoneout


def test_selfcheck_fails_on_a_slightly_wrong_backend(monkeypatch):
    right = rnn.BACKENDS["fused"]
    monkeypatch.setitem(rnn.BACKENDS, "fused", lambda cell, x, *rest: right(cell, x * 1.0001, *rest))
    assert refusal("selfcheck", "--device", "cpu").startswith("error: fused gave wrong results")


@pytest.mark.parametrize(
    ("options", "cases", "shape"),
    [
        (
            "--cell both --mode both --layers 2 --layout NTC --dropout 0.2 --bidirectional --backends fused cudnn",
            [("lstm", "training"), ("lstm", "inference"), ("gru", "training"), ("gru", "inference")],
            [3, 4, 5, 6],
        ),
        (
            "--latency --variable-lengths --zoneout 0.1 --backends fused unrolled --precision bf16-mixed",
            [("lstm", "training")],
            [1, 4, 5, 6],
        ),
        ("--cell slstm --variable-lengths --zoneout 0.1", [("slstm", "training")], [3, 4, 5, 6]),
        ("--cell rnn_relu --backends fused cudnn", [("rnn_relu", "training")], [3, 4, 5, 6]),
    ],
)
def test_bench_layers(options, cases, shape, tmp_path, capsys):
    files = ["--output", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    found = report(capsys, "bench", "layers", "--shape", 3, 4, 5, 6, "--seconds", 0.01, *options.split(), *files)
    assert [(row["cell"], row["mode"]) for row in found["rows"]] == cases
    for row in found["rows"]:
        assert row["shape"] == shape
        assert row["speedup"]["fused"] == pytest.approx(row["ms"]["stock"] / row["ms"]["fused"])
    assert json.loads((tmp_path / "out.json").read_text()) == found
    assert (tmp_path / "out.png").read_bytes().startswith(PNG_SIGNATURE)


def test_bench_layers_refuses_a_cell_that_a_backend_lacks():
    assert "use --backends unrolled" in refusal("bench", "layers", "--cell", "mogrifier")


@pytest.mark.slow
def test_bench_train(tmp_path, capsys):
    options = (
        "--models small --contenders plain fused fused-bare --vocab-size 50 --seconds 0.1 --set model.hidden_size=8"
    )
    options += " --precision bf16-mixed"
    (row,) = report(capsys, "bench", "train", *options.split(), "--plot", tmp_path / "out.png")["rows"]
    assert row["failures"] == {} and list(row["results"]) == ["plain", "fused", "fused-bare"]
    fused = row["results"]["fused"]
    assert fused["gflops"] == pytest.approx(fused["words_per_sec"] * 6 * (16 * 8 * 8 + 50 * 8) / 1e9)
    assert fused["share_of_product"] == pytest.approx(fused["gflops"] / max(row["products"].values()))
    assert bool(row["bfloat16_products"]) == hardware.has_bfloat16("cpu")
    if row["bfloat16_products"]:
        best = max(row["bfloat16_products"].values())
        assert fused["share_of_bfloat16_product"] == pytest.approx(fused["gflops"] / best)
    assert fused["speedup"] == pytest.approx(fused["words_per_sec"] / row["results"]["plain"]["words_per_sec"])
    assert (tmp_path / "out.png").read_bytes().startswith(PNG_SIGNATURE)


@pytest.mark.slow
def test_bench_text(capsys, monkeypatch):
    from lm.data import published

    splits = published.penn_treebank()
    monkeypatch.setattr("lm.bench.text._test_sentences", lambda: splits["test"].decode().splitlines()[:5])
    cli.main(["bench", "text", "--tokens", "5000", "--json"])
    found = json.loads(capsys.readouterr().out)
    tokens = {name: row["tokens"] for name, row in found["tokenising"].items()}
    assert [tokens[name] for name in ("a tenth", "whole")] == [600, 5100]
    assert 5100 < tokens["one line"] < 5200  # each stretch of it that a split gets ends in an <eos>
    assert tokens["prose"] == pytest.approx(2000, rel=0.1)
    assert found["scoring"]["sentences"] == 5


@pytest.mark.slow
def test_bench_decode_compares_like_with_like(capsys, monkeypatch):
    monkeypatch.setattr("lm.bench.decode._REST", 0)
    cli.main(["bench", "decode", "--models", "quick", "--sentences", "20", "--seconds", "0.01", "--json"])
    cases = json.loads(capsys.readouterr().out)["cases"]
    assert [row["case"] for row in cases] == ["a step at batch 1", "a step at batch 10", "20 sentences"]
    assert all(row["speedup"] == row["onnxruntime_ms"] / row["fused_ms"] for row in cases)


@pytest.mark.slow
def test_bench_ngram_finds_the_published_perplexity(capsys):
    cli.main(["bench", "ngram", "--tokens", "20000", "--json"])
    assert json.loads(capsys.readouterr().out)["texts"]["Penn Treebank"]["test_ppl"] == pytest.approx(141.2, abs=0.5)


def test_bench_table_times_a_row_for_each_reader_and_word(capsys):
    cli.main(["bench", "table", "--rows", "65", "--words", "20", "--json"])
    found = json.loads(capsys.readouterr().out)
    distinct, copying, whole = found["seconds"].values()
    assert (found["rows"], found["words"], found["ratio"]) == (60, 20, pytest.approx(whole / (distinct + copying)))

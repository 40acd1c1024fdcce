"""`data.tokenizer=characters`."""

import json
import math

import pytest

import lm
from lm.data.config import DataConfig
from lm.data.tokenizer import Tokenizer
from lm.inference.alignment import align
from tests.support import output, results, train, write_lines

TOKENIZER = Tokenizer(DataConfig(name="text", tokenizer="characters"))


def test_a_run_of_whitespace_is_one_token_wherever_a_long_line_is_cut():
    expected = ["a", "é", "<space>", "<unk>", "<space>", "馬", "<eos>"]
    assert [*TOKENIZER.words(" aé \t<unk> 馬 "), "<eos>"] == expected
    for pieces in (["aé  <unk> 馬\n"], ["aé ", " <unk> ", "馬\n"]):
        assert [token for tokens in TOKENIZER.stream(pieces) for token in tokens] == expected
    assert "".join(TOKENIZER.join(expected)) == "aé <unk> 馬\n"


def test_a_run_reports_bits_per_character(text, tmp_path, capsys):
    run = train(tmp_path / "run", text, "data.tokenizer=characters", "trainer.max_steps=20")
    found = results(run)
    bits = found["test_tokens"] * math.log2(found["test_ppl"])
    assert found["test_bits_per_character"] == pytest.approx(bits / len((text / "test.txt").read_text()))
    assert f"{found['test_bits_per_character']:.3f} bits per character" in (run / "train.log").read_text()

    line = write_lines(tmp_path / "line.txt", ["the café"])
    evaluated = json.loads(output(capsys, "evaluate", run, "--text", line, "--json"))
    assert evaluated["bits_per_character"] == pytest.approx(math.log2(evaluated["ppl"]))

    model = lm.load(run)
    score = model.score("the cat")
    by_token = [token.surprisal for token in score.words]
    by_word = [word.surprisal for word in align(score, model.tokenizer)]
    assert by_word == pytest.approx([sum(by_token[:4]), sum(by_token[4:7]), by_token[7]])
    assert [token.surprisal for token in model.score("cat", context="the").words] == pytest.approx(by_token[4:], 1e-4)

"""`--with` and `lm.load([A, B])`: the mean of several models' probabilities."""

import json
import math

import pytest
import torch

import lm
from tests.support import output, random_model, refusal, sentences, write_lines

LINES = [*sentences(5, seed=9), "", "the zebra"]


@pytest.fixture(scope="module")
def folders(run, text, tmp_path_factory):
    """An LSTM, a pointer whose ids are in another order, and attention."""
    parent = tmp_path_factory.mktemp("members")
    pointer = ["model.head=pointer", "model.head_args.window=5"]
    reversing = random_model(parent / "b", text, *pointer, words=lambda words: words[:2] + words[:1:-1])
    return [run, reversing, random_model(parent / "c", text, "model.layer=attention")]


def mean_probabilities(members, prompt):
    each = [member.next_word_probabilities(prompt) for member in members]
    return {word: sum(own[word] for own in each) / len(each) for word in each[0]}


def test_every_way_to_a_probability_gives_the_mean(folders):
    ensemble, members = lm.load(folders), [lm.load(folder) for folder in folders]
    for line, score in zip(LINES, ensemble.score(LINES, batch_size=3, spell=False), strict=True):
        words = line.split()
        log_p, state = ensemble.start()
        for place, word in enumerate(score.words):
            expected = mean_probabilities(members, " ".join(words[:place]))
            known = word.word if word.word in expected else "<unk>"
            assert 2**-word.surprisal == pytest.approx(expected[known], rel=1e-4)
            assert word.entropy == pytest.approx(-sum(p * math.log2(p) for p in expected.values()), rel=1e-4)
            torch.testing.assert_close(log_p[0].exp(), torch.tensor(list(expected.values())))
            log_p, state = ensemble.step([ensemble.vocabulary.ids[known]], state)
    assert ensemble.next_word_probabilities("the cat") == pytest.approx(
        mean_probabilities(members, "the cat"), rel=1e-4
    )


def test_running_text_is_scored_with_every_members_state_carried_on(folders, tmp_path, capsys):
    lines = write_lines(tmp_path / "lines.txt", sentences(200, seed=3))
    others = [word for folder in folders[1:] for word in ("--with", folder)]

    def surprisals(*models):
        rows = output(capsys, "score", *models, lines, "--context", "--words").splitlines()
        return torch.tensor([float(row.split("\t")[2]) for row in rows], dtype=torch.float64)

    expected = -torch.stack([2 ** -surprisals(folder) for folder in folders]).mean(0).log2()
    torch.testing.assert_close(surprisals(folders[0], *others), expected, atol=1e-4, rtol=0)
    evaluated = json.loads(output(capsys, "evaluate", folders[0], *others, "--text", lines, "--json"))
    assert evaluated["ppl"] == pytest.approx(2 ** float(expected.mean()), rel=1e-5)


def test_a_model_with_itself_is_that_model(run, tmp_path, capsys):
    pairs = write_lines(tmp_path / "pairs.csv", ["good,bad", "the cat sees a dog,cat the a sees dog"])
    for verb, *flags in [("generate", "--temperature", 0), ("pairs", pairs), ("evaluate", "--ngram")]:
        assert output(capsys, verb, run, "--with", run, *flags) == output(capsys, verb, run, *flags)


def test_models_that_cannot_be_joined_are_refused(run, text, tmp_path):
    fewer = random_model(tmp_path / "fewer", text, "data.max_vocab=9")
    assert "have different words" in refusal("evaluate", run, "--with", fewer)
    folding = random_model(tmp_path / "folding", text, "data.lowercase=true")
    assert "split text differently" in refusal("evaluate", run, "--with", folding)
    assert "drop one of the two" in refusal("evaluate", run, "--with", run, "--dynamic")
    with pytest.raises(lm.UserError, match="not one network"):
        lm.load([run, run]).export_onnx(tmp_path / "step.onnx")

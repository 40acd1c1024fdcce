"""Minimal pairs."""

import json

import pytest

from lm import cli
from tests.support import output, refusal, write_lines

PAIRS = [
    ("the cat sees a dog", "cat the a sees dog", "order"),
    ("a sees the dog cat", "the dog sees a cat", "order"),
    ("the cat sees a gnu", "the cat sees a qxzvkq", "unknown"),
    ("the cat sees a gnu", "the cat a sees gnu", "unknown"),
]


def blimp(path):
    rows = [{"sentence_good": good, "sentence_bad": bad, "UID": name, "pairID": "0"} for good, bad, name in PAIRS]
    return write_lines(path, map(json.dumps, rows))


def test_a_tie_is_not_right_and_spelling_breaks_it(run, tmp_path, capsys):
    cli.main(["pairs", str(run), str(blimp(tmp_path / "pairs.jsonl")), "--json", "--no-spell"])
    out, err = capsys.readouterr()
    assert json.loads(out) == {
        **{"pairs": 4, "correct": 2, "accuracy": 0.5, "ties": 1, "unknown": 2},
        "paradigms": {
            "order": {"pairs": 2, "correct": 1, "accuracy": 0.5, "ties": 0, "unknown": 0},
            "unknown": {"pairs": 2, "correct": 1, "accuracy": 0.5, "ties": 1, "unknown": 2},
        },
    }
    assert err == ""
    spelled = output(capsys, "pairs", run, tmp_path / "pairs.jsonl")
    assert spelled.splitlines()[-1].split() == ["overall", "4", "3", "75.0%", "0", "2"]


def test_equal_ids_tie_wherever_they_fall_in_a_batch(run, tmp_path, capsys):
    rows = [f"{'the cat ' * (count % 70)}gnu,{'the cat ' * (count % 70)}yak" for count in range(129)]
    table = write_lines(tmp_path / "ties.csv", ["good,bad", "the cat,cat the", *rows])
    found = json.loads(output(capsys, "pairs", run, table, "--json", "--no-spell"))
    assert (found["ties"], found["correct"], list(found["paradigms"])) == (129, 1, ["ties"])


@pytest.mark.parametrize("header", ["good,bad,paradigm", "Sentence_Good\tsentence_bad \tuid", "GOOD;BAD;UID"])
def test_a_table_gives_what_blimps_layout_does(header, run, tmp_path, capsys):
    delimiter = next(character for character in ",\t;" if character in header)
    table = write_lines(tmp_path / "table", [header, *map(delimiter.join, PAIRS)])
    assert output(capsys, "pairs", run, table) == output(capsys, "pairs", run, blimp(tmp_path / "blimp"))


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([], "is empty"),
        (["good,bad"], "only a header"),
        (["right,wrong", "a,b"], "or good, only right, wrong; name two with --good COLUMN --bad COLUMN"),
        (["good,bad,paradigm", "a,b,order", "c,d,"], "line 3: paradigm is empty"),
        (["good,wrong", "a,b"], "line 2 has no column bad"),
        (["good,bad", "a,b", "a,"], "line 3: bad is empty"),
        (['{"good": "a", "bad": "b"}', '{"good": "a"}'], "line 2 has no column bad"),
        (['{"good": "a", "bad": "b"}', '{"good": '], "line 2: not a JSON object"),
    ],
)
def test_a_bad_file_gets_one_line(lines, words, run, tmp_path):
    assert words in refusal("pairs", run, write_lines(tmp_path / "pairs", lines))


def test_other_names_of_columns_and_of_one_paradigm_give_the_same(run, tmp_path, capsys):
    expected = output(capsys, "pairs", run, blimp(tmp_path / "blimp"))
    rows = [{"good_sentence": good, "bad_sentence": bad, "phenomenon": name} for good, bad, name in PAIRS]
    rows[1]["phenomenon"] = " ORDER"
    assert output(capsys, "pairs", run, write_lines(tmp_path / "named.jsonl", map(json.dumps, rows))) == expected
    table = write_lines(tmp_path / "own.csv", ["right,wrong,paradigm", *map(",".join, PAIRS)])
    assert output(capsys, "pairs", run, table, "--good", "right", "--bad", "wrong") == expected
    assert "give both" in refusal("pairs", run, table, "--good", "right")


def test_a_pair_may_be_two_lines(run, tmp_path, capsys):
    def summary(lines, *flags):
        return output(capsys, "pairs", run, write_lines(tmp_path / "pairs.txt", lines), *flags)

    expected = summary(["good,bad", *(f"{good},{bad}" for good, bad, _ in PAIRS)])
    assert summary(f"True\t{good}\nFalse\t{bad}" for good, bad, _ in PAIRS) == expected
    assert summary(f"False\t{bad}\nTrue\t{good}\n" for good, bad, _ in PAIRS) == expected
    assert summary((f"{good}\n{bad}" for good, bad, _ in PAIRS), "--alternate", "good-first") == expected
    assert summary((f"{bad}\n{good}" for good, bad, _ in PAIRS), "--alternate", "bad-first") == expected
    assert "add --alternate good-first or bad-first" in refusal("pairs", run, tmp_path / "pairs.txt")
    assert "has no partner" in refusal("pairs", run, write_lines(tmp_path / "odd", "abc"), "--alternate", "bad-first")
    assert "line 1: this pair lacks" in refusal("pairs", run, write_lines(tmp_path / "same", ["True\ta", "True\tb"]))

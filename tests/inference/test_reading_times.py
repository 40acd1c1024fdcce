"""Stories, words as a reader saw them, and tables with one word a row."""

import csv
import io
import json
import math
import random

import pytest

import lm
from lm.cli import score as score_command
from lm.inference.alignment import _owners_by_matching
from tests.support import book, output, refusal, sentences, train, write_lines

STORIES = {
    "1": ['"Don\'t say the cat," said Mr. Zebra.', "The dog sees 3.5 fish!", "A cat"],
    "2": ["“Hello” hears a café.", "The fish likes NA, null."],
}


@pytest.fixture(scope="module", params=["whitespace", "words", "sentencepiece", "basic_english"])
def prose_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prose")
    path = write_lines(folder / "book.txt", [book(60)])
    options = ["data=prose", f"data.tokenizer={request.param}", "data.max_vocab=330", "trainer.max_steps=20"]
    return train(folder / "run", path, *options)


def json_rows(capsys, *words):
    return [json.loads(row) for row in output(capsys, "score", *words, "--json").splitlines()]


def as_stream(model, lines):
    result = model.evaluate(lines)
    return -result.tokens * math.log(result.ppl)


@pytest.mark.parametrize("at_once", [1, 3, 100])
def test_a_line_continues_the_one_before_until_a_blank_or_a_new_file(at_once, run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(score_command, "_LINES_AT_ONCE", at_once)
    model, (a, b, c, d) = lm.load(run), sentences(4, seed=3)
    path = write_lines(tmp_path / "story", [a, b, c, " ", d, a, "", "", b, c])
    found = [row["logprob"] for row in json_rows(capsys, run, path, path, "--context")]
    assert found[:10] == pytest.approx(found[10:], abs=1e-5)
    for first, story in ((0, [a]), (0, [a, b, c]), (4, [d, a]), (8, [b, c])):
        assert sum(found[first : first + len(story)]) == pytest.approx(as_stream(model, story), abs=1e-4)
    assert found[3] == pytest.approx(model.score("").logprob, abs=1e-5)
    assert found[1] == pytest.approx(model.score(b, context=f"{a}\n").logprob, abs=1e-4)
    assert found[1] != pytest.approx(model.score(b).logprob, abs=1e-3)


def test_a_new_value_in_the_group_column_starts_afresh(run, tmp_path, capsys):
    a, b = sentences(2, seed=3)
    table = write_lines(tmp_path / "table", ["Item,text", f"1,{a}", f"1,{b}", f"2,{b}"])
    rows = json_rows(capsys, run, table, "--column", "text", "--context", "--group", "item")
    model = lm.load(run)
    expected = [model.score(a), model.score(b, context=f"{a}\n"), model.score(b)]
    assert [row["logprob"] for row in rows] == pytest.approx([line.logprob for line in expected], abs=1e-4)
    assert "no column story; name one of: Item" in refusal(
        "score", run, table, "--column=text", "--context", "--group=story"
    )
    assert "add --context" in refusal("score", run, table, "--column=text", "--group=item")
    assert "with --column" in refusal("score", run, table, "--context", "--group=item")


@pytest.mark.parametrize("spell", [[], ["--no-spell"]])
def test_aligned_words_are_as_written_and_sum_to_the_line(spell, prose_run, tmp_path, capsys):
    lines = [*STORIES["1"], *STORIES["2"], "", "  İ \u2003 <unk>x ; 😀 馬馬\t"]
    path = write_lines(tmp_path / "lines", lines)
    model = lm.load(prose_run)
    for row, line in zip(json_rows(capsys, prose_run, path, "--words", "--align", *spell), lines, strict=True):
        assert [(word["index"], word["word"]) for word in row["words"]] == list(enumerate([*line.split(), "<eos>"], 1))
        assert sum(word["surprisal"] for word in row["words"]) * math.log(2) == pytest.approx(-row["logprob"])
        if model.description.data.has_pieces:  # there a word also pays for ending
            continue
        for count, word in enumerate(row["words"][:-1]):
            alone = model.score(word["word"], context=" ".join(line.split()[:count]), spell=not spell)
            assert word["surprisal"] == pytest.approx(sum(token.surprisal for token in alone.words[:-1]), abs=1e-3)
            assert word["oov"] == bool(alone.oov)
    assert output(capsys, "score", prose_run, path, "--align", "--header").startswith(
        "line\tindex\tword\tsurprisal\toov\n"
    )


def test_a_word_of_pieces_pays_for_ending(tmp_path, capsys):
    endings = ["", "s", "ed", "er", "ing"]
    stems = ["walk", "talk", "jump", "look", "play", "work", "kick", "lift"]
    generator = random.Random(0)
    lines = [" ".join(generator.choice(stems) + generator.choice(endings) for _ in range(5)) for _ in range(300)]
    options = ["model=quick", "model.sampled_words=0", "data.tokenizer=sentencepiece", "data.max_vocab=300"]
    run = train(tmp_path / "run", write_lines(tmp_path / "text", lines), *options, "model.epochs=1")
    model = lm.load(run)
    words = [stem + ending for stem in stems for ending in endings]
    rows = json_rows(capsys, run, write_lines(tmp_path / "items", [f"jump {word} look" for word in words]), "--align")

    def chance_of_break(before):
        chances = model.next_word_probabilities(before).items()
        return sum(chance for piece, chance in chances if piece.startswith(("\u2581", "<eos>", "<unk>")))

    uncharged = []
    for word, row in zip(words, rows, strict=True):
        uncharged.append(2 ** -sum(piece.surprisal for piece in model.score(word, context="jump").words[:-1]))
        expected = uncharged[-1] * chance_of_break(f"jump {word}") / chance_of_break("jump")
        assert 2 ** -row["words"][1]["surprisal"] == pytest.approx(expected, rel=1e-3)
        assert row["logprob"] == pytest.approx(model.score(row["text"]).logprob, abs=1e-4)
    assert sum(2 ** -row["words"][1]["surprisal"] for row in rows) <= 1


def test_tokens_that_depend_on_their_neighbours_still_find_their_word(run):
    tokens = ["a", "Mr", ".", "b", "c"]
    assert _owners_by_matching(tokens, ["a", "Mr.", "b", "dropped", "c"], lm.load(run).tokenizer) == [0, 1, 1, 2, 4]


def word_rows():
    return [
        [word, str(zone), item]
        for item, lines in STORIES.items()
        for zone, word in enumerate(" ".join(lines).split(), start=1)
    ]


def test_a_table_of_words_comes_back_with_its_texts_surprisals(prose_run, tmp_path, capsys):
    rows = sorted(word_rows(), key=lambda row: int(row[1]))  # the texts take turns
    table = write_lines(tmp_path / "words.tok", map("\t".join, [["word", "zone", "item"], *rows]))
    found = json_rows(capsys, prose_run, table, "--word-column", "word", "--group", "item", "--position", "zone")
    assert [[row["word"], row["zone"], row["item"]] for row in found] == rows
    for item, lines in STORIES.items():
        expected = []
        for line in json_rows(capsys, prose_run, write_lines(tmp_path / "story", lines), "--align", "--context"):
            *words, eos = line["words"]
            for word in words:
                expected += [word["surprisal"], word["oov"], eos["surprisal"] if word is words[-1] else None]
        own = [row[name] for row in found if row["item"] == item for name in ("surprisal", "oov", "eos_surprisal")]
        assert own == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "dialect", [{}, {"delimiter": ";"}, {"delimiter": "\t"}, {"delimiter": "\t", "quoting": csv.QUOTE_ALL}]
)
def test_a_table_of_words_may_be_saved_in_any_way(dialect, run, tmp_path, capsys):
    rows = [["word", "zone", "item"], *word_rows(), ["", "", "2"], ["two words", "last", "2"]]
    options = ["--word-column", "WORD", "--group", "item"]
    clean = output(capsys, "score", run, write_lines(tmp_path / "clean", map("\t".join, rows)), *options)
    with (tmp_path / "saved").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    assert output(capsys, "score", run, tmp_path / "saved", *options) == clean
    back = list(csv.reader(io.StringIO(clean), delimiter="\t"))
    assert [row[:3] for row in back] == rows
    assert back[0][3:] == ["surprisal", "oov", "eos_surprisal"] and back[-2][3:] == ["", "", ""]


def test_a_bad_table_of_words_gets_one_line(run, tmp_path):
    table = write_lines(tmp_path / "table", ["word\titem", "the\t1", "cat\t1\tstray"])
    assert "no column token; name one of: word, item" in refusal("score", run, table, "--word-column=token")
    assert f"{table}, line 3: more cells" in refusal("score", run, table, "--word-column=word")
    write_lines(table, ["word\titem", "the\t1"])
    assert "no column story" in refusal("score", run, table, "--word-column=word", "--group=story")
    assert "with --word-column" in refusal("score", run, table, "--column=word", "--position=item")
    assert "has no rows" in refusal("score", run, write_lines(table, ["word\titem"]), "--word-column=word")

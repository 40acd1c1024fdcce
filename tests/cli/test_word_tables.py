"""Tables of words as experimenters keep them: several readers, several groups, any order, and Excel's quoting."""

import csv
import io
import json
import random

import pytest

from lm import cli
from tests.support import output, refusal, write_lines

TEXTS = {"1": "the cat sees a dog again today the fish likes a cat", "2": "a dog hears the fish"}
WORDS = [[item, str(zone), word] for item, text in TEXTS.items() for zone, word in enumerate(text.split(), start=1)]
BY_READER = [[reader, *row] for reader in ("r1", "r2") for row in WORDS]
BY_WORD = [[reader, *row] for row in WORDS for reader in ("r1", "r2")]
HEADER = ["reader", "item", "zone", "word"]
GROUPED = ["--word-column", "word", "--group", "item"]


@pytest.fixture
def table(tmp_path):
    return lambda *rows: write_lines(tmp_path / "table.tsv", map("\t".join, rows))


@pytest.fixture
def score(run, capsys):
    return lambda *words: list(csv.reader(io.StringIO(output(capsys, "score", run, *words)), delimiter="\t"))[1:]


@pytest.mark.parametrize("rows", [BY_READER, BY_WORD, random.Random(0).sample(BY_WORD, len(BY_WORD)), BY_READER[3:]])
def test_with_a_position_every_reader_gets_the_figures_of_one_reading(rows, table, score):
    once = {(item, zone): figures for item, zone, *figures in score(table(HEADER[1:], *WORDS), *GROUPED)}
    found = score(table(HEADER, *rows), *GROUPED, "--position", "zone")
    assert [row[:4] for row in found] == rows
    for _, item, zone, word, surprisal, *others in found:
        assert (word, float(surprisal)) == (once[item, zone][0], pytest.approx(float(once[item, zone][1]), abs=1e-5))
        assert bool(others[1]) == bool(once[item, zone][3])


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *BY_READER],
        [HEADER, *BY_WORD],
        [HEADER, *sorted(BY_READER, key=lambda row: row[1])],
        [HEADER, *sorted(BY_READER[1:], key=lambda row: row[1])],
        [HEADER, *BY_READER[:12], *BY_READER[17:21], *BY_READER[25:29]],
        [["item", "word"], *([item, word] for _, item, _, word in BY_WORD)],
        [HEADER[1:], *sorted(WORDS, key=lambda row: (row[0], row[1]))],
    ],
    ids=["by reader", "by word", "by item", "a row missing", "several missing", "no zone", "zones sorted as text"],
)
def test_without_a_position_such_a_table_is_refused(rows, table, run):
    assert "--position" in refusal("score", run, table(*rows), *GROUPED)


def test_a_short_text_that_repeats_a_phrase_among_others_is_read(table, score):
    rows = [[item, word] for item, text in (TEXTS | {"3": "the cat the cat"}).items() for word in text.split()]
    assert [row[:2] for row in score(table(["item", "word"], *rows), *GROUPED)] == rows


def test_a_text_is_the_rows_that_share_every_group(table, score, run):
    rows = [
        [item, kind, str(region), text]
        for item in "12"
        for kind in "ab"
        for region, text in enumerate(["the cat", "sees"])
    ]
    rows[3][3] = "see"
    path = table(["item", "condition", "region", "text"], *rows)
    groups = ["--group", "item", "--group", "condition"]
    for flags in (["--word-column", "text"], ["--column", "text", "--context"]):
        starts = [float(row[4]) for row in score(path, *flags, *groups, "--header")[::2]]
        assert starts == pytest.approx([starts[0]] * 4, abs=1e-5)
    message = refusal("score", run, path, "--word-column=text", "--group=item", "--position=region")
    assert "line 5: region 1 is 'see' here, but 'sees' in another row; add a --group" in message
    assert "add a --group" in refusal("score", run, path, "--word-column=text", "--group=item")
    assert "--position needs numbers" in refusal("score", run, path, "--word-column=text", "--position=condition")


@pytest.mark.parametrize("flags", [["--column=a", "--column=b"], ["--encoding=utf-8", "--encoding=cp1252"]])
def test_no_flag_that_is_given_twice_is_dropped(flags, run, capsys):
    with pytest.raises(SystemExit):
        cli.main(["score", str(run), *flags])
    assert f"{flags[0].partition('=')[0]} is given twice" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [["--word-column=word"], ["--column=word", "--context"]])
def test_merged_cells_are_refused(flags, table, run):
    path = table(["item", "word"], ["1", "the"], ["", "cat"], ["2", "a"], ["", "dog"])
    assert "item is empty" in refusal("score", run, path, *flags, "--group=item")


@pytest.mark.parametrize("others", [[], ["1"], ["300,5"]], ids=["one column", "tabs", "decimal commas"])
@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["The", '"cat,"', '"however,"', '"""sees"""'], ["The", "cat,", "however,", '"sees"']),
        (['"cat,"', "were;", '"a;b"'], ["cat,", "were;", "a;b"]),
        (["The", "cat,", '"""sees"""'], ["The", "cat,", '"sees"']),
        (["The", '"cat,"', "however,"], None),
        (["The", '"cat,"', '"sees'], None),
        (["The", '"cat"', "sees"], None),
    ],
)
def test_quotes_belong_to_the_words_unless_the_whole_file_is_a_spreadsheets(cells, words, others, table, score):
    path = table(["word", *["item"] * len(others)], *([cell, *others] for cell in cells))
    assert [row[0] for row in score(path, "--word-column=word")] == (words or cells)


STORY = "the cat sees a dog again today"


def numbered(*zones, item="1", first=1):
    return [[item, str(zone), STORY.split()[zone - first]] for zone in zones]


@pytest.mark.parametrize(
    ("rows", "flags", "words"),
    [
        (numbered(1, 2, 3, 5, 6, 7), ["--position", "zone"], "item 1 has no word between zone 3 and 5"),
        (numbered(2, 3, 4), ["--position", "zone"], "item 1 starts at zone 2"),
        (numbered(0, 1, first=0) + numbered(1, 2, item="2"), ["--position", "zone"], "item 2 starts at zone 1"),
        (numbered(1, 2, 3, 5, 6, 7), [], "zone skips numbers"),
        (numbered(2, 3, 4) + numbered(2, 3, 4, item="2"), [], "zone skips numbers"),
    ],
)
def test_a_text_with_words_missing_is_refused(rows, flags, words, run, table):
    message = refusal("score", run, table(HEADER[1:], *rows), *GROUPED, *flags)
    assert words in message
    assert "--text-column" in message


def test_a_text_may_start_where_another_ends(table, score):
    rows = numbered(1, 2, 3) + numbered(4, 5, item="2")
    assert len(score(table(HEADER[1:], *rows), *GROUPED, "--position", "zone")) == 5


@pytest.mark.parametrize("first", [0, 1])
def test_with_the_whole_text_words_may_lack_rows(first, run, table, score):
    whole = [float(row[3]) for row in score(table(HEADER[1:], *numbered(*range(1, 8))), *GROUPED)]
    flags = [*GROUPED, "--position", "zone", "--text-column", "story"]
    rows = [[*row, STORY] for row in numbered(4 + first, 1 + first, 4 + first, first=first)]
    rows[1][2] = "Cat,"
    found = score(table([*HEADER[1:], "story"], *rows), *flags)
    assert [float(row[4]) for row in found] == pytest.approx([whole[4], whole[1], whole[4]], abs=1e-5)
    rows[1][2] = "fish"
    assert "'fish' is not word" in refusal("score", run, table([*HEADER[1:], "story"], *rows), *flags)


@pytest.mark.parametrize(
    "lines",
    [
        ['"item"\t"sentence"', '"1"\t7\t"the \\"cat\\" sees"', '"2"\t8\t"a, dog"'],
        ['"item" "sentence"', '"1" 7 "the \\"cat\\" sees"', '"2" 8 "a, dog"'],
        ['"item" "sentence"', '7 "the \\"cat\\" sees"', '8 "a, dog"'],
        ["item\tsentence", '1\t7\tthe "cat" sees', "2\t8\ta, dog"],
    ],
)
def test_a_table_of_rs_has_its_columns_in_place(lines, run, tmp_path, capsys):
    path = write_lines(tmp_path / "table.txt", lines)
    rows = map(json.loads, output(capsys, "score", run, path, "--column", "sentence", "--json").splitlines())
    assert [(row["item"], row["text"]) for row in rows] == [("7", 'the "cat" sees'), ("8", "a, dog")]
    rows = map(json.loads, output(capsys, "score", run, path, "--word-column", "sentence", "--json").splitlines())
    assert [(row["item"], row["sentence"]) for row in rows] == [("7", 'the "cat" sees'), ("8", "a, dog")]


@pytest.mark.parametrize(
    "lines",
    [
        ['"item"\t"sentence"\t"note"', '"1"\t7\t"the cat"\t""'],
        ["item\tsentence\tnote", "1\t7\tthe cat\t"],
        ['"item","sentence"', '"7","the cat",""'],
    ],
)
def test_an_empty_last_cell_moves_no_column(lines, run, tmp_path, capsys):
    row = json.loads(output(capsys, "score", run, write_lines(tmp_path / "t", lines), "--column", "sentence", "--json"))
    assert (row["item"], row["text"]) == ("7", "the cat")


def test_a_column_without_a_name_is_not_taken_for_rs_row_names(run, tmp_path):
    path = write_lines(tmp_path / "t.csv", ['"item","sentence"', '"1","the cat",0.3'])
    assert "more cells than the header" in refusal("score", run, path, "--column", "sentence")

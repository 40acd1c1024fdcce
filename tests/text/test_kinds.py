"""Files whose extension says that they are not plain text."""

import datetime
import gzip
import zipfile

import openpyxl
import pytest

from lm import UserError
from lm.text.kinds import sheet_as_csv
from tests.support import arguments, output, refusal, sentences, write_lines
from tests.text.test_layouts import token_hashes


def treebank(lines, with_text):
    for number, line in enumerate(lines):
        yield f"# sent_id = {number}"
        if with_text:
            yield f"# text = {line}"
        for place, word in enumerate(line.split(), start=1):
            yield f"{place}\t{word}\t_\tX\t_\t_\t0\tdep\t_\t_"
        yield ""


def workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.create_sheet("notes").append(["text"])
    book.active = 1
    book.save(path)
    return path


@pytest.mark.parametrize("with_text", [True, False])
def test_a_treebank_gives_its_sentences(with_text, run, tmp_path, capsys):
    plain = write_lines(tmp_path / "plain.txt", sentences(60))
    trees = write_lines(tmp_path / "trees.conllu", treebank(sentences(60), with_text))
    assert token_hashes(trees) == token_hashes(plain)
    assert output(capsys, "score", run, trees) == output(capsys, "score", run, trees, "--prose")
    assert output(capsys, "score", run, trees) == output(capsys, "score", run, plain)


def test_a_treebanks_ranges_and_spacing_give_the_written_sentence(run, tmp_path, capsys):
    tokens = [("1", "I", "_"), ("2-3", "can't", "SpaceAfter=No"), ("2", "ca", "_"), ("3", "n't", "_")]
    tokens += [("3.1", "go", "_"), ("4", ".", "_")]
    rows = [f"{number}\t{form}\t_\t_\t_\t_\t_\t_\t_\t{misc}" for number, form, misc in tokens]
    assert output(capsys, "score", run, write_lines(tmp_path / "a.conllu", rows)).startswith("I can't.\t")
    assert "not valid CoNLL-U" in refusal("score", run, write_lines(tmp_path / "b.conllu", ["the cat"]))


def test_a_workbooks_first_sheet_is_read_as_its_csv_is(run, tmp_path, capsys):
    rows = [["My items"], [], ["id", "text", "day"], [1, 'the "cat", too', datetime.date(2024, 2, 1)], [2.5, "a\ndog"]]
    sheet = workbook(tmp_path / "items.XLSX", rows)
    table = write_lines(tmp_path / "items.csv", ["id,text,day", '1,"the ""cat"", too",2024-02-01', '2.5,"a', 'dog",'])
    for flag in ("--column", "--word-column"):
        assert output(capsys, "score", run, sheet, flag, "text") == output(capsys, "score", run, table, flag, "text")
    corpus = workbook(tmp_path / "corpus.xlsx", [["text"], *([line] for line in sentences(60))])
    assert token_hashes(corpus, column="text") == token_hashes(write_lines(tmp_path / "plain", sentences(60)))
    assert "not a workbook" in refusal("score", run, write_lines(tmp_path / "bad.xlsx", ["a"]), "--column=text")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("captions.srt", "1\n00:00:01,000 --> 00:00:02,000\nthe cat\n", "is subtitles (.srt)"),
        ("page.HTML.gz", "<p>the cat</p>\n", "is HTML (.html)"),
        ("items.csv", "id,text\n1,the cat\n", "with the columns id, text"),
        ("items.jsonl", '{"id": 1, "text": "the cat"}\n', "with the columns id, text"),
    ],
)
def test_markup_is_refused_by_name_and_a_table_with_its_columns(name, content, words, run, tmp_path, capsys):
    path = tmp_path / name
    path.write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    assert words in refusal("score", run, path)
    assert words in refusal("evaluate", run, "--text", path)
    assert words in refusal("train", *arguments(tmp_path / "run", path))
    assert output(capsys, "score", run, path, "--as-written").count("\n") == content.count("\n")


def test_a_workbook_is_read_as_it_is_seen(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["old"])
    book.active.sheet_state = "hidden"
    sheet = book.create_sheet("shown")
    sheet.append(["one_x000D_\ntwo", "_xD83D__xDE00_"])
    book.active = 1
    book.save(tmp_path / "a.xlsx")
    assert "".join(sheet_as_csv(tmp_path / "a.xlsx")) == '"one\ntwo","\U0001f600"\n'

    sheet.append(["=A1"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="a formula with no saved value in cell A2"):
        list(sheet_as_csv(tmp_path / "a.xlsx"))

    with zipfile.ZipFile(tmp_path / "a.xlsx") as unsaved, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as saved:
        for name in unsaved.namelist():  # As Excel saves a formula whose value is an empty text.
            saved.writestr(name, unsaved.read(name).replace(b'<c r="A2">', b'<c r="A2" t="str">'))
    assert "".join(sheet_as_csv(tmp_path / "b.xlsx")).endswith('\n""\n')

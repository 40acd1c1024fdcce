"""Corpora as they are downloaded: shards, Parquet, archives, and marks between documents."""

import json
import shutil
import tarfile
import zipfile

import openpyxl
import pyarrow.parquet
import pytest

from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.system.errors import UserError
from lm.text import archives
from tests.support import output, refusal, write_lines, zipf_lines

LINES = zipf_lines(240)
SPLITS = {"train": LINES[:200], "validation": LINES[200:220], "test": LINES[220:]}


def load(path, name="text", **options):
    return load_corpus(DataConfig(name=name, path=str(path), **options))


def tokens(path, **options):
    corpus = load(path, **options)
    return corpus.vocabulary.digest(), corpus.token_hashes


def write_rows(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [{"id": number, "text": line} for number, line in enumerate(lines)]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=7)
    else:
        write_lines(path, map(json.dumps, rows))
    return path


def write_shards(folder, extension, splits=SPLITS):
    for split, lines in splits.items():
        for number, half in enumerate([lines[: len(lines) // 2], lines[len(lines) // 2 :]]):
            write_rows(folder / f"{split}-0000{number}-of-00002.{extension}", half)


@pytest.fixture
def plain(tmp_path):
    for split, lines in SPLITS.items():
        write_lines(tmp_path / "plain" / f"{split}.txt", lines)
    return tmp_path / "plain"


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
@pytest.mark.parametrize(("inner", "given"), [("", ""), ("data", ""), ("data", "data/*"), ("en", "")])
def test_shards_are_the_splits_that_they_are_named_as(extension, inner, given, plain, tmp_path):
    write_shards(tmp_path / "set" / inner, extension)
    write_lines(tmp_path / "set/README.md", ["A data set."])
    write_lines(tmp_path / "set/dataset_infos.json", ["{}"])
    assert tokens(tmp_path / "set" / given, column="text") == tokens(plain)


def test_a_data_set_with_only_a_training_split_is_split_by_us(plain, tmp_path):
    write_shards(tmp_path / "set/data", "parquet", {"train": SPLITS["train"]})
    write_lines(tmp_path / "set/README.md", ["A data set."])
    assert tokens(tmp_path / "set", column="text") == tokens(plain / "train.txt")


@pytest.mark.parametrize(("given", "split"), [("test", "test"), ("validation", "valid")])
def test_a_data_set_with_two_splits_gets_the_third_from_its_training_text(given, split, tmp_path):
    write_shards(tmp_path, "jsonl", {"train": LINES[:200], given: LINES[200:]})
    sizes = {name: len(ids) for name, ids in load(tmp_path, column="text").ids.items()}
    assert sizes.pop(split) == sum(len(line.split()) + 1 for line in LINES[200:])
    assert sum(sizes.values()) == sum(len(line.split()) + 1 for line in LINES[:200]) and all(sizes.values())


def test_a_folder_called_data_hides_no_document(tmp_path):
    write_lines(tmp_path / "book.txt", LINES[:200])
    write_lines(tmp_path / "data/train.txt", LINES[200:])
    assert sum(map(len, load(tmp_path).ids.values())) == sum(len(line.split()) + 1 for line in LINES)


@pytest.mark.parametrize("given", ["", "**/*.txt"])
@pytest.mark.parametrize(
    "names",
    [
        ["test.txt"],
        ["dev_set.txt"],
        ["more/valid-01.txt"],
        ["more/test/x.txt"],
        ["x_test_v2.txt", "x_train_v2.txt"],
        ["heldout.txt"],
        ["newsTest.txt", "newsTrain.txt"],
        ["test_matched-0.txt", "train-0.txt"],
    ],
)
def test_a_held_out_file_among_documents_is_not_trained_on(names, given, tmp_path):
    for number, name in enumerate(["a.txt", "b.txt", "c.txt", *names]):
        write_lines(tmp_path / name, LINES[number::5])
    with pytest.raises(UserError, match=f"{names[0]} is named as a validation or test split"):
        load(tmp_path / given)
    load(tmp_path / given, rules=2)


def test_a_book_may_have_test_in_its_title(tmp_path, capsys):
    for number, name in enumerate(["the_acid_test.txt", "testament.txt", "devil.txt"]):
        write_lines(tmp_path / name, LINES[number::3])
    load(tmp_path)
    assert "the_acid_test.txt as a document like the others" in capsys.readouterr().err


def test_the_commands_read_parquet_as_json_lines(run, tmp_path, capsys):
    files = [write_rows(tmp_path / name, ["the cat", "a\ndog", None]) for name in ("a.parquet", "a.jsonl")]
    for words in (["score", run, "--column", "text"], ["evaluate", run, "--column", "TEXT", "--text"]):
        assert output(capsys, *words, files[0]) == output(capsys, *words, files[1])
    assert "with the columns id, text; name the text's with --column" in refusal("score", run, files[0])
    files[0].write_bytes(files[0].read_bytes()[:-20])
    assert "is not a Parquet file that can be read" in refusal("score", run, files[0], "--column", "text")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_is_the_folder_that_it_holds(kind, plain, tmp_path):
    for number in range(3):
        write_lines(tmp_path / f"books/{number}/text", LINES[number::3])
    write_lines(tmp_path / "books/__MACOSX/._text", ["litter"])
    write_shards(tmp_path / "set/data", "parquet")
    for name, column in [("plain", None), ("books", None), ("set", "text")]:
        archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, name)
        in_archive = tokens(archive, column=column, min_count=3)  # first, so that the cache is cold
        assert in_archive == tokens(tmp_path / name, column=column, min_count=3, encoding="utf8")


def test_a_member_is_not_written_to_its_own_path(plain, tmp_path):
    (tmp_path / "inner").mkdir()
    with zipfile.ZipFile(tmp_path / "inner/a.zip", "w") as archive:
        archive.writestr("../escaped.txt", "\n".join(SPLITS["train"]))
    assert tokens(tmp_path / "inner/a.zip") == tokens(plain / "train.txt")
    assert not list(tmp_path.rglob("escaped.txt"))


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_that_expands_too_far_or_is_damaged_is_refused(kind, plain, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_ANY_MAY_HOLD", 100_000)
    write_lines(tmp_path / "large/a.txt", ["a"] * 500_000)
    with pytest.raises(UserError, match="expands to over 100 times its size"):
        load(shutil.make_archive(tmp_path / "large", kind, tmp_path / "large"))
    archive = tmp_path / shutil.make_archive(tmp_path / "whole", kind, plain)
    whole = archive.read_bytes()
    for damaged in (whole[:-30], whole[:900] + b"damage" + whole[906:]):
        archive.write_bytes(damaged)
        with pytest.raises(UserError, match=r"cannot read .*whole.*; fetch it again"):
            load(archive)


def test_the_commands_read_an_archive_of_one_file(run, text, tmp_path, capsys):
    with tarfile.open(tmp_path / "one.tgz", "w:gz") as archive:
        archive.add(text / "test.txt", "test.txt")
    assert output(capsys, "score", run, tmp_path / "one.tgz") == output(capsys, "score", run, text / "test.txt")
    assert "holds 3 files, where one is needed" in refusal(
        "score", run, shutil.make_archive(tmp_path / "all", "zip", text)
    )


@pytest.mark.parametrize("name", ["text", "prose"])
@pytest.mark.parametrize(
    "marked", ['<doc id="1" url="a?b=1" title="A b">\n{}\n</doc>', "{}\n<|endoftext|>", "{}<|endoftext|>"]
)
def test_a_mark_between_documents_is_no_word(name, marked, tmp_path):
    documents = [f"{line.capitalize()}." for line in LINES]
    with_marks = write_lines(tmp_path / "marked.txt", map(marked.format, documents))
    without = write_lines(tmp_path / "plain.txt", (f"{document}\n" for document in documents))
    assert tokens(with_marks, name=name, tokenizer="words") == tokens(without, name=name, tokenizer="words")


def test_a_saved_run_keeps_the_sheet_that_it_was_trained_on(plain, tmp_path):
    book = openpyxl.Workbook()
    book.active.sheet_state = "hidden"
    book.create_sheet()
    for sheet, lines in zip(book.worksheets, [SPLITS["train"], LINES[100:]], strict=True):
        for line in ["text", *lines]:
            sheet.append([line])
    book.active = 1
    book.save(tmp_path / "a.xlsx")
    assert tokens(tmp_path / "a.xlsx", column="text", rules=2) == tokens(plain / "train.txt", rules=2)

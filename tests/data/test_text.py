"""Text as people save it, and text that cannot be read."""

import gzip
import unicodedata

import pytest

from lm import cli
from lm.data import reading
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.system.errors import UserError
from tests.support import sentences, write_lines

CLEAN = "".join(f"{line}\n" for line in sentences(40))
FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "joined files": b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(keepends=True)),
    "utf-16-le": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN[:-1].encode(),
    "blank lines": ("\n" + CLEAN.replace("\n", "\n \n\n")).encode(),
    "tabs": CLEAN.replace(" ", "\t").encode(),
    "doubled spaces": CLEAN.replace(" ", "  ").encode(),
    "non-breaking spaces": CLEAN.replace(" ", "\xa0").encode(),
    "nfd": unicodedata.normalize("NFD", CLEAN).encode(),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
}


def corpus_of(path, **options):
    return load_corpus(DataConfig(name="text", path=str(path), **options))


def tokens(corpus, split):
    return [corpus.vocabulary.words[index] for index in corpus.ids[split]]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_trains_and_scores_as_the_clean_file(form, run, tmp_path, capsys):
    (tmp_path / "clean").write_bytes(CLEAN.encode())
    (tmp_path / "saved").write_bytes(FORMS[form])
    clean, saved = corpus_of(tmp_path / "clean"), corpus_of(tmp_path / "saved")
    assert (saved.vocabulary.words, saved.token_hashes) == (clean.vocabulary.words, clean.token_hashes)
    outputs = []
    for name in ("clean", "saved"):
        cli.main(["evaluate", str(run), "--text", str(tmp_path / name)])
        cli.main(["score", str(run), str(tmp_path / name)])
        evaluated, *rows = capsys.readouterr().out.splitlines()
        rows = [row.split("\t") for row in rows if not row.startswith("\t")]
        outputs.append((evaluated, [(row[0], *row[2:]) for row in rows], [float(row[1]) for row in rows]))
    assert outputs[1] == (*outputs[0][:2], pytest.approx(outputs[0][2], abs=1e-4))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [1, 7])
def test_it_does_not_matter_where_blocks_end(form, size, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", size)
    lines = [" ".join(line.split()) for block in reading.read_lines(FORMS[form]) for line in block]
    assert list(filter(None, lines)) == CLEAN.splitlines()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"one\r\ntwo\rcaf\xe9\n", r"bad, line 3: not valid utf-8; try data.encoding=cp1252"),
        ("plain words\n".encode("utf-16-le"), "data.encoding=utf-16-le"),
        (bytes(range(256)) * 9, "binary"),
        (gzip.compress(CLEAN.encode())[:-20], "damaged gzip"),
    ],
)
def test_unreadable_files_name_the_cause(content, words, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(UserError, match=words):
        corpus_of(tmp_path / "bad")


def test_options_shape_the_vocabulary(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("Café, Café, one two two two\n".encode("cp1252") * 19 + b"last\n")

    def words(**options):
        return corpus_of(path, encoding="cp1252", **options).vocabulary.words[2:]

    assert words() == ["two", "Café,", "one"]  # "last" is in the test split alone
    assert words(lowercase=True, max_vocab=4) == ["two", "café,"]
    assert words(min_count=19) == ["two", "Café,"]
    assert words(tokenizer="basic_english") == ["two", "café", ",", "one"]
    with pytest.raises(UserError, match="not a text encoding"):
        corpus_of(path, encoding="base64")


def test_a_file_is_split_by_contiguous_lines(tmp_path):
    corpus = corpus_of(write_lines(tmp_path / "text", ["a b c"] * 90 + ["a"] * 5 + ["unseen b"] * 5))
    assert tokens(corpus, "train") == ["a", "b", "c", "<eos>"] * 90
    assert tokens(corpus, "valid") == ["a", "<eos>"] * 5
    assert tokens(corpus, "test") == ["<unk>", "b", "<eos>"] * 5
    assert corpus.unknown == {"train": 0, "valid": 0, "test": 5}


def test_one_long_line_is_split_by_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 64)
    corpus = corpus_of(write_lines(tmp_path / "text", ["word " * 999]))
    assert [len(ids) for ids in corpus.ids.values()] == [900, 50, 50]
    assert corpus.vocabulary.words[2:] == ["word"]


@pytest.mark.parametrize(
    "names",
    [
        ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
        ("wiki.train.tokens", "wiki.validation.tokens", "wiki.test.tokens"),
        ("Train.TXT", "DEV.txt", "test"),
        ("news_train.txt.gz", "val.txt", "test.txt"),
    ],
)
def test_a_folders_splits_are_found_by_name(names, tmp_path):
    for count, name in enumerate([*names, "README.txt", "train.py", ".train.txt"], start=1):
        write_lines(tmp_path / name, ["word"] * count)
    assert [len(ids) for ids in corpus_of(tmp_path).ids.values()] == [2, 4, 6]


def test_missing_and_doubled_splits_are_named(tmp_path):
    for name in ("train.txt", "val.txt"):
        write_lines(tmp_path / name, ["word"])
    with pytest.raises(UserError, match="no test split"):
        corpus_of(tmp_path)
    write_lines(tmp_path / "dev.txt", ["word"])
    with pytest.raises(UserError, match=r"dev\.txt and val\.txt"):
        corpus_of(tmp_path)


@pytest.mark.parametrize("name", ["train.ids", "vocab.txt", "manifest.json"])
def test_the_cache_is_reused_and_rebuilt_when_damaged(name, text, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDLM_CACHE", str(tmp_path))
    expected = tokens(corpus_of(text), "train")
    (path,) = tmp_path.rglob(name)
    written = path.stat().st_mtime_ns
    assert tokens(corpus_of(text), "train") == expected and path.stat().st_mtime_ns == written
    path.write_bytes(path.read_bytes()[::-1])
    assert tokens(corpus_of(text), "train") == expected


def test_a_vocabulary_too_large_for_memory_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDLM_CACHE", str(tmp_path))
    monkeypatch.setattr("lm.system.memory.available_bytes", lambda: 100)
    with pytest.raises(UserError, match="a vocabulary of over"):
        corpus_of(text)
    assert not list(tmp_path.rglob("*.ids"))

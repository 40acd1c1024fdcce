"""Text as people save it, and text that cannot be read."""

import bz2
import gzip
import lzma
import os
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import xopen

from lm import cli
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.system.errors import UserError
from lm.text import reading
from tests.support import sentences, write_lines

CLEAN = "".join(f"{line}\n" for line in sentences(40))
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": xopen.zstd.compress}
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
    "bz2": bz2.compress(CLEAN.encode("utf-8-sig")),
    "xz": lzma.compress(CLEAN.encode("utf-32")),
}


def corpus_of(path, **options):
    return load_corpus(DataConfig(name="text", path=str(path), **options))


def text_of(source, *options):
    return "".join(reading.read_text(source, *options))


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
    blocks = reading.whole_lines(reading.read_text(FORMS[form]))
    lines = [" ".join(line.split()) for block in blocks for line in block]
    assert list(filter(None, lines)) == CLEAN.splitlines()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (
            b"one\r\ntwo\rcaf\xe9\n",
            "bad, line 3: not valid utf-8; name the encoding .*=NAME.* data.encoding=cp1252$",
        ),
        ("école\n".encode("utf-16-le"), "bad, line 1: .*binary data or UTF-16 without a byte-order mark"),
        (b"one\n\xff\x00\x01", "bad, line 2: has NUL bytes"),
    ],
)
def test_unreadable_files_name_the_cause(content, words, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(UserError, match=words):
        corpus_of(tmp_path / "bad")


@pytest.mark.parametrize("size", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    ("content", "encoding", "words"),
    [
        (b"one\r\ntwo\r\xe9cole\n", "utf-8", "line 3: not valid utf-8"),
        (b"one\ncaf\xc3", "utf-8", "line 2: not valid utf-8"),
        (b"one\n\n\n\x81\n", "cp1252", "line 4: not valid cp1252"),
        ("\ufeffone\ntwo\n\ud800x".encode("utf-16-be", "surrogatepass"), "utf-8", "line 3: not valid utf-16"),
        ("one\n".encode("utf-16-le"), "utf-16", "line 1: not valid utf-16"),
    ],
)
def test_undecodable_text_names_its_line_wherever_blocks_end(content, encoding, words, size, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", size)
    with pytest.raises(UserError, match=words):
        text_of(content, encoding)


@pytest.mark.parametrize("name", ["text", "text.gz", "text.bz2", "text.xz", "text.zst"])
def test_the_content_decides_the_compression_whatever_the_name(name, tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", lambda *args, **options: pytest.fail("a program was started"))
    for compress in (bytes, *COMPRESSORS.values()):
        (tmp_path / name).write_bytes(compress(b"one t") + compress(b"wo\n"))
        assert text_of(tmp_path / name) == "one two\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_inside_gzip_overrides_the_named_encoding(encoding):
    assert text_of(gzip.compress("\ufeffcafé\n".encode(encoding)), "cp1252") == "café\n"


@pytest.mark.parametrize("line", ["+/v8 a+b\n", "„1•3 café\n"])
def test_text_may_start_like_the_mark_of_utf_7_or_gb18030(line):
    assert text_of(line.encode("cp1252"), "cp1252") == line


@pytest.mark.parametrize("line", ["BZh\n", "BZh9 is how bzip2 starts\n"])
def test_text_that_starts_like_bzip2_is_text(line):
    assert text_of(line.encode()) == text_of(bz2.compress(line.encode())) == line


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_a_damaged_compressed_file_gets_one_line(extension):
    whole = COMPRESSORS[extension](CLEAN.encode())
    for damaged in (whole[:-20], whole[:10] + b"\xff" * 20 + whole[30:]):
        with pytest.raises(UserError, match=r"^the corpus is a damaged compressed file \(.+\); compress or fetch it"):
            text_of(damaged)


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_damage_to_a_later_stream_does_not_pass_for_the_end(extension):
    whole = COMPRESSORS[extension](CLEAN.encode())
    with pytest.raises(UserError, match="damaged compressed file"):
        text_of(whole + b"?" + whole[1:] + whole * 2000)


def test_a_missing_decompressor_gets_one_line(monkeypatch):
    monkeypatch.setattr(xopen, "zstd", None)
    with pytest.raises(UserError, match=r"a decompressor is missing \(zstd.*pip install"):
        text_of(COMPRESSORS["zst"](b"one\n"))


@pytest.fixture
def pipe(monkeypatch):
    """Standard input becomes a pipe; this is the end to write to."""
    read_end, write_end = os.pipe()
    with open(read_end) as stdin, open(write_end, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield writer


@pytest.mark.parametrize("form", ["crlf", "utf-16-be", "gzip", "bz2", "xz"])
@pytest.mark.parametrize("by_path", [False, True])
def test_a_pipe_reads_as_standard_input_or_as_a_file(form, by_path, pipe):
    pipe.write(FORMS[form])
    pipe.close()
    assert text_of(Path(f"/dev/fd/{sys.stdin.fileno()}") if by_path else None) == CLEAN


def test_a_pipe_gives_all_the_lines_that_have_arrived_without_waiting_for_more(pipe):
    lines = reading.whole_lines(reading.read_text(None))
    with ThreadPoolExecutor(1) as pool, pipe:
        for count in (1, 2000, 1):
            pipe.write(b"a\n" * count)
            assert pool.submit(next, lines).result(timeout=30) == ["a"] * count
    assert list(lines) == []


def test_options_shape_the_vocabulary(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("Café, Café, one two two two\n".encode("cp1252") * 19 + b"last\n")

    def words(**options):
        return corpus_of(path, encoding="cp1252", rules=1, **options).vocabulary.words[2:]

    assert words() == ["two", "Café,", "one"]  # "last" is in the test split alone
    assert words(lowercase=True, max_vocab=4) == ["two", "café,"]
    assert words(min_count=19) == ["two", "Café,"]
    assert words(tokenizer="basic_english") == ["two", "café", ",", "one"]
    with pytest.raises(UserError, match="not a text encoding"):
        corpus_of(path, encoding="base64")


def test_the_first_rules_split_a_file_by_contiguous_lines(tmp_path):
    corpus = corpus_of(write_lines(tmp_path / "text", ["a b c"] * 90 + ["a"] * 5 + ["unseen b"] * 5), rules=1)
    assert tokens(corpus, "train") == ["a", "b", "c", "<eos>"] * 90
    assert tokens(corpus, "valid") == ["a", "<eos>"] * 5
    assert tokens(corpus, "test") == ["<unk>", "b", "<eos>"] * 5
    assert corpus.unknown == {"train": 0, "valid": 0, "test": 5}


def test_the_first_rules_split_one_long_line_by_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 64)
    corpus = corpus_of(write_lines(tmp_path / "text", ["word " * 999]), rules=1)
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


def test_splits_may_be_archives_and_unpacked_text_comes_first(tmp_path):
    for count, name in enumerate(["train.txt.bz2", "valid.xz", "test.txt.zst"], start=1):
        compress = COMPRESSORS[name.rpartition(".")[2]]
        (tmp_path / name).write_bytes(compress(b"word\n" * count))
    assert [len(ids) for ids in corpus_of(tmp_path).ids.values()] == [2, 4, 6]
    write_lines(tmp_path / "train.txt", ["word"] * 5)
    assert [len(ids) for ids in corpus_of(tmp_path).ids.values()] == [10, 4, 6]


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


def test_a_warm_cache_is_read_without_writing(text, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDLM_CACHE", str(tmp_path))
    config = DataConfig(name="text", path=str(text))
    hashes = load_corpus(config).token_hashes
    monkeypatch.setattr("lm.data.corpus.FileLock", None)
    assert load_corpus(config).token_hashes == hashes


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_damage_to_a_short_last_stream_does_not_pass_for_the_end(extension):
    stream = COMPRESSORS[extension](CLEAN.encode())
    with pytest.raises(UserError, match="damaged compressed file"):
        text_of(stream + b"\xff" + stream[1:])

"""Prose, tables, ids and folders."""

import json
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.system.errors import UserError
from lm.text.layout import Layout
from lm.text.reading import read_text
from tests.support import book, output, refusal, sentences, write_lines

ROWS = [("1", "He wrote, it seems; late."), ("2", 'She said "no" twice.')]
TABLES = {
    "comma": 'item,sentence\n1,"He wrote, it seems; late."\n2,"She said ""no"" twice."\n',
    "semicolon": 'sep=;\r\nitem;sentence\r\n1;"He wrote, it seems; late."\r\n2;"She said ""no"" twice."',
    "raw tabs": 'item\tsentence\n1\tHe wrote, it seems; late.\n2\tShe said "no" twice.\n',
    "untidy": '\ufeffMy items, by sentence\n\n item , SENTENCE ,\n,,\n1, "He wrote, it seems; late.",\n\n'
    '2,"She said ""no"" twice.",\n,,\n',
    "title like the column": 'Sentence\t\nitem\tsentence\n1\tHe wrote, it seems; late.\n2\tShe said "no" twice.\n',
    "spaces after quotes": '"item" ,"sentence" \n1,"He wrote, it seems; late." \n2,"She said ""no"" twice."\n',
    "json": "\n\n".join(json.dumps({"item": item, "Sentence": text}) for item, text in ROWS),
}


def items(content, encoding="utf-8", **layout):
    batches = Layout(**layout).items(read_text(content.encode(encoding)), "FILE")
    return [item for batch in batches for item in batch]


def prepared(pieces):
    return "".join(Layout(prose=True).text(pieces, "FILE"))


def token_hashes(path, name="text", **options):
    return load_corpus(DataConfig(name=name, path=str(path), **options)).token_hashes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_as_people_save_it_gives_the_clean_rows(name, encoding):
    assert items(TABLES[name], encoding, column="sentence") == [(text, {"item": item}) for item, text in ROWS]


@pytest.mark.parametrize("title", ["Sentence,\nBy me,", "Type,sentence,2024", '"Garden path" items, 2024'])
def test_a_title_is_not_taken_for_the_header(title):
    assert items(f"{title}\n{TABLES['comma']}", column="sentence") == items(TABLES["comma"], column="sentence")


def test_a_cell_that_holds_the_columns_name_is_not_taken_for_the_header():
    assert [item.text for item in items(",word\n0,word\n1,for\n2,word\n", column="word")] == ["word", "for", "word"]
    assert [item.text for item in items("word\tlemma\nWords\tword\n", column="word")] == ["Words"]


def test_a_quotation_over_several_rows_of_a_tsv_loses_none():
    rows = ['"Hello there', "nothing here", 'and goodbye"', "last"]
    assert [item.text for item in items("n\ttext\n" + "".join(f"1\t{row}\n" for row in rows), column="text")] == rows
    assert [item.text for item in items('n\ttext\n1\t"two\nlines"\n', column="text")] == ["two\nlines"]
    assert [item.text for item in items('text\tn\n"two\nlines"\t1\n', column="text")] == ["two\nlines"]


def test_one_column_keeps_its_commas_and_a_tsv_its_odd_quotes():
    assert [item.text for item in items('text\na, b; c\n"d, e"\n', column="text")] == ["a, b; c", "d, e"]
    odd = ['"Go," he said', '"and then', "more"]
    assert [item.text for item in items("text\tn\n" + "".join(f"{t}\t1\n" for t in odd), column="text")] == odd


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("id,words\n1,a\n", "has no column text; name one of: id, words"),
        ("id,text\n1,a\n2,b, c\n", "line 3: more cells than the header"),
        ('id,text\n1,"a\n2,b\n', "line 2: a quoted cell does not end"),
        ("Text,TEXT\na,b\n", "columns Text and TEXT"),
        ("Text, final version\nid,text\n1,a\n", "lines 1 and 2 both name text"),
        ("text,text\na,b\n", "two columns named text"),
        ('{"text": "a"}\n{"text": \n', "line 2: not a JSON object"),
        ('{"text": "a"}\n{"other": "b"}\n', "line 2 has no column text"),
        ('{"text": "\\ud800"}\n', "line 1: not a JSON object"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(content, words):
    with pytest.raises(UserError, match=words):
        items(content, column="text")


def test_an_id_may_have_no_words():
    assert items("a-1\tthe  cat \n\na-2\n", keyed=True) == [("the  cat", {"id": "a-1"}), ("", {"id": "a-2"})]


def test_prose_is_unwrapped_and_split():
    text = "Mr. Oake paid 3.5 for a well-\nknown boat. “It\u2019s\nlate,” he said.\n \n\n第一句\n话。第二句。\n"
    expected = "Mr. Oake paid 3.5 for a well-known boat.\n“It\u2019s late,” he said.\n\n第一句话。\n第二句。\n\n"
    assert prepared([text]) == expected


@given(st.text())
def test_prose_loses_nothing(text):
    assert "".join(prepared([f"{text}\n"]).split()) == "".join(text.split())


def test_a_long_paragraph_gives_the_same_sentences_however_it_arrives():
    lines = [f"Number {number} is here, with a few more words." for number in range(1500)]
    text = " ".join(lines)
    assert prepared([textwrap.fill(text, 60) + "\n"]).splitlines() == [*lines, ""]
    cut = text.index(" ", 20_000) + 1
    assert prepared([text[:cut], text[cut:], "\n"]).splitlines() == [*lines, ""]


def test_prose_holds_out_whole_paragraphs_from_across_the_text(tmp_path):
    paragraphs = [f"Part {number} begins. It ends with {number}." for number in range(400)]
    path = write_lines(tmp_path / "book.txt", ["\n\n".join(paragraphs + [f"Part {n} {n}." for n in range(400)])])
    corpus = load_corpus(DataConfig(name="prose", path=str(path), tokenizer="words"))
    for split in ("valid", "test"):
        text = " ".join(corpus.vocabulary.words[index] for index in corpus.ids[split])
        assert text.count("begins") == text.count("ends") > 10 and text.count("Part") > text.count("begins") + 10
        assert 0.04 < len(corpus.ids[split]) / sum(map(len, corpus.ids.values())) < 0.06


def test_folders_globs_columns_and_ids_give_the_plain_files_tokens(tmp_path, capsys):
    lines = sentences(60)
    expected = token_hashes(write_lines(tmp_path / "plain.txt", lines))
    for name, part in {"a.txt": lines[:20], "b/night_train.md": lines[20:], ".hidden": ["x"], "c.png": ["x"]}.items():
        write_lines(tmp_path / "docs [1]" / name, part)
    for name in ("d.html", "e.csv", "f.sqlite", "run/.lock", "run/config.yaml", "run/model/vocab.txt"):
        write_lines(tmp_path / "docs [1]" / name, ["x\0" if "sqlite" in name else "x"])
    assert token_hashes(tmp_path / "docs [1]") == expected
    assert f"Leaving out 4 files of {tmp_path}/docs [1] that are not text, such as c.png" in capsys.readouterr().err
    assert token_hashes(tmp_path / "docs [1]/**/[an]*.[tm]*") == expected
    keyed = write_lines(tmp_path / "keyed", [f"utt{number} {line}" for number, line in enumerate(lines)])
    assert token_hashes(keyed, keyed=True) == expected
    table = write_lines(tmp_path / "table", ["n;Text", *(f"{number};{line}" for number, line in enumerate(lines))])
    assert token_hashes(table, column="text") == expected


def test_kaldis_and_flairs_folders_are_read(text, tmp_path):
    for split, name in {"train": "train", "valid": "dev", "test": "test"}.items():
        lines = (text / f"{split}.txt").read_text().splitlines()
        write_lines(tmp_path / "kaldi" / name / "text", [f"id{number} {line}" for number, line in enumerate(lines)])
        write_lines(tmp_path / "kaldi" / name / "wav.scp", ["id0 a.wav"])
        parts = {"train/a": lines[:9], "train/b": lines[9:]} if split == "train" else {f"{split}.txt": lines}
        for part, content in parts.items():
            write_lines(tmp_path / "flair" / part, content)
    assert token_hashes(tmp_path / "kaldi", keyed=True) == token_hashes(tmp_path / "flair") == token_hashes(text)


@pytest.mark.parametrize("rules", [1, 2])
@pytest.mark.parametrize("count", [1, 40])
def test_a_files_splits_have_their_own_bytes(count, rules, tmp_path):
    words = [f"é{number:03}" for number in range(400)]
    lines = ["  ".join(words[start : start + 400 // count]) for start in range(0, 400, 400 // count)]
    path = str(write_lines(tmp_path / "text.txt", lines))
    corpus = load_corpus(DataConfig(name="text", path=path, min_count=1, rules=rules, as_written=True))
    for split in ("valid", "test"):
        assert corpus.measures[split].spelled == corpus.unknown[split]
        assert corpus.measures[split].bytes == len("é399 ".encode()) * corpus.unknown[split]


@pytest.mark.parametrize("space", ["", " "])
def test_the_first_rules_split_one_long_line_alike_for_words_and_pieces(space, tmp_path):
    text = space.join(["今天", "天气", "很好", "我们", "一起", "散步"] * 100)
    path = str(write_lines(tmp_path / "text.txt", [text]))
    by_words, by_pieces = (
        load_corpus(DataConfig(name="text", path=path, tokenizer=name, max_vocab=300, rules=1)).measures
        for name in ("words", "sentencepiece")
    )
    two_words = 14  # each cut moves on to a space
    for split in ("valid", "test"):
        assert by_words[split].hash == by_pieces[split].hash
        assert by_words[split].bytes == by_pieces[split].bytes == pytest.approx(len(text.encode()) / 20, abs=two_words)


def test_prose_refuses_lines_without_full_stops(tmp_path):
    path = write_lines(tmp_path / "lines", sentences(50))
    with pytest.raises(UserError, match="use data=text"):
        token_hashes(path, "prose")


@pytest.mark.parametrize(
    ("lines", "cure"),
    [
        ([f"utt_{number} {line}" for number, line in enumerate(sentences(9))], "data.keyed=true"),
        ([json.dumps({"text": line}) for line in sentences(9)], "data.column="),
        (["id,text", *(f"a,{line}" for line in sentences(9))], "data.column="),
        (["今天天气很好我们一起去公园散步。"] * 9, "data.tokenizer=sentencepiece"),
        (book(9).splitlines(), "data=prose"),
        (sentences(50), None),
        ([f"w{number} w{number + 100} w{number + 200}" for number in range(50)], None),
        (["Mr. Smith saw the horse"] * 4, None),
        (["It cost 1,000 dollars."] * 4, None),
        ([f"{year} was a good year" for year in range(1990, 1994)], None),
        ([f"{line.capitalize()}, I think." for line in sentences(50)], None),
        (["今天 天气 很 好"] * 9, None),
    ],
)
def test_text_that_would_mislead_is_refused_with_its_cure_unless_it_is_meant_so(lines, cure, tmp_path):
    for split in ("train", "valid", "test"):
        write_lines(tmp_path / split, lines)
    if cure is not None:
        with pytest.raises(UserError, match=f"use {cure}"):
            token_hashes(tmp_path)
    corpus = load_corpus(DataConfig(name="text", path=str(tmp_path), min_count=1, as_written=cure is not None))
    assert len(corpus.ids["train"]) == sum(len(line.split()) + 1 for line in lines if line)


@pytest.mark.parametrize(
    "lines",
    [
        ["'Tis late.", "The men went home.", "They took the dogs' food.", "It was cold."],
        ["We saw 'em in the '90s.", "It was the boys' turn.", "Nobody came."],
        ["He said 'Take the dogs' food. Go home.' and left.", "It was cold."],
        ["They were goin' home.", "We were stayin' here."],
    ],
)
@pytest.mark.parametrize("apostrophe", ["'", "\u2019"])
def test_an_apostrophe_opens_no_quotation(lines, apostrophe):
    opening = "'" if apostrophe == "'" else "\u2018"
    lines = [line.replace("'Take", "{}Take").replace("'", apostrophe).format(opening) for line in lines]
    assert prepared([" ".join(lines) + "\n"]).splitlines() == [*lines, ""]


def test_a_soft_hyphen_at_a_lines_end_joins_its_word():
    assert prepared(["The com\xad\npany won.\n"]) == "The com\xadpany won.\n\n"


@pytest.mark.parametrize("form", ["{} <eos>\n", "<s> {} </s>\n", "{} <eos> ", "\u200b{}\xad\n"])
def test_marks_and_invisible_characters_train_as_the_plain_text(form, tmp_path):
    (tmp_path / "marked").write_text("".join(map(form.format, sentences(60))), encoding="utf-8")
    write_lines(tmp_path / "plain", sentences(60))
    marked, plain = (load_corpus(DataConfig(name="text", path=str(tmp_path / name))) for name in ("marked", "plain"))
    assert (marked.token_hashes, marked.measures) == (plain.token_hashes, plain.measures)


def test_babylms_folders_are_read_as_splits(text, tmp_path):
    for split, folder, extension in (("train", "train_10M", "train"), ("valid", "dev", "dev"), ("test",) * 3):
        lines = (text / f"{split}.txt").read_text().splitlines()
        for place in (tmp_path / "nested" / folder, tmp_path / "flat"):
            write_lines(place / f"a.{extension}", lines[:9])
            write_lines(place / f"b.{extension}", lines[9:])
    assert token_hashes(tmp_path / "nested") == token_hashes(tmp_path / "flat") == token_hashes(text)


def test_a_book_that_starts_with_a_long_table_of_contents_is_prose(run, tmp_path, capsys):
    contents = [f"CHAPTER {'I' * (number % 7 + 1)} {'IN WHICH ' * (number % 5)}IT RAINS" for number in range(200)]
    path = write_lines(tmp_path / "book.txt", [*contents, "", book(100)])
    assert output(capsys, "evaluate", run, "--text", path, "--prose").startswith("ppl")
    assert "without the full stops" in refusal("evaluate", run, "--text", write_lines(path, contents), "--prose")

"""Our own split holds out nothing that it trains on, and a word that is seen once stays out of the vocabulary."""

import itertools
import random
import textwrap

import pytest

from lm.data import holding_out
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.system.errors import UserError
from lm.text import reading
from tests.support import results, sentences, train, write_lines, zipf_lines

LINES = zipf_lines(600)
PARAGRAPHS = [
    " ".join(f'"{line.capitalize()}," it\'s said.' for line in LINES[first : first + 4]) for first in range(0, 600, 4)
]
BOOK = "\n\n".join(PARAGRAPHS)


def corpus_of(folder, documents, name="text", encoding="utf-8", **options):
    folder.mkdir()
    for number, document in enumerate(documents):
        (folder / f"{number}.txt").write_bytes(document.encode(encoding))
    if name == "prose":
        options.setdefault("tokenizer", "words")
    return load_corpus(DataConfig(name=name, path=str(folder), **options))


def lines_of(corpus, split):
    text = " ".join(corpus.vocabulary.words[index] for index in corpus.ids[split])
    return [line.strip() for line in text.split("<eos>")[:-1]]


def held_out(corpus):
    return corpus.vocabulary.digest(), corpus.token_hashes["valid"], corpus.token_hashes["test"]


def curly(text):
    return text.replace('," ', ",\u201d ").replace('"', "\u201c").replace("'", "\u2019")


def wrapped(text, width):
    return "\r\n\r\n".join(textwrap.fill(paragraph, width).replace("\n", "\r\n") for paragraph in text.split("\n\n"))


def test_every_line_falls_in_one_split_of_about_the_right_size(tmp_path):
    corpus = corpus_of(tmp_path / "text", ["\n".join(LINES)], min_count=1)
    sizes = {split: len(ids) for split, ids in corpus.ids.items()}
    assert sum(sizes.values()) == sum(len(line.split()) + 1 for line in LINES)
    assert [sizes[split] / sum(sizes.values()) for split in ("valid", "test")] == pytest.approx([0.05] * 2, abs=0.01)
    trained = lines_of(corpus, "train")
    assert trained == [line for line in LINES if line in set(trained)]


def test_no_more_than_a_limit_is_held_out_of_a_large_text_except_for_a_saved_run(tmp_path, monkeypatch):
    lines = zipf_lines(3000)
    monkeypatch.setattr(holding_out, "_MOST_HELD_OUT", len("".join(lines).replace(" ", "")) // 100)
    monkeypatch.setattr(holding_out, "_WANTED_AT_THE_LIMIT", 50)
    for rules, share in [(3, 0.01), (2, 0.05)]:
        corpus = corpus_of(tmp_path / str(rules), ["\n".join(lines)], rules=rules)
        sizes = {split: len(ids) for split, ids in corpus.ids.items()}
        shares = [sizes[split] / sum(sizes.values()) for split in ("valid", "test")]
        assert shares == pytest.approx([share] * 2, rel=0.15)


def test_quotes_encodings_wrapping_and_the_tokenizer_change_nothing(tmp_path):
    straight = corpus_of(tmp_path / "a", [BOOK], "prose")
    assert (
        corpus_of(tmp_path / "b", [wrapped(curly(BOOK), 60)], "prose", "utf-16").token_hashes == straight.token_hashes
    )
    pieces = corpus_of(tmp_path / "c", [curly(BOOK)], "prose", tokenizer="sentencepiece", max_vocab=400)
    assert pieces.measures["test"].hash == straight.measures["test"].hash


@pytest.mark.parametrize(
    "documents",
    [[BOOK, BOOK], [BOOK, wrapped(curly(BOOK), 50)], [f"{BOOK}\n\n{BOOK}"], [BOOK, "\n\n".join(PARAGRAPHS[20:70])]],
    ids=["a copy", "saved otherwise", "in one file", "a chapter"],
)
def test_a_copy_changes_neither_the_vocabulary_nor_what_is_held_out(documents, tmp_path):
    alone = corpus_of(tmp_path / "alone", [BOOK], "prose")
    both = corpus_of(tmp_path / "both", documents, "prose")
    assert set(both.vocabulary.words) == set(alone.vocabulary.words)
    assert [lines_of(both, split) for split in ("valid", "test")] == [lines_of(alone, s) for s in ("valid", "test")]
    assert set(lines_of(both, "train")) == set(lines_of(alone, "train"))


@pytest.mark.parametrize("space", ["\n", " "], ids=["short lines", "one line"])
def test_copies_are_found_in_short_lines_and_within_a_long_one(space, tmp_path, monkeypatch):
    text = space.join(" ".join(line.split()[:3]) for line in zipf_lines(3000))
    alone = corpus_of(tmp_path / "alone", [text])
    monkeypatch.setattr(reading, "_BLOCK_BYTES", 1000)
    assert held_out(corpus_of(tmp_path / "both", [text, text])) == held_out(alone)


def test_a_second_edition_with_small_changes_leaks_nothing(tmp_path):
    generator = random.Random(0)
    first = [" ".join(LINES[start : start + 2]) for start in range(0, 600, 2)]
    second = [f"{line} indeed" if generator.random() < 0.5 else line for line in first]
    corpus = corpus_of(tmp_path / "text", ["\n".join(first), "\n".join(second)], min_count=1)
    starts = {split: {tuple(line.split()[:12]) for line in lines_of(corpus, split)} for split in corpus.ids}
    assert starts["test"] and starts["train"].isdisjoint(starts["valid"] | starts["test"])


@pytest.mark.parametrize("edit", ["> {}", "{} indeed", "Well, {}"])
def test_an_edited_copy_lets_no_word_seen_once_into_the_vocabulary(edit, tmp_path):
    lines = [f"{first} hunter{number} {second}" for number, (first, second) in enumerate(itertools.pairwise(LINES))][
        ::2
    ]
    corpus = corpus_of(tmp_path / "text", ["\n".join(lines), "\n".join(map(edit.format, lines))])
    assert [word for word in corpus.vocabulary.words if "hunter" in word] == []


def test_lines_of_one_template_or_of_symbols_alone_are_still_held_out(tmp_path):
    parts = [["please", "could you"], ["turn on", "turn off", "dim"], ["the light in the"], LINES[0].split()[:6]]
    parts += [["tomorrow at", "every day at"], [f"{hour} o'clock" for hour in range(16)]]
    generator = random.Random(0)
    brackets = [" ".join(generator.choices("()[]{}", k=30)) for _ in range(500)]
    for name, lines in {"commands": list(map(" ".join, itertools.product(*parts))), "brackets": brackets}.items():
        corpus = corpus_of(tmp_path / name, ["\n".join(lines)])
        assert len(lines_of(corpus, "test")) > 0.02 * len(lines)


def test_splits_that_are_only_placeholders_do_not_close_the_vocabulary(tmp_path):
    for split, lines in {"train": [*LINES, "hunter2"], "valid": LINES[:1], "test": LINES[:300]}.items():
        write_lines(tmp_path / f"{split}.txt", lines)
    assert "hunter2" not in load_corpus(DataConfig(name="text", path=str(tmp_path))).vocabulary.ids


def test_a_character_seen_once_is_no_piece(tmp_path):
    text = "\n".join(f"{line} {chr(0x4E00 + number)}" for number, line in enumerate(LINES[:50]))
    corpus = corpus_of(tmp_path / "text", [text, text], tokenizer="sentencepiece")
    assert "".join(corpus.vocabulary.words).replace("\u2581", "").isascii()


def test_a_text_that_only_repeats_itself_is_refused(tmp_path):
    with pytest.raises(UserError, match="too little distinct text"):
        corpus_of(tmp_path / "text", [f"{LINES[0]}\n" * 500])


def test_the_overlap_of_the_users_own_splits_is_printed_and_saved(tmp_path, capsys):
    splits = {"train": LINES[:400], "valid": LINES[400:500], "test": [*LINES[500:550], *LINES[100:150]]}
    for split, lines in splits.items():
        write_lines(tmp_path / "text" / f"{split}.txt", lines)
    overlap = results(train(tmp_path / "run", tmp_path / "text", "trainer.max_steps=1"))["overlap"]
    copied, whole = (len("".join(lines).replace(" ", "")) for lines in (LINES[100:150], splits["test"]))
    assert overlap == {"valid": 0, "test": pytest.approx(copied / whole, abs=0.005)}
    assert f"also in train {overlap['test']:.2%}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("held_out_line", "options", "kept"),
    [
        ("the gnu", {}, False),
        ("the gnu", {"min_count": 1}, True),
        ("the cat", {}, True),
        ("the cat", {"min_count": 2}, False),
    ],
)
def test_a_word_seen_once_is_kept_only_on_request_or_in_a_closed_vocabulary(held_out_line, options, kept, tmp_path):
    write_lines(tmp_path / "train.txt", [*sentences(40), "the zebra sees a cat again today", *sentences(40, 1)] * 2)
    for split in ("valid", "test"):
        write_lines(tmp_path / f"{split}.txt", [held_out_line])
    corpus = load_corpus(DataConfig(name="text", path=str(tmp_path), **options))
    assert ("zebra" in corpus.vocabulary.ids) == kept


def test_unk_is_trained_by_default_on_text_that_has_none(tmp_path):
    corpus = corpus_of(tmp_path / "text", ["\n".join(LINES)])
    rates = corpus.unknown_rates()
    assert corpus.literal_unknown["train"] == 0 and rates["valid"] / 3 < rates["train"] < rates["valid"]

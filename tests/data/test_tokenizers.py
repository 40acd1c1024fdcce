import pickle
import random

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer

from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.data.splitters import pieces
from lm.data.tokenizer import Tokenizer
from lm.system.errors import UserError
from lm.text.scripts import straighten_quotes
from tests.support import sentences, write_lines

WORDS = Tokenizer(DataConfig(name="text", tokenizer="words"))
ANY_TEXT = st.lists(st.text() | st.sampled_from(["<unk>", " ", "\u2019", "\u0301", "İ", "\u202f"])).map("".join)


@pytest.fixture(scope="module")
def piece_tokenizer():
    model = pieces.train_model(["\n".join(sentences(200))], 320)
    return Tokenizer(DataConfig(name="text", tokenizer="sentencepiece"), model)


@given(ANY_TEXT)
def test_words_loses_nothing_and_knows_each_place(text):
    assert len(WORDS.spans(text)) == len(WORDS.words(text))
    assume(WORDS.tidier.line(text) == text)
    tokens = WORDS.words(text)
    assert "".join(tokens) == straighten_quotes("".join(text.split()))
    assert [straighten_quotes(text[start:end]) for start, end in WORDS.spans(text)] == tokens
    assert all(token.split() == [token] for token in tokens)


def test_words_keeps_numbers_and_contractions_and_takes_quotes_alike():
    expected = ['"', "Don't", '"', ":", "3.5", "<unk>", ";", "馬", "は"]
    assert WORDS.words("“Don\u2019t”: 3.5 <unk>; 馬は") == WORDS.words('"Don\'t": 3.5 <unk>; 馬は') == expected


def test_places_survive_a_lower_case_that_is_longer():
    lowering = Tokenizer(DataConfig(name="text", tokenizer="words", lowercase=True))
    assert lowering.spans("İz, Go") == [(0, 2), (2, 3), (4, 6)]


@pytest.mark.parametrize(
    "text", ['He said, "No (not $5)!" and left.', "The boys' well-known 'joke'; 50% off?", "他说。你好 to me"]
)
def test_words_are_joined_as_people_write(text):
    assert "".join(WORDS.join(WORDS.words(text))) == text


@given(st.text(st.characters(exclude_characters="\u2581", exclude_categories=["Cs"])))
def test_pieces_lose_nothing(piece_tokenizer, text):
    assume(piece_tokenizer.tidier.line(text) == text)
    tokens = piece_tokenizer.words(text)
    assert "".join(piece_tokenizer.join(tokens)) == " ".join(text.split())
    assert "".join(text[start:end] for start, end in piece_tokenizer.spans(text)) == "".join(text.split())


@pytest.mark.parametrize(
    "text",
    [
        "\u0645\u06cc\u200c\u0631\u0648\u0645",
        "\u0915\u094d\u200d\u0937",
        "\U0001f469\u200d\U0001f4bb",
        "snake_case ____ _",
    ],
)
def test_the_joiners_that_a_script_needs_and_other_underscores_stay(text):
    assert "".join(WORDS.words(text)) == text.replace(" ", "")


def test_a_zero_width_space_still_parts_thai_words_and_a_mark_within_a_line_ends_a_sentence():
    plain = Tokenizer(DataConfig(name="text"))
    assert plain.words("\u0e01\u0e32\u200b\u0e21\u0e32") == ["\u0e01\u0e32", "\u0e21\u0e32"]
    assert plain.words("<s> a </s> <s> b <eos> c </s>") == ["a", "<eos>", "b", "<eos>", "c"]


@pytest.mark.parametrize("rules", [1, 2])
def test_pieces_are_learnt_from_the_training_lines_alone(rules, tmp_path):
    own_letters = [chr(0x4E00 + number) for number in range(100)]
    lines = [f"{line} {letter * 3}" for line, letter in zip(sentences(100), own_letters, strict=True)]
    path = str(write_lines(tmp_path / "text.txt", lines))
    by_words, by_pieces = (
        load_corpus(DataConfig(name="text", path=path, tokenizer=name, max_vocab=900, min_count=1, rules=rules))
        for name in ("whitespace", "sentencepiece")
    )
    trained, learnt = (set("".join(corpus.vocabulary.words)) & set(own_letters) for corpus in (by_words, by_pieces))
    assert learnt == trained and 85 < len(trained) < 95
    assert by_pieces.unknown["valid"] == by_pieces.literal_unknown["valid"]


def test_more_characters_than_pieces_fall_back_on_bytes():
    generator = random.Random(0)
    text = "".join(chr(generator.randrange(0x4E00, 0x5200)) for _ in range(5000))
    assert 258 < len(pieces.vocabulary_of(pieces.train_model([text], 300))) <= 300


def test_a_given_model_keeps_its_pieces_and_a_wrong_file_is_refused(text, tmp_path):
    prefix = tmp_path / "own"
    SentencePieceTrainer.train(input=text / "valid.txt", model_prefix=prefix, vocab_size=45, minloglevel=2)
    given_file = {"name": "text", "path": str(text), "tokenizer": "sentencepiece"}
    vocabulary = load_corpus(DataConfig(**given_file, tokenizer_model=f"{prefix}.model")).vocabulary
    assert len(vocabulary) == 45 and vocabulary.words[:3] == ["<eos>", "<unk>", "<s>"]
    with pytest.raises(UserError, match="is not a SentencePiece model"):
        load_corpus(DataConfig(**given_file, tokenizer_model=f"{prefix}.vocab"))


def test_a_used_tokenizer_can_be_pickled(piece_tokenizer):
    for tokenizer in (WORDS, piece_tokenizer, Tokenizer(DataConfig(name="text", tokenizer="basic_english"))):
        expected = tokenizer.words("The cat, again.")
        assert pickle.loads(pickle.dumps(tokenizer)).words("The cat, again.") == expected

import itertools
import random

import numpy as np
import pytest

from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.data.ngram import KneserNey
from lm.data.spelling import SpellingModel
from lm.data.vocabulary import Vocabulary


@pytest.mark.parametrize("length", [0, 5, 3000])
def test_each_prediction_sums_to_one(length):
    generator = random.Random(0)
    model = KneserNey(np.array([0, *generator.choices(range(6), [2, 9, 5, 3, 1, 1], k=length)]), 7, order=4)
    for history in [[0], [0, 1], [0, 1, 2, 1, 1], [0, 6, 1], [0, 3, 0, 2]]:
        assert sum(model.probabilities(np.array([*history, last]))[-1] for last in range(7)) == pytest.approx(1)


def test_the_5_gram_has_the_published_perplexity_on_penn_treebank():
    ids = load_corpus(DataConfig(name="ptb")).ids
    model = KneserNey(np.r_[0, ids["train"]], 10_000, order=5)
    assert np.exp(-np.log(model.probabilities(np.r_[0, ids["test"]])).mean()) == pytest.approx(141.2, abs=0.05)


def test_the_spellings_of_unknown_words_sum_to_just_under_one():
    generator = random.Random(0)
    examples = ["".join(generator.choices("ab", k=generator.randint(1, 4))) for _ in range(3000)]
    known = ["a", "ab", "bb", "aba"]
    words = ["".join(letters) for size in range(1, 13) for letters in itertools.product("ab", repeat=size)]
    total = np.exp(-SpellingModel(examples, known).nats([word for word in words if word not in known])).sum()
    assert 0.9 < total <= 1


def test_only_a_word_that_the_vocabulary_lacks_is_spelled():
    nats = Vocabulary(["<eos>", "<unk>", "walk", "talking"]).spelling_nats(
        ["walk", "<unk>", "walking", "zqxjkvw", "馬"]
    )
    assert nats[0] == nats[1] == 0 < nats[2] < nats[3] and np.isfinite(nats[4])

"""The built-in tasks, and a fraction of the training text."""

import dataclasses
from collections import Counter

import numpy as np
import pytest

import lm
from lm.data import tasks
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from tests.support import refusal, results, train, write_lines, zipf_lines


def lines_of(name, *overrides):
    texts = tasks.texts_of(lm.compose(f"data={name}", "data.lines=1500", *overrides).data)
    return {split: [line.split() for line in text.decode().splitlines()] for split, text in texts.items()}


def test_parity_is_the_sum_of_the_bits():
    lines = lines_of("parity")
    assert all(sum(map(int, line[:-3])) % 2 == int(line[-1]) for text in lines.values() for line in text)
    assert {len(line) - 3 for line in lines["train"]} == set(range(1, 21))
    assert {len(line) - 3 for line in lines["longer"]} == set(range(21, 81))


def test_recall_asks_for_the_value_of_each_key():
    lines = lines_of("recall")
    for split, pairs in [("train", 4), ("longer", 8)]:
        for line in lines[split]:
            shown, asked = line[: 2 * pairs], line[2 * pairs :]
            assert dict(zip(shown[::2], shown[1::2], strict=True)) == dict(zip(asked[::3], asked[2::3], strict=True))
            assert asked[1::3] == ["@"] * pairs == ["@"] * len(set(shown[::2]))
    assert len({word for line in lines["train"] for word in line}) == 16 + 16 + 1


def test_permutations_asks_for_their_product():
    for *factors, _, _, answer in lines_of("permutations", "data.symbols=4")["test"]:
        product = np.arange(4)
        for factor in factors:
            product = product[list(map(int, factor))]
        assert "".join(map(str, product)) == answer


@pytest.mark.parametrize(("name", "longest_shared"), [("parity", 6), ("recall", 0), ("permutations", 2)])
def test_only_a_length_with_few_lines_has_held_out_ones_in_training(name, longest_shared):
    lines = {split: set(map(tuple, text)) for split, text in lines_of(name).items()}
    shared = lines["train"] & (lines["valid"] | lines["test"]) | lines["valid"] & lines["test"]
    assert max((len(line) - 3 for line in shared), default=0) == longest_shared
    assert lines_of(name, "seed=2") == lines_of(name) != lines_of(name, "data.seed=1")


def test_a_task_brings_its_recipe_unless_another_is_named():
    assert lm.compose("data=recall", "model.layer=attention").model.name == "task"
    assert lm.compose("data=recall", "model=small").model.name == "small"
    assert "raise data.symbols" in refusal("train", "data=recall", "data.longer_length=17")


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "least", "most"), [("lstm", 0.99, 1), ("mingru", 0, 0.6)])
def test_parity_tells_a_nonlinear_cell_from_a_linear_one(cell, least, most, tmp_path):
    run = tmp_path / "run"
    train(None, None, "data=parity", f"model.cell={cell}", "model.epochs=2", f"hydra.run.dir={run}")
    assert least <= results(run)["longer_accuracy"] <= most
    assert lm.load(run).evaluate().accuracy == results(run)["test_accuracy"]


@pytest.mark.parametrize("context", ["stream", "line"])
def test_a_smaller_fraction_is_part_of_a_larger_with_the_same_words_and_held_out_text(context, tmp_path):
    config = DataConfig(name="text", path=str(write_lines(tmp_path / "text.txt", zipf_lines(3000))), context=context)
    whole = load_corpus(config)
    before = Counter()
    for fraction in (0.01, 0.1, 0.35, 0.99):
        part = load_corpus(dataclasses.replace(config, fraction=fraction))
        ids = part.ids["train"]
        assert len(ids) == pytest.approx(fraction * len(whole.ids["train"]), abs=15)
        assert part.vocabulary.words == whole.vocabulary.words and part.counts.sum() == len(ids)
        assert [part.token_hashes[split] == whole.token_hashes[split] for split in whole.ids] == [False, True, True]
        lines = Counter(map(tuple, np.split(ids, np.flatnonzero(ids == 0) + 1)))
        assert (
            before
            <= lines
            <= Counter(map(tuple, np.split(whole.ids["train"], np.flatnonzero(whole.ids["train"] == 0) + 1)))
        )
        before = lines

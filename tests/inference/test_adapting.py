"""The neural cache, dynamic evaluation, the n-gram, and their mixtures."""

import json
import shutil

import numpy as np
import pytest
import torch

import lm
from lm import cli
from lm.data.batches import unbroken_windows
from lm.inference.methods.cache import Cache, CacheSettings, cached_losses
from lm.inference.methods.dynamic import DynamicSettings, dynamic_losses, gradient_statistics
from lm.inference.methods.ngram import build_ngram
from lm.inference.methods.tuning import Tuner, best_shares
from tests.support import output, refusal, train, write_lines

METHODS = {
    "cache": lambda model, ids: cached_losses(model, unbroken_windows([ids], 8), CacheSettings(10, 0.5, 0.3)),
    "dynamic": lambda model, ids: dynamic_losses(model, unbroken_windows([ids], 8), DynamicSettings(0.02, 0.01)),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", [0, 15, 16, 20])
def test_no_word_is_seen_before_it_is_scored(method, place, run):
    """Then, and only then, the chances of every possible word at a place add up to 1."""
    trained = lm.load(run)
    ids, chances, before = np.array(trained.corpus.ids("test")[:30]), [], []
    for word in range(len(trained.vocabulary)):
        ids[place:] = word
        losses = torch.cat(list(METHODS[method](trained.model, ids)))
        chances.append(float((-losses[place]).exp()))
        before.append(losses[:place])
    assert sum(chances) == pytest.approx(1, abs=1e-5)
    assert all(torch.equal(losses, before[0]) for losses in before)


def test_the_cache_is_its_definition():
    states, words, cache = torch.randn(300, 4), torch.randint(5, (300,)), Cache(7)
    found = torch.cat([cache.probabilities(states[part], words[part], [0.5])[0] for part in (slice(9), slice(9, 300))])
    for t in range(1, 300):
        recent = slice(max(0, t - 7), t)
        weights = (0.5 * states[recent] @ states[t]).softmax(0)
        assert found[t].item() == pytest.approx(weights[words[recent] == words[t]].sum().item(), abs=1e-6)


def test_dynamic_evaluation_learns_alike_on_every_backend_and_leaves_the_model_alone(run):
    found = []
    for backend in ("unrolled", "fused", "cudnn"):
        trained = lm.load(run, backend)
        static, ids = trained.perplexity(), np.array([5, 9, 3, 3] * 30)
        found.append(torch.cat(list(METHODS["dynamic"](trained.model, ids))))
        assert trained.perplexity() == static
        torch.testing.assert_close(found[-1], found[0], rtol=1e-3, atol=1e-3)
    assert found[0][-20:].mean() < found[0][:20].mean() / 2


def test_both_are_labelled_apart_and_tuned_on_validation_alone(run, model_copy, tmp_path, capsys):
    saved = {path: path.read_bytes() for path in model_copy.iterdir()}
    cli.main(["evaluate", str(model_copy), "--cache", "--dynamic"])
    labels = [line.partition("[")[2].partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert labels == ["static]", "cache; tuned on validation", "dynamic; tuned on validation"]
    settings = []
    for source in ([], ["--text", str(write_lines(tmp_path / "text", ["cat cat cat"] * 50))]):
        cli.main(["evaluate", str(model_copy), "--dynamic", "--json", *source])
        found = json.loads(capsys.readouterr().out)
        assert found["method"] == "dynamic" and found["ppl"] == found["dynamic_ppl"] != found["static_ppl"]
        settings.append(found["settings"])
    assert settings[0] == settings[1]
    assert saved == {path: path.read_bytes() for path in model_copy.iterdir()}


def test_the_whole_mixture_is_a_distribution_that_sees_no_word_early(run):
    trained = lm.load(run)
    method = Tuner(trained.model, trained.corpus.ids("valid")[:100], trained.corpus.ids("train")).method(
        "cache+dynamic+ngram"
    )
    for place in (0, 22):
        ids, total = np.array(trained.corpus.ids("test")[:25]), 0.0
        for word in range(len(trained.vocabulary)):
            ids[place:] = word
            total += float((-torch.cat(list(method.losses(unbroken_windows([ids], 21))))[place]).exp())
        assert total == pytest.approx(1, abs=1e-5)


def test_the_ngram_does_not_depend_on_where_windows_end(run):
    trained = lm.load(run)
    ids, training = trained.corpus.ids("test"), trained.corpus.ids("train")
    method = Tuner(trained.model, ids, training).method("ngram_alone")
    expected = -np.log(build_ngram(training, len(trained.vocabulary)).probabilities(np.append(0, ids)))
    for steps in (1, 7):
        np.testing.assert_allclose(torch.cat(list(method.losses(unbroken_windows([ids], steps)))), expected)


def test_the_best_shares_are_those_that_drew_the_text():
    of_first_word, of_second_word = torch.tensor([0.9, 0.1]), torch.tensor([0.1, 0.9])
    chances = torch.stack([of_first_word] * 34 + [of_second_word] * 66, dim=1)  # 0.3 * 0.9 + 0.7 * 0.1 = 0.34
    assert best_shares(chances.double().log()).tolist() == pytest.approx([0.3, 0.7], abs=1e-4)


def test_gradient_statistics_are_mean_squares_for_a_segment(run):
    model = lm.load(run, "unrolled").model
    ids = np.array([5, 0] * 200)  # twenty equal streams of one segment
    (segment,) = unbroken_windows([ids[:20]])
    chances = model.log_probabilities(model(segment.inputs))[0][:, 0].exp()
    of_bias = (chances - torch.nn.functional.one_hot(segment.targets[:, 0], model.vocab_size)).mean(0)
    torch.testing.assert_close(gradient_statistics(model, ids)[-1], (20 * of_bias) ** 2 / 20, rtol=1e-3, atol=1e-6)


def test_each_figure_has_its_method_and_the_combination_is_best_on_validation(run, capsys):
    words = ["evaluate", run, "--split", "valid", "--cache", "--dynamic", "--ngram", "--combine"]
    found = json.loads(output(capsys, *words, "--json"))
    assert (found["method"], found["ppl"]) == ("cache+dynamic+ngram", found["combined_ppl"])
    assert found["combined_ppl"] < min(found[f"{name}_ppl"] for name in ("static", "cache", "dynamic", "ngram_alone"))
    assert found["ngram_ppl"] == pytest.approx(found["static_ppl"]), "this network leaves the n-gram nothing to add"
    assert lm.load(run).perplexity(split="valid", method="ngram") == found["ngram_ppl"]
    lines = output(capsys, "evaluate", run, "--ngram", "--cache", "--combine").splitlines()
    labels = [line.partition("[")[2].rstrip("]").partition(";")[0] for line in lines]
    assert labels == ["static", "cache", "ngram_alone", "ngram", "cache+ngram"] and "ngram_share 0]" in lines[-1]
    assert "name two or all of" in refusal("evaluate", run, "--combine")


def test_without_the_training_text_dynamic_evaluation_goes_on_and_the_ngram_is_refused(text, tmp_path):
    own = shutil.copytree(text, tmp_path / "text")
    run = train(tmp_path / "run", own, "trainer.max_steps=3")
    weak = lm.load(run)
    assert weak.perplexity(method="ngram") < weak.perplexity() / 2
    write_lines(own / "train.txt", ["the cat"])
    assert lm.load(run).perplexity(method="dynamic") < lm.load(run).perplexity()
    assert "the train text at" in refusal("evaluate", run, "--ngram")


def test_a_shared_model_finds_the_copy_of_its_text_that_is_unchanged(text, model_copy, tmp_path):
    expected = lm.load(model_copy).evaluate(method="ngram")
    edited = shutil.copytree(text, tmp_path / "text")
    train(tmp_path / "run", edited, "trainer.max_steps=1")  # the cache now names this copy first
    write_lines(edited / "train.txt", ["the cat"])
    assert lm.load(model_copy).evaluate(method="ngram") == expected

"""The neural cache and dynamic evaluation."""

import json

import numpy as np
import pytest
import torch

import lm
from lm import cli
from lm.data.batches import unbroken_windows
from lm.inference.cache import Cache, CacheSettings, cached_losses
from lm.inference.dynamic import DynamicSettings, dynamic_losses
from tests.support import write_lines

METHODS = {
    "cache": lambda model, ids: cached_losses(model, unbroken_windows([ids], 8), CacheSettings(10, 0.5, 0.3)),
    "dynamic": lambda model, ids: dynamic_losses(model, unbroken_windows([ids], 8), DynamicSettings(0.02, 0.01)),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("place", [0, 15, 16, 20])
def test_no_word_is_seen_before_it_is_scored(method, place, run):
    """Then, and only then, the chances of every possible word at a place add up to 1."""
    trained = lm.load(run)
    ids, chances, before = np.array(trained.split_ids("test")[:30]), [], []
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

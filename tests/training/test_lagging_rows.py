"""With a sampled softmax, the optimizer leaves unused rows behind. Nothing but the speed may show it."""

import pytest
import torch
from pytorch_lightning import Callback

import lm
from lm.bench.selfcheck import error
from lm.ops import lag
from lm.ops.update import OPTIMIZERS, Rule, Slot, update
from lm.training import LanguageModelModule, TextDataModule
from tests.support import arguments, assert_same_weights, checkpoint, plain_trainer, write_lines, zipf_lines

QUICK = ["model=quick", "model.embedding_size=9", "model.sampled_words=9", "trainer.precision=32-true"]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("averages", [False, True])
@pytest.mark.parametrize("width", [1, 37])
def test_a_row_has_the_same_bits_whenever_it_is_caught_up_and_is_torchs(optimizer, averages, width, threads):
    threads(3)
    rows, steps = 700, 300  # more steps than are kept
    exact = torch.randn(rows, width).double().requires_grad_()
    exact_average = exact.detach().clone()
    stock = torch.optim.AdamW([exact], betas=(0.7, 0.998)) if optimizer == "adamw" else torch.optim.SGD([exact])
    moments = ["mean", "variance"] if optimizer == "adamw" else []
    slots = []
    for lags in (False, True):
        weight = exact.detach().float()
        state = {name: torch.zeros(rows, width) for name in moments} | ({"average": weight.clone()} if averages else {})
        slots.append(Slot(weight, None, **state, weight_decay=0.15, lag=lag.Lag(weight, state) if lags else None))
    prompt, late = slots
    for step in range(1, steps + 1):
        used = (rows * torch.rand(5) ** 3).long()
        values = torch.randn(5, width) * 10.0 ** torch.randint(-9, 0, (5, 1))  # for some, epsilon decides
        gradient = torch.sparse_coo_tensor(used[None], values, (rows, width), check_invariants=True)
        rate = 0.02 * (1 - step / 400)
        rule = Rule(OPTIMIZERS.index(optimizer), 9.0, rate, 0.7, 0.998, 1e-8, 1 - 0.7**step, 1 - 0.998**step, 1 / step)
        for slot in slots:
            update([slot._replace(gradient=gradient.clone() * torch.nan)], rule, fused=True)  # counts for nothing
            update([slot._replace(gradient=gradient.clone())], rule, fused=True)
        read = torch.randint(rows, (2,))
        late.lag.catch_up(read)
        assert torch.equal(late.weight[read], prompt.weight[read])
        exact.grad = gradient.to_dense().double()
        exact.data *= 1 - rate * 0.15
        stock.param_groups[0].update(lr=rate, weight_decay=0)
        stock.step()
        exact_average.lerp_(exact.detach(), 1 / step)
    assert not torch.equal(late.weight, prompt.weight)
    late.lag.catch_up()
    torch.testing.assert_close(*((slot.weight, *slot[2:5]) for slot in slots), rtol=0, atol=0)
    assert error([late.weight], [exact]) < 1e-5
    assert not averages or error([late.average], [exact_average]) < 1e-5


@pytest.fixture
def words(tmp_path):
    return write_lines(tmp_path / "words.txt", zipf_lines(70))


@pytest.fixture
def lags(monkeypatch):
    """The calls that caught up some rows, and left others behind."""
    seen = []
    catch_up = lag.Lag.catch_up

    def noted(self, rows=None):
        seen.extend([] if rows is None else [rows])
        catch_up(self, rows)

    monkeypatch.setattr(lag.Lag, "catch_up", noted)
    return seen


class Looks(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        self.last = module.model.embedding.weight.detach().clone()


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.head=pointer", "model.average=exponential", "trainer.val_check_interval=7"],
        ["model.tied=false", "cuda_graph=false", "checkpoint_minutes=0.0005"],
    ],
)
def test_a_run_is_the_same_whether_or_not_a_callback_looks(overrides, words, tmp_path, lags):
    looks = Looks()
    lm.fit(*arguments(tmp_path / "a", words, *QUICK, *overrides), callbacks=[looks])
    assert not lags
    lm.fit(*arguments(tmp_path / "b", words, *QUICK, *overrides))
    assert lags
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert torch.equal(looks.last, checkpoint(tmp_path / "b")["state_dict"]["model.embedding.weight"])
    moments = [checkpoint(tmp_path / name)["optimizer_states"][0]["state"] for name in "ab"]
    torch.testing.assert_close(*moments, rtol=0, atol=0)


@pytest.mark.parametrize("fails", [False, True])
def test_every_hook_outside_the_steps_finds_every_row_up_to_date(fails, words, tmp_path, lags):
    class Notes(Callback):
        reads_weights_between_steps = False

        def __init__(self):
            self.seen = []

        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 4:
                trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
                self.seen.append(torch.load(tmp_path / "weights.ckpt")["state_dict"]["model.embedding.weight"])
            if fails and trainer.global_step == 8:
                raise RuntimeError("sabotage")

        def note(self, trainer, module, *_):
            self.seen.append(module.model.embedding.weight.detach().clone())

        on_train_epoch_end = on_exception = note

    def seen(*others):
        config, notes = lm.compose(*arguments(tmp_path, words, *QUICK)), Notes()
        trainer = plain_trainer(max_steps=9, limit_val_batches=0, callbacks=[notes, *others])
        with pytest.raises(RuntimeError, match="sabotage") if fails else torch.enable_grad():
            trainer.fit(LanguageModelModule(config), TextDataModule(config))
        return notes.seen

    found = seen()
    assert lags and len(found) == 2
    torch.testing.assert_close(found, seen(Looks()), rtol=0, atol=0)

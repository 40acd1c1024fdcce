"""The module keeps Lightning's contract: subclasses and callbacks work as with any other LightningModule."""

import copy
import json

import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR

import lm
from lm.callbacks.grad_norm import GradNorm
from lm.callbacks.perplexity import Perplexity
from lm.training import LanguageModelModule, TextDataModule
from tests.support import arguments, plain_trainer, weights

CONSTANT = ["model.schedule=constant", "model.warmup_steps=0"]
OPTIMIZERS = [["model.optimizer=sgd"], ["model.optimizer=adamw", "model.lr=0.01"], ["model.optimizer=torch.optim.SGD"]]


def parts(kind, text, *overrides):
    config = lm.compose(*arguments("unused", text, *overrides))
    torch.manual_seed(0)  # for what a subclass adds
    return kind(config), TextDataModule(config)


def assert_resumes_exactly(kind, text, tmp_path, *overrides, step=10, callbacks=list):
    whole, data = parts(kind, text, *overrides)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=step, save_top_k=-1)
    plain_trainer(max_epochs=2, callbacks=[*callbacks(), saver], enable_checkpointing=True).fit(whole, data)
    resumed, data = parts(kind, text, *overrides)
    trainer = plain_trainer(max_epochs=2, callbacks=callbacks())
    trainer.fit(resumed, data, ckpt_path=tmp_path / f"step={step}.ckpt")
    assert torch.equal(weights(resumed), weights(whole))
    assert trainer.global_step == resumed.progress.step == whole.progress.step
    return whole


def own_loss(module, window):
    features = module(window.inputs).head_input
    logits = functional.linear(features, module.model.head.weight, module.model.head.bias)
    return functional.cross_entropy(logits.flatten(0, 1), window.targets.flatten())


class Rates(Callback):
    def __init__(self):
        self.rates = []

    def on_train_batch_end(self, trainer, module, *_):
        self.rates.append(module.recent[-1].lr)


class SecondLoss(LanguageModelModule):
    def __init__(self, config, **parts):
        super().__init__(config, **parts)
        self.head = nn.Linear(16, 1)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def training_step(self, window, batch_idx):
        guess = self.scale * self.head(self(window.inputs).head_input)
        return super().training_step(window, batch_idx) + (guess - 1).square().mean()


@pytest.mark.parametrize("overrides", OPTIMIZERS)
def test_weights_that_a_subclass_adds_train_and_resume(overrides, text, tmp_path):
    overrides = [*overrides, "model.average=exponential", "model.dropout=0.2"]
    before, _ = parts(SecondLoss, text, *overrides)
    after = assert_resumes_exactly(SecondLoss, text, tmp_path, *overrides)
    assert not torch.equal(after.head.weight, before.head.weight) and after.scale != 1

    after.trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert torch.equal(weights(SecondLoss.load_from_checkpoint(tmp_path / "end.ckpt")), weights(after))


class OwnSGD(LanguageModelModule):
    def configure_optimizers(self):
        groups = [{"params": self.model.rnn.parameters()}, {"params": self.model.head.parameters(), "lr": 0.1}]
        optimizer = torch.optim.SGD(groups, lr=0.5, momentum=0.5)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": ExponentialLR(optimizer, 0.9), "interval": "step"},
        }


def test_a_subclass_with_its_own_optimizer_and_scheduler_matches_a_plain_loop(text):
    module, data = parts(OwnSGD, text, "model=small")
    plain = copy.deepcopy(module)
    windows = []

    class Windows(Callback):
        def on_train_batch_start(self, trainer, module, window, index):
            windows.append(window)

    plain_trainer(max_steps=12, callbacks=[Windows()]).fit(module, data)

    chosen = plain.configure_optimizers()
    optimizer = chosen["optimizer"]
    state = plain.model.initial_state(plain.recipe.batch_size)
    for window in windows:
        features = plain.model(window.inputs, state)
        state = [part.detach() for part in features.state]
        logits = functional.linear(features.head_input, plain.model.head.weight, plain.model.head.bias)
        loss = functional.cross_entropy(logits.flatten(0, 1), window.targets.flatten()) * len(window.inputs)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_([*plain.model.rnn.parameters(), *plain.model.head.parameters()], plain.recipe.clip)
        optimizer.step()
        chosen["lr_scheduler"]["scheduler"].step()
    assert len(windows) == 12
    torch.testing.assert_close(weights(module), weights(plain))


def test_its_own_optimizer_and_scheduler_are_resumed(text, tmp_path):
    assert_resumes_exactly(OwnSGD, text, tmp_path)


class MuonBesideAdamW(LanguageModelModule):
    def __init__(self, config):
        super().__init__(config)
        self.automatic_optimization = False

    def configure_optimizers(self):
        matrices = [weight for weight in self.model.rnn.parameters() if weight.dim() == 2]
        others = [weight for weight in self.parameters() if weight not in set(matrices)]
        return torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.01)

    def training_step(self, window, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(window, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()


def test_two_optimizers_train_and_resume(text, tmp_path):
    module = assert_resumes_exactly(MuonBesideAdamW, text, tmp_path)
    assert module.progress.step == 2 * module.progress.total_windows
    assert module.progress.history[1] < module.progress.history[0] < 19


def test_a_scheduler_for_the_recipes_optimizer_takes_the_schedules_place(text):
    class Scheduled(LanguageModelModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.5), "interval": "step"}]

    rates = Rates()
    plain_trainer(max_steps=3, callbacks=[rates]).fit(*parts(Scheduled, text, "model.lr=1", "model.schedule=linear"))
    assert rates.rates == [1, 0.5, 0.25]


def test_hooks_need_not_call_super(text):
    class Own(LanguageModelModule):
        def training_step(self, window, batch_idx):
            return own_loss(self, window)

        def on_train_start(self): ...

        def on_train_epoch_end(self): ...

        def on_validation_epoch_end(self): ...

    module, data = parts(Own, text, "model.optimizer=adamw", "model.lr=0.01")
    plain_trainer(max_epochs=2, callbacks=[Perplexity(), GradNorm()]).fit(module, data)
    assert module.progress.history[1] < module.progress.history[0] < 19
    assert module.train_ppl is None, "its loss may be anything, so it is not shown as a perplexity"


def test_dropping_the_modules_callbacks_is_refused(text):
    class Own(LanguageModelModule):
        def configure_callbacks(self):
            return []

    with pytest.raises(lm.UserError, match=r"super\(\)\.configure_callbacks\(\)"):
        plain_trainer(max_steps=1).fit(*parts(Own, text))


@pytest.mark.parametrize(
    ("schedule", "expected"), [(CONSTANT, [1, 0.5, 0.25]), (["model.warmup_steps=4"], [0.25, 0.25, 0.1875])]
)
def test_a_rate_that_a_callback_changes_keeps_its_ratio_to_the_schedule(schedule, expected, text):
    class Halve(Callback):
        def on_train_start(self, trainer, module):
            self.scheduler = ExponentialLR(trainer.optimizers[0], 0.5)

        def on_train_batch_end(self, *_):
            self.scheduler.step()

    rates = Rates()
    module, data = parts(LanguageModelModule, text, "model.lr=1", *schedule)
    plain_trainer(max_steps=3, callbacks=[rates, Halve()]).fit(module, data)
    assert rates.rates == pytest.approx(expected)


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.embedding)

    def on_train_start(self, trainer, module):  # Lightning resumes the groups, but not what was unfrozen
        module.model.embedding.requires_grad_(len(trainer.optimizers[0].param_groups) == 2)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.frozen = module.model.embedding.weight.detach().clone()
            self.unfreeze_and_add_param_group(module.model.embedding, optimizer)


@pytest.mark.parametrize("average", ["none", "exponential"])
def test_a_layer_that_is_unfrozen_trains_as_with_torchs_optimizer(average, text):
    trained = []
    for optimizer in ("sgd", "torch.optim.SGD"):
        overrides = [f"model.optimizer={optimizer}", f"model.average={average}", "model.clip=0.5", "model.lr=0.3"]
        module, data = parts(LanguageModelModule, text, *overrides)
        first = module.model.embedding.weight.detach().clone()
        unfreeze = Unfreeze()
        plain_trainer(max_epochs=2, callbacks=[unfreeze, GradNorm()], log_every_n_steps=10).fit(module, data)
        assert torch.equal(unfreeze.frozen, first)
        assert not torch.equal(module.model.embedding.weight, first)
        trained.append(weights(module))
    torch.testing.assert_close(*trained)


def test_a_group_that_was_added_is_resumed(text, tmp_path):
    overrides = ["model.optimizer=adamw", "model.lr=0.01", "model.schedule=cosine", "model.average=exponential"]
    assert_resumes_exactly(LanguageModelModule, text, tmp_path, *overrides, step=30, callbacks=lambda: [Unfreeze()])


@pytest.mark.parametrize("overrides", OPTIMIZERS)
def test_a_weight_that_is_frozen_in_mid_run_stays(overrides, text):
    class Freeze(Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 0:
                self.weight = module.model.head.weight.requires_grad_(False).clone()

    module, data = parts(LanguageModelModule, text, *overrides, "model.weight_decay=0.1")
    freeze = Freeze()
    plain_trainer(max_epochs=2, callbacks=[freeze, GradNorm()], log_every_n_steps=10).fit(module, data)
    assert torch.equal(module.model.head.weight, freeze.weight)


def test_a_callback_that_puts_in_other_weights_leaves_no_stale_perplexity(text):
    module, data = parts(LanguageModelModule, text)
    plain_trainer(max_epochs=3, callbacks=[StochasticWeightAveraging(0.5, 1)]).fit(module, data)
    assert module.valid_ppl is None


class ValidatesOtherWeights(Callback):
    def on_validation_epoch_start(self, trainer, module):
        self.bias = module.model.head.bias.detach().clone()
        module.model.head.bias.data.zero_()

    def on_validation_epoch_end(self, trainer, module):
        if trainer.state.fn == "fit":
            module.model.head.bias.data.copy_(self.bias)


@pytest.mark.parametrize("keep", ["last", "best"])
@pytest.mark.parametrize("callback", [lambda: StochasticWeightAveraging(0.5, 1), ValidatesOtherWeights])
def test_the_results_describe_the_saved_model_whatever_a_callback_did(callback, keep, text, tmp_path):
    lm.fit(*arguments(tmp_path / "run", text, "model.epochs=3", f"model.keep={keep}"), callbacks=[callback()])
    results = json.loads((tmp_path / "run/results.json").read_text())
    model = lm.load(tmp_path / "run")
    assert results["test_ppl"] == pytest.approx(model.perplexity(text / "test.txt"))
    (measured,) = plain_trainer().validate(module_with(model, text), parts(LanguageModelModule, text)[1], verbose=False)
    assert results["valid_ppl"] == pytest.approx(measured["perplexity/valid"])


@pytest.mark.parametrize("callback", [lambda: StochasticWeightAveraging(0.5, 1), EMAWeightAveraging])
@pytest.mark.parametrize("had_it", [True, False])
def test_resuming_a_finished_run_with_an_averaging_callback_keeps_its_model(callback, had_it, text, tmp_path):
    run = tmp_path / "run"
    before = lm.fit(*arguments(run, text, "model.epochs=3"), callbacks=[callback()] if had_it else [])
    averaged = (run / "model/weights.safetensors").read_bytes()
    after = lm.fit(f"resume={run}", callbacks=[callback()])
    assert (run / "model/weights.safetensors").read_bytes() == averaged
    assert (after["valid_ppl"], after["test_ppl"]) == (before["valid_ppl"], before["test_ppl"])


def module_with(model, text):
    module, _ = parts(LanguageModelModule, text)
    module.model.load_state_dict(model.model.state_dict())
    return module


@pytest.mark.parametrize("callback", [LearningRateFinder(), BatchSizeFinder(), ModelPruning("l1_unstructured")])
def test_a_callback_that_cannot_work_is_refused_in_a_line(callback, text):
    with pytest.raises(lm.UserError, match=f"^{type(callback).__name__} .* instead$"):
        plain_trainer(max_steps=1, callbacks=[callback]).fit(*parts(LanguageModelModule, text))


def test_a_network_with_a_swapped_head_is_not_saved_as_a_model(text, tmp_path):
    module, _ = parts(LanguageModelModule, text)
    module.model.head = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 19))
    with pytest.raises(lm.UserError, match="the network's head is not the one"):
        module.save_model(tmp_path / "model")
    assert not (tmp_path / "model").exists()


class Thaw(Callback):
    def setup(self, trainer, module, stage):
        module.model.embedding.requires_grad_(False)

    def on_train_batch_start(self, trainer, module, *_):
        module.model.embedding.requires_grad_(trainer.global_step >= 4)


@pytest.mark.parametrize("overrides", OPTIMIZERS)
def test_a_weight_that_is_only_unfrozen_trains_and_resumes(overrides, text, tmp_path):
    before, _ = parts(LanguageModelModule, text, *overrides)
    overrides = [*overrides, "model.average=exponential"]
    after = assert_resumes_exactly(LanguageModelModule, text, tmp_path, *overrides, callbacks=lambda: [Thaw()])
    assert not torch.equal(after.model.embedding.weight, before.model.embedding.weight)


def test_a_weight_that_is_replaced_between_two_fits_trains(text):
    module, data = parts(LanguageModelModule, text)
    trainer = plain_trainer(max_epochs=1)
    trainer.fit(module, data)
    module.model.head.bias = nn.Parameter(torch.zeros(19))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, data)
    assert module.model.head.bias.abs().min() > 0


def test_options_that_a_subclass_or_a_scheduler_sets_are_resumed(text, tmp_path):
    class Cycled(LanguageModelModule):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.param_groups[0]["weight_decay"] = 0.1
            return [optimizer], [{"scheduler": OneCycleLR(optimizer, 0.02, total_steps=50), "interval": "step"}]

    assert_resumes_exactly(Cycled, text, tmp_path, "model.optimizer=adamw")


def test_a_groups_share_of_the_rate_outlasts_a_rate_of_zero(text):
    module, data = parts(LanguageModelModule, text, "model.schedule=linear")
    trainer = plain_trainer(max_epochs=2, callbacks=[Unfreeze()])
    trainer.fit(module, data)
    trainer.fit_loop.max_epochs = 4
    module.updates.set_rate(module.ledger)
    first, second = (group["lr"] for group in trainer.optimizers[0].param_groups)
    assert (first, second) == pytest.approx((module.recipe.lr / 2, module.recipe.lr / 20))


def test_weight_decay_applies_under_manual_optimization(text):
    class Manual(LanguageModelModule):
        def training_step(self, window, batch_idx):
            self.zero_grad()
            self.manual_backward(super().training_step(window, batch_idx))
            self.optimizers().step()

    trained = []
    for kind in (Manual, LanguageModelModule):
        module, data = parts(kind, text, "model.optimizer=torch.optim.SGD", "model.weight_decay=0.1", "model.clip=null")
        module.automatic_optimization = kind is not Manual
        plain_trainer(max_steps=3).fit(module, data)
        trained.append(weights(module))
    assert torch.equal(*trained)


def test_a_subclasss_own_validation_steers_the_schedule(text):
    class Flat(LanguageModelModule):
        tag = "perplexity/valid"

        def validation_step(self, window, batch_idx):
            self.log(self.tag, 10.0, batch_size=1)

    overrides = ["model.schedule=plateau", "model.decay=0.5", "model.lr=1"]
    trainer = plain_trainer(max_epochs=3)
    trainer.fit(*parts(Flat, text, *overrides))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25

    Flat.tag = "other"
    with pytest.raises(lm.UserError, match="needs perplexity/valid; log it"):
        plain_trainer(max_epochs=1).fit(*parts(Flat, text, *overrides))


class WithAlpha(LanguageModelModule):
    def __init__(self, config, alpha, **parts):
        super().__init__(config, **parts)
        self.save_hyperparameters()


def test_a_subclasss_hyperparameters_are_logged_and_loaded(text, tmp_path):
    module, data = parts(lambda config: WithAlpha(config, 0.3), text)
    trainer = plain_trainer(max_steps=1, logger=CSVLogger(tmp_path))
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert WithAlpha.load_from_checkpoint(tmp_path / "a.ckpt").hparams.alpha == 0.3


def test_two_averages_are_refused(text):
    with pytest.raises(lm.UserError, match=r"use model\.average=none"):
        plain_trainer(callbacks=[EMAWeightAveraging()]).fit(
            *parts(LanguageModelModule, text, "model.average=exponential")
        )


class WithGroup(LanguageModelModule):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        bias = self.model.head.bias
        optimizer.param_groups[0]["params"] = [each for each in optimizer.param_groups[0]["params"] if each is not bias]
        optimizer.add_param_group({"params": [bias], "lr": 0.001})
        return optimizer


def test_a_second_fit_goes_on_with_the_group_that_a_subclass_adds(text):
    trained = []
    for epochs in ([2], [1, 2]):
        module, data = parts(WithGroup, text, "model.optimizer=adamw", "model.lr=0.01", "model.schedule=constant")
        trainer = plain_trainer(limit_train_batches=3, limit_val_batches=0)
        for trainer.fit_loop.max_epochs in epochs:
            trainer.fit(module, data)
        trained.append(weights(module))
    torch.testing.assert_close(*trained, rtol=0, atol=0)


def test_predict_gives_the_log_probabilities_that_the_test_sums(text):
    module, data = parts(LanguageModelModule, text)
    trainer = plain_trainer()
    predicted = torch.cat(trainer.predict(module, data))
    assert len(predicted) == len(data.corpus.ids["test"])
    assert trainer.test(module, data, verbose=False)[0]["perplexity/test"] == pytest.approx(
        predicted.mean().neg().exp()
    )


def test_each_of_two_validation_loaders_has_its_figure_and_the_first_steers(text):
    module, data = parts(LanguageModelModule, text)
    loaders = [data.val_dataloader(), data.test_dataloader()]
    trainer = plain_trainer(max_epochs=1, limit_train_batches=3)
    trainer.fit(module, data.train_dataloader(), loaders)
    logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
    alone = [plain_trainer().validate(module, loader, verbose=False)[0]["perplexity/valid"] for loader in loaders]
    assert [logged[f"perplexity/valid/dataloader_idx_{number}"] for number in (0, 1)] == pytest.approx(alone)
    assert logged["perplexity/valid"] == pytest.approx(alone[0]) and module.progress.history == pytest.approx(alone[:1])
    assert len(plain_trainer().test(module, loaders, verbose=False)) == 2

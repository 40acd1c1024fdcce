"""Further texts to validate on, and the figure that judges a run."""

import json
import statistics

import pytest
import yaml
from pytorch_lightning import Callback

import lm
from lm.runs.monitor import Monitor
from lm.training import LanguageModelModule
from tests.support import (
    OVERFITTING,
    arguments,
    assert_same_weights,
    compare,
    curve,
    hparams_row,
    refusal,
    results,
    train,
)

SMALL_TASK = [
    "data=recall",
    "data.lines=300",
    "data.length=2",
    "data.longer_length=3",
    "data.symbols=4",
    "model.epochs=1",
]
SMALL_TASK += [
    "model.hidden_size=8",
    "model.embedding_size=8",
    "model.num_layers=1",
    "model.warmup_steps=0",
    "trainer.logger=false",
]


class OwnValidation(LanguageModelModule):
    def validation_step(self, window, batch_idx):
        self.log("perplexity/valid", [30.0, 20.0, 25.0][self.progress.epoch], batch_size=1)


class OwnFigure(LanguageModelModule):
    def on_validation_epoch_end(self):
        self.log("perplexity/valid", [30.0, 20.0, 25.0][min(self.progress.epoch, 2)])
        if self.progress.epoch != 1:
            self.log("sometimes", float(self.progress.epoch))


class OwnLoss(LanguageModelModule):
    """Makes one word certain, which ruins the perplexity."""

    def training_step(self, window, batch_idx):
        log_probabilities = self.log_probabilities(window)
        return log_probabilities[..., 3:].mean()

    def on_validation_epoch_end(self):
        self.log("mine", float(self.progress.epoch))


class Peaks(Callback):
    """Logs a figure that is highest after the second epoch."""

    def on_validation_end(self, trainer, module):
        module.log_scalars({"mine": -abs(module.progress.epoch - 1.0)})


def test_a_further_text_changes_nothing_and_has_the_saved_models_figure(text, tmp_path, logged, capsys):
    also = [f"+data.also.same={text}/valid.txt", f"+data.also.other={text}/test.txt"]
    run = train(tmp_path / "runs/with", text, *OVERFITTING, *also)
    without = train(tmp_path / "runs/without", text, *OVERFITTING)
    assert_same_weights(run, without)
    found = results(run)
    assert found["experiment"] == results(without)["experiment"]
    assert found["same_ppl"] == found["valid_ppl"] == found["monitored"] < found["curve"][-1]["same_ppl"]
    assert found["other_ppl"] == pytest.approx(found["test_ppl"], rel=1e-5)
    assert curve(run, "perplexity/same") == curve(run, "perplexity/valid")
    assert hparams_row(run)["Run-result/other_ppl"] == pytest.approx(found["other_ppl"])
    assert "other_ppl" in compare(capsys, tmp_path / "runs", "--html", tmp_path / "report.html")
    assert "other_ppl" in (tmp_path / "report.html").read_text()
    assert str(text) not in (run / "model/config.json").read_text()

    train(without, None, f"resume={without}", also[1])
    assert results(without)["other_ppl"] == pytest.approx(found["other_ppl"], rel=1e-6)
    assert "further text other has changed" in refusal("train", f"resume={run}", f"data.also.other={text}/valid.txt")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("+data.also.news=missing.txt", "missing.txt does not exist"),
        ("+data.also.test=a.txt", "data.also.test cannot be"),
        ("monitor=valid_ppl", "use perplexity/valid"),
        ("monitor=accuracy/valid", "needs answers"),
        ("monitor=perplexity/news", "has not been logged by a validation; log it, or use one of"),
    ],
)
def test_a_text_or_a_figure_that_is_not_there_is_refused(override, words, text, tmp_path):
    assert words in refusal("train", *arguments(tmp_path / "run", text, override))


def test_any_logged_figure_chooses_the_model_and_stops_the_run(text, tmp_path):
    def fit(name, *more):
        recipe = ["model.keep=best", "model.schedule=constant", "monitor=mine", "monitor_mode=max"]
        return lm.fit(*arguments(tmp_path / name, text, *recipe, *more), callbacks=[Peaks()])

    stopped = fit("stopped", "model.epochs=9", "callbacks.early_stopping.patience=2")
    short = fit("short", "model.epochs=2")
    assert (stopped["epochs"], stopped["monitored"]) == (4, 0)
    assert [point["monitored"] for point in stopped["curve"]] == [-1, 0, -1, -2]
    assert (stopped["weights_hash"], stopped["valid_ppl"]) == (short["weights_hash"], short["valid_ppl"])


@pytest.mark.parametrize("module", ["OwnValidation", "OwnFigure"])
def test_a_subclasss_own_perplexity_is_the_runs(module, text, tmp_path):
    found = results(train(tmp_path, text, f"module={__name__}.{module}", "model.epochs=3", "model.keep=best"))
    assert found["valid_ppl"] == found["monitored"] == 20
    assert [point["valid_ppl"] for point in found["curve"]] == [30, 20, 25]


def test_a_loss_of_ones_own_is_not_called_diverged_for_its_perplexity(text, tmp_path):
    found = results(train(tmp_path, text, f"module={__name__}.OwnLoss", "monitor=mine", "monitor_mode=max"))
    assert (found["status"], found["monitored"]) == ("finished", 1)
    assert found["valid_ppl"] > 10 * found["vocab_size"]


def test_a_search_picks_the_trial_with_the_best_accuracy_on_a_further_text(tmp_path):
    search = [
        "-m",
        "experiment=optuna",
        "hydra.sweeper.n_trials=3",
        "monitor=accuracy/longer",
        f"hydra.sweep.dir={tmp_path}",
    ]
    train(
        None,
        None,
        *search,
        *SMALL_TASK,
        "model.batch_size=16",
        "model.hidden_size=24",
        "model.embedding_size=24",
        "model.epochs=3",
    )
    accuracies = [results(trial)["longer_accuracy"] for trial in tmp_path.glob("[0-9]_*")]
    assert (
        min(accuracies)
        < max(accuracies)
        == yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"]
    )


def test_runs_are_ranked_and_pooled_by_the_monitored_figure(tmp_path, capsys):
    grid = ["-m", "seed=1,2", "model.lr=0,0.05", "monitor=accuracy/longer", f"hydra.sweep.dir={tmp_path}/grid"]
    train(None, None, *grid, *SMALL_TASK)
    rows = json.loads(
        compare(capsys, tmp_path, "--json", "--plot", tmp_path / "plot.png", "--html", tmp_path / "a.html")
    )
    assert [row["monitored"] for row in rows] == sorted((row["longer_accuracy"] for row in rows), reverse=True)
    for lr in (0, 0.05):
        own = [row for row in rows if row["settings"]["model.lr"] == lr]
        assert (
            own[0]["monitored_mean"]
            == own[0]["longer_accuracy_mean"]
            == statistics.fmean(row["monitored"] for row in own)
        )
    assert rows[0]["monitored_diff"] is None and rows[-1]["monitored_diff"] < 0
    assert "Ranked by the highest accuracy/longer" in compare(capsys, tmp_path)


def test_only_an_accuracy_is_maximised_by_default():
    assert {Monitor(tag).mode for tag in ("accuracy/valid", "val_acc", "probe/Accuracy")} == {"max"}
    assert {Monitor(tag).mode for tag in ("perplexity/vaccines", "perplexity/acc", "accents")} == {"min"}


def test_a_figure_counts_only_for_the_validation_that_has_logged_it(text, tmp_path):
    found = results(train(tmp_path / "a", text, f"module={__name__}.OwnFigure", "model.epochs=3", "monitor=sometimes"))
    assert [point.get("monitored") for point in found["curve"]] == [0, None, 2]
    found = results(train(tmp_path / "b", text, "monitor=loss/train", "trainer.log_every_n_steps=1000"))
    assert found["curve"][0]["monitored"] > found["monitored"] > 0

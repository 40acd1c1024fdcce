import json
import shutil
import signal

import pytest
import yaml

import lm
from lm import cli
from lm.runs import study_record
from lm.sweeps.trust import preset_may_name_code
from lm.tracking.curves import chart_of
from lm.tracking.ranking import find_runs, rankings
from lm.tracking.study import StudyView
from tests.support import ROOT, arguments, compare, finish, refusal, results, saboteur, start, train

SMALL = ["hydra.sweeper.n_trials=3", "hydra.sweeper.seeds=2", "hydra.sweeper.sampler.n_startup_trials=2"]
CELLS = "model.cell=lstm,gru"
PRUNE_ALL = ["hydra.sweeper.pruner=threshold", "hydra.sweeper.pruner_args.upper=1"]


def command(folder, text, *overrides, experiment="study"):
    short = ["trainer.limit_train_batches=2", "threads=1", "trainer.enable_checkpointing=false"]
    given = arguments(folder, text, *short, f"hydra.sweep.dir={folder}", f"experiment={experiment}", *overrides)
    return ["-m", *given]


def table_of(study):
    return (study / "table.tex").read_text()


@pytest.fixture(scope="module")
def study(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "study"
    cli.main(["train", *command(folder, text, *SMALL, CELLS)])
    return folder


def test_contestants_get_equal_trials_and_only_new_seeds_see_the_test(study, capsys):
    record = study_record.read(study)
    for contestant in record.contestants:
        trials = [results(study / trial.folder) for trial in contestant.trials]
        finals = [results(study / run) for run in contestant.runs]
        assert [(each["settings"]["seed"], each["test_tokens"]) for each in trials] == [(1, None)] * 3
        assert [each["settings"]["seed"] for each in finals if each["test_ppl"]] == [2, 3]
        assert [each["settings"]["model.lr"] == 1 for each in trials] == [True, False, False]  # The preset's own.
        assert (contestant.tuned["model.lr"].low, contestant.tuned["model.lr"].high) == (0.25, 4)  # They suit SGD.
        best = min(trials, key=lambda each: each["valid_ppl"])
        assert {each["experiment"] for each in finals} == {best["experiment"]}
        assert contestant.tuned["model.lr"].value == best["settings"]["model.lr"]

    rows = lm.compare(study.parent)
    assert rows == json.loads(compare(capsys, study, "--json"))
    assert [row["seeds"] for row in rows] == [2] * 4  # The seed that was tuned on is not among them.
    for row in rows:
        line = next(
            line for line in table_of(study).splitlines() if line.startswith(row["settings"]["model.cell"].upper())
        )
        assert f"& {row['parameters']:,} &" in line
        assert f"& {row['test_ppl_mean']:.2f} $\\pm$ {row['test_ppl_std']:.2f} &" in line
    assert compare(capsys, study, "--latex") in table_of(study)


def test_the_report_has_the_best_figure_so_far_and_names_an_edge(study):
    record = study_record.read(study)
    record.contestants[0].trials = [study_record.Trial("", "", figure) for figure in (None, 9, 7, None, 8)]
    line = StudyView(study, record, find_runs([study])).chart().lines[0]
    assert (line.band.x.tolist(), line.band.mean.tolist()) == ([2, 3, 4, 5], [9, 7, 7, 7])

    page = (study / "report.html").read_text()
    assert "trials spent" in page and str(study.parent) not in page
    for name, contestant in zip(["LSTM", "GRU"], record.contestants, strict=True):
        rate = contestant.tuned["model.lr"].value
        assert (f"{name}: the best model.lr" in page) == (not 0.25 * 16**0.05 < rate < 4 / 16**0.05)


def test_a_study_keeps_its_budget(study):
    assert "keeps its trials" in refusal("train", f"resume={study}", "hydra.sweeper.n_trials=4")


def test_differences_are_from_the_baseline(study, capsys):
    last = max(lm.compare(study), key=lambda row: row["valid_ppl_mean"])
    rows = lm.compare(study, baseline=last["run"])
    for row in rows:
        difference = row["valid_ppl_mean"] - last["valid_ppl_mean"]
        assert row["valid_ppl_diff"] == (pytest.approx(difference) if difference else None)
    assert f"from {last['settings']['model.cell'].upper()}" in compare(capsys, study, "--baseline", last["run"])
    assert "from the baseline" in compare(capsys, study.parent, "--baseline", last["run"])
    assert "not a finished run" in refusal("compare", study, "--baseline", study)


@pytest.mark.slow
def test_a_study_that_is_killed_twice_resumes_to_the_unbroken_table(study, text, tmp_path):
    cut = tmp_path / "cut"
    words = command(cut, text, *SMALL, CELLS, "trainer.enable_checkpointing=true")
    for number, run in enumerate(["1_cell-gru_trial-1", "0_cell-lstm_seed-3"]):
        kill = saboteur("SignalOnce", number=signal.SIGKILL, step=3, marker=tmp_path / str(number), trial=run)
        finish(start(ROOT / "train.py", *words, *kill), -signal.SIGKILL)
        words = [f"resume={cut}"]
    train(None, None, *words, kill[0])
    assert table_of(cut) == table_of(study)


@pytest.mark.parametrize("launcher", [["experiment=parallel"], ["experiment=slurm", "hydra/launcher=submitit_local"]])
@pytest.mark.slow
def test_a_launcher_changes_no_figure(launcher, study, text, tmp_path):
    finish(start(ROOT / "train.py", *command(tmp_path / "study", text, *SMALL, CELLS), *launcher))
    assert table_of(tmp_path / "study") == table_of(study)


def test_a_contestant_that_always_diverges_is_named_and_the_others_finish(text, tmp_path):
    sizes = ["hydra.sweeper.n_trials=2", "hydra.sweeper.seeds=1"]
    cli.main(["train", *command(tmp_path, text, *sizes, "model.lr=1e38,0.5", "model.clip=null")])
    assert "LSTM (model.lr=1e+38) has no result. Of its 2 trials: 2 diverged." in table_of(tmp_path)
    assert "\nLSTM (model.lr=0.5) & " in table_of(tmp_path)


def test_a_moved_study_is_repeated_from_its_own_presets(text, tmp_path, monkeypatch):
    (tmp_path / "lab/conf/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "lab")
    shutil.copytree(text, "text")
    for name, content in {
        "base": "defaults: [small, _self_]\nlr: 0.5",
        "mine": "defaults: [base]",
        "other": "",
    }.items():
        (tmp_path / f"lab/conf/model/{name}.yaml").write_text(content)
    sizes = ["hydra.sweeper.n_trials=2", "hydra.sweeper.seeds=1", "hydra.sweeper.sampler.seed=null"]
    cli.main(["train", *command("study", "text", *sizes, "model=mine")])
    monkeypatch.chdir(tmp_path)
    sent = (tmp_path / "lab").rename("sent")
    shutil.rmtree(sent / "conf")
    assert sorted(path.stem for path in sent.glob("study/presets/*/*")) == ["base", "mine"]

    cli.main(["train", "rerun=sent/study", "hydra.sweep.dir=again"])
    assert table_of(tmp_path / "again") == table_of(sent / "study")

    with (sent / "text/train.txt").open("a") as file:
        file.write("the cat sees the cat\n")
    with pytest.raises(SystemExit, match="the text has changed"):
        cli.main(["train", "rerun=sent/study", "hydra.sweep.dir=edited"])
    assert len(find_runs([tmp_path / "edited"])) == 1
    (sent / "study/presets/model/base.yaml").write_text("layer: evil.Layer")
    assert "could run code" in refusal("train", "rerun=sent/study")


@pytest.mark.parametrize(
    "preset",
    [
        "cell: evil.cell",
        "layer: [recurrent, evil.Layer]",
        "module: evil.Module",
        "model: {optimizer: evil.Optimizer}",
        "callbacks: {x: {_target_: os.system}}",
        "lr: ${oc.env:KEY}",
        "hydra: {job: {env_set: {LD_PRELOAD: evil.so}}}",
        "# @package hydra.launcher\nsetup: [evil]",
        "defaults: [other@hydra.launcher]",
        "defaults: [{model@hydra: other}]",
        "defaults: [../../elsewhere]",
    ],
)
def test_a_saved_preset_cannot_name_code(preset):
    assert preset_may_name_code(preset.encode())


def test_our_own_presets_would_pass_as_a_labs():
    for path in [*ROOT.glob("conf/model/*.yaml"), *ROOT.glob("conf/experiment/*.yaml")]:
        assert not preset_may_name_code(path.read_bytes()), path


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_pruned_trial_keeps_its_curve_and_is_no_result(devices, text, tmp_path):
    overrides = [
        *PRUNE_ALL,
        "hydra.sweeper.n_trials=1",
        "model.epochs=4",
        f"trainer.devices={devices}",
        "trainer.logger=true",
    ]
    for words in (command(tmp_path, text, *overrides, experiment="optuna"), [f"resume={tmp_path}"]):
        with pytest.raises(SystemExit, match=r"^1$"):
            cli.main(["train", *words])
        (run,) = find_runs([tmp_path])
        assert (run.status, run.has_failed, [point["step"] for point in run.results["curve"]]) == ("pruned", False, [2])
    assert not (tmp_path / "optimization_results.yaml").exists()


def test_a_trial_is_not_pruned_at_its_end(text, tmp_path):
    overrides = [*PRUNE_ALL, "hydra.sweeper.n_trials=1", "model.epochs=1"]
    cli.main(["train", *command(tmp_path, text, *overrides, experiment="optuna")])
    assert yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())["best_value"] > 1


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["seed=1,2"], "hydra.sweeper.seeds"),
        (["monitor_mode=min,max"], "one metric"),
        (["data.length=interval(3,9)"], "one text"),
        (["data.min_count=interval(1,9)", "monitor=perplexity/other"], "cannot rank"),
        (["model.lr=tag(log,interval(0.0,1.0))"], "not a valid search range"),
        (["hydra.sweeper.pruner=medium"], "use one of"),
        (["hydra.sweeper.pruner=median", "hydra.sweeper.pruner_args.x=1"], "pruner_args"),
        (["hydra.sweeper.direction=maximize"], "search for the worst"),
        (["hydra.sweeper.n_trials=0"], "n_trials"),
    ],
)
def test_a_study_that_cannot_be_fair_is_refused(overrides, cause, text, tmp_path):
    assert cause in refusal("train", *command(tmp_path / "study", text, *overrides))
    assert not (tmp_path / "study").exists()


def test_the_final_figure_is_drawn_against_a_setting_or_a_count(text, tmp_path, capsys):
    grid = [CELLS, "data.fraction=1,0.1", "trainer.max_steps=1", f"hydra.sweep.dir={tmp_path}"]
    cli.main(["train", "-m", *arguments(tmp_path, text, *grid)])
    (ranking,) = rankings(find_runs([tmp_path]))
    figures = {
        (run.settings["model.cell"], run.settings["data.fraction"]): run.figure("valid_ppl") for run in ranking.runs
    }
    chart = chart_of(ranking, "data.fraction")
    assert chart.is_logarithmic
    assert {line.label: (line.band.x.tolist(), line.band.mean.tolist()) for line in chart.lines} == {
        f"cell={cell}": ([0.1, 1], [figures[cell, 0.1], figures[cell, 1]]) for cell in ("lstm", "gru")
    }
    counts = {place for line in chart_of(ranking, "parameters").lines for place in line.band.x}
    assert counts == {run.figure("parameters") for run in ranking.runs}
    compare(capsys, tmp_path, "--x", "data.fraction", "--plot", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "not a number" in refusal("compare", tmp_path, "--x", "model.cell", "--plot", tmp_path / "plot.png")


def test_ranges_suit_another_optimizer_and_keep_their_digits(text, tmp_path):
    ranges = ["model.optimizer=sgd,adamw", "model.beta2=interval(0.999,0.9999)", "hydra.sweeper.n_trials=2"]
    cli.main(["train", *command(tmp_path, text, *ranges, "hydra.sweeper.seeds=1")])
    sgd, adamw = (results(next(tmp_path.glob(f"{place}_*_trial-1")))["settings"] for place in (0, 1))
    assert 0.25 <= sgd["model.lr"] <= 4 and 3e-4 <= adamw["model.lr"] <= 3e-2
    assert 0.999 < adamw["model.beta2"] < 0.9999


def test_what_a_study_has_tuned_splits_no_line(study):
    lines = chart_of(rankings(find_runs([study]))[0], "parameters").lines
    assert sorted(line.label for line in lines) == ["cell=gru", "cell=lstm"]

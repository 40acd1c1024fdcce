import csv
import io
import json
import os
import shutil
import signal
import statistics
import time

import psutil
import pytest
import yaml

from lm import cli
from lm.tracking.ranking import find_runs
from tests.support import (
    ROOT,
    arguments,
    assert_board_is_true,
    compare,
    finish,
    refusal,
    results,
    saboteur,
    snapshot,
    start,
    train,
)


def sweep(folder, text, *overrides):
    given = arguments(folder, text, "trainer.max_steps=8", f"hydra.sweep.dir={folder}", *overrides)
    return [*given[:3], "-m", *given[3:]]


def test_a_grid_finishes_around_a_diverging_trial_and_ranks_the_rest(text, tmp_path, capsys):
    cli.main(["train", *sweep(tmp_path, text, "model.lr=1e38,0.01,0.5", "model.clip=null", "seed=1,2")])
    table = capsys.readouterr().out
    rows = json.loads(compare(capsys, tmp_path, "--json"))
    assert [row["status"] for row in rows] == ["finished"] * 4 + ["diverged"] * 2
    assert [row["settings"]["model.lr"] for row in rows] == [0.5, 0.5, 0.01, 0.01, 1e38, 1e38]
    assert set(rows[0]["settings"]) == {"seed", "model.lr"} and "non-finite" in rows[-1]["error"]
    assert rows[0]["valid_ppl_mean"] == pytest.approx(statistics.mean(row["valid_ppl"] for row in rows[:2]))
    assert rows[0]["valid_ppl_std"] == pytest.approx(statistics.stdev(row["valid_ppl"] for row in rows[:2]))
    assert table.index("lr-0.5_seed-1") < table.index("2_lr-0.01_seed-1") < table.index("0_lr-1e") < table.index("Mean")

    from_csv = list(csv.DictReader(io.StringIO(compare(capsys, tmp_path, "--csv", "--plot", tmp_path / "plot.png"))))
    assert [row["run"] for row in from_csv] == [row["run"] for row in rows]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_refused_trial_has_a_row_and_a_sweep_with_no_survivor_fails(text, tmp_path):
    with pytest.raises(SystemExit, match=r"^1$"):
        cli.main(["train", *sweep(tmp_path, text, "model.dropout=1.5,2", "trainer.logger=true")])
    assert ["model.dropout" in run.results["error"] for run in find_runs([tmp_path])] == [True, True]
    assert_board_is_true(tmp_path / "0_dropout-1.5")


@pytest.mark.slow
def test_optuna_finds_the_lowest_validation_perplexity(text, tmp_path):
    storage = f"hydra.sweeper.storage=sqlite:///{tmp_path}/study.db"
    finish(start(ROOT / "train.py", *sweep(tmp_path, text, "experiment=optuna", "hydra.sweeper.n_trials=3", storage)))
    runs, best = find_runs([tmp_path]), yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert len(runs) == 3 and runs[0].results["valid_ppl"] == best["best_value"]
    assert runs[0].settings["model.lr"] == best["best_params"]["model.lr"]


@pytest.mark.parametrize(
    "overrides",
    [["experiment=parallel"], ["experiment=slurm", "hydra/launcher=submitit_local"], ["trainer.devices=2"]],
    ids=["parallel", "submitit", "ddp"],
)
@pytest.mark.slow
def test_each_launcher_runs_each_trial_once_with_its_own_settings(overrides, text, tmp_path):
    if "experiment=slurm" in overrides:  # submitit's warning, after which it runs the trial again
        overrides = [*overrides, *saboteur("SignalOnce", number=signal.SIGUSR2, step=3, marker=tmp_path / "m", trial=0)]
    command = [ROOT / "train.py", *sweep(tmp_path, text, *overrides, "model.lr=0.01,0.5")]
    out, _ = finish(start(*command, env={"OMP_NUM_THREADS": None}))
    assert [(run.status, run.settings["model.lr"]) for run in find_runs([tmp_path])] == [
        ("finished", 0.5),
        ("finished", 0.01),
    ]
    assert out.count("valid_ppl") == 1
    if "experiment=slurm" in overrides:
        assert "Interrupted at step" in (tmp_path / "0_lr-0.01/train.log").read_text()
    else:  # two processes share the cores
        assert int(results(tmp_path / "0_lr-0.01")["hardware"].split()[-2]) <= max(1, os.cpu_count() // 2)


def table_of(folder):
    figures = ("steps", "valid_ppl", "test_ppl")
    return [(run.path.name, run.status, *map(run.figure, figures)) for run in find_runs([folder])]


@pytest.mark.slow
def test_an_interrupted_grid_is_refused_a_new_start_and_resumes_to_the_unbroken_table(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grid = ["model.lr=1e38,0.5", "model.clip=null", "seed=1,2,3", "model.dropout=0.2"]
    whole, cut = tmp_path / "whole", tmp_path / "outputs/cut, é"
    cli.main(["train", *sweep(whole, text, *grid)])
    ctrl_c = saboteur("SignalOnce", number=signal.SIGINT, step=3, marker=tmp_path / "marker", trial=4)
    command = ["train", *sweep(cut, text, *grid, *ctrl_c)]
    with pytest.raises(SystemExit, match="130"):
        cli.main(command)
    before = snapshot(cut)
    assert f"use resume={cut}" in refusal(*command)
    assert "could run code" in refusal("train", f"resume={cut}")
    for override in ("seed=1,2,3,4", "model.dropout=0.3", "model.epochs=9", "backend=fused,cudnn"):
        assert "cannot change" in refusal("train", f"resume={cut}", "+callbacks.kill=null", override)
    assert snapshot(cut) == before

    over = {path: content for path, content in before.items() if path.relative_to(cut).parts[0][0] in "0123"}
    train(None, None, "resume=latest", "+callbacks.kill=null", "seed=1,2,3")
    assert table_of(cut) == table_of(whole)
    assert over.items() < snapshot(cut).items()


@pytest.mark.parametrize(
    "override",
    [
        "+callbacks.x._target_=os.system",
        "model.cell=lstm,evil.cell",
        "model.optimizer=evil.Optimizer",
        "+model={cell:evil.cell}",
        "seed=${evil:}",
        "+hydra.job.env_set.LD_PRELOAD=evil.so",
        "hydra.launcher.setup=[evil]",
        "hydra.launcher.partition='a;evil'",
        "hydra.sweeper.custom_search_space=evil.f",
        "+hydra.sweeper.params.model.cell=evil.cell",
        "--config-dir=evil",
    ],
)
def test_a_sweeps_folder_cannot_name_code(override, tmp_path):
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"format_version": 1, "overrides": [override]}))
    assert "could run code" in refusal("train", f"resume={tmp_path}")


def test_a_grid_of_the_first_release_resumes_from_hydras_record(text, tmp_path):
    cli.main(["train", *sweep(tmp_path, text, "seed=1,2")])
    whole = table_of(tmp_path)
    (tmp_path / "sweep.yaml").unlink()
    shutil.rmtree(tmp_path / "1_seed-2")
    train(None, None, f"resume={tmp_path}")
    assert table_of(tmp_path) == whole


@pytest.mark.slow
def test_a_killed_search_resumes_to_the_unbroken_one(text, tmp_path):
    import optuna

    whole, cut = tmp_path / "whole", tmp_path / "cut"
    search = ["experiment=optuna", "hydra.sweeper.n_trials=5", "hydra.sweeper.sampler.n_startup_trials=2"]
    storage = f"sqlite:///{tmp_path}/study.db"
    kill = saboteur("SignalOnce", number=signal.SIGKILL, step=3, marker=tmp_path / "marker", trial=2)
    unseeded = ["hydra.sweeper.sampler.seed=null", f"hydra.sweeper.storage={storage}"]
    finish(start(ROOT / "train.py", *sweep(cut, text, *search, *unseeded, *kill, "threads=1")), -signal.SIGKILL)
    train(None, None, f"resume={cut}", kill[0])

    seed = yaml.safe_load((cut / "sweep.yaml").read_text())["sampler_seed"]
    cli.main(["train", *sweep(whole, text, *search, f"hydra.sweeper.sampler.seed={seed}")])
    assert table_of(cut) == table_of(whole) and len(table_of(cut)) == 5
    study = optuna.load_study(study_name="wordlm", storage=storage)
    assert sorted(trial.value for trial in study.trials) == [row[3] for row in table_of(whole)]

    train(None, None, f"resume={next(whole.glob('1_*'))}", "model.epochs=9")
    train(None, None, f"resume={whole}")
    assert len(table_of(whole)) == 5

    study.tell(study.ask(), 123.0)  # Another search shares the database.
    train(None, None, f"resume={cut}", kill[0], "hydra.sweeper.n_trials=6")
    assert (len(table_of(cut)), len(study.trials)) == (6, 7)


def test_trials_that_were_refused_run_once_the_cause_is_mended(text, tmp_path):
    with pytest.raises(SystemExit):
        cli.main(["train", *sweep(tmp_path / "sweep", text, "seed=1,2", "trainer.devices=3")])
    train(None, None, f"resume={tmp_path / 'sweep'}", "trainer.devices=1")
    assert [run.status for run in find_runs([tmp_path])] == ["finished", "finished"]


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["Ctrl-C", "SIGKILL of the parent"])
@pytest.mark.slow
def test_parallel_trials_save_and_end_with_their_sweep(send, text, tmp_path):
    overrides = [
        "experiment=parallel",
        "hydra.launcher.n_jobs=3",
        "seed=1,2",
        "model.epochs=10000",
        "trainer.max_steps=null",
    ]
    parent = start(ROOT / "train.py", *sweep(tmp_path / "sweep", text, *overrides), start_new_session=True)
    try:
        while len(list(tmp_path.glob("sweep/*/checkpoints/last.ckpt"))) < 2:
            assert parent.poll() is None, parent.communicate()
            time.sleep(0.1)
        workers = psutil.Process(parent.pid).children()
        send(parent.pid, signal.SIGINT if send is os.killpg else signal.SIGKILL)
        _, screen = finish(parent, 130 if send is os.killpg else -signal.SIGKILL)  # the workers hold its pipes too
    finally:
        for process in psutil.Process(parent.pid).children() if parent.poll() is None else []:
            process.kill()
        parent.kill()
    assert [results(trial)["status"] for trial in tmp_path.glob("sweep/?_*")] == ["interrupted", "interrupted"]
    assert len(workers) >= 3 and "Traceback" not in screen


def test_hydras_mode_asks_for_a_sweep_without_the_flag(text, tmp_path):
    sweep = [f"hydra.sweep.dir={tmp_path / 'sweep'}", "hydra.mode=MULTIRUN", "trainer.max_steps=1"]
    train(tmp_path / "unused", text, *sweep)
    assert [run.results["steps"] for run in find_runs([tmp_path / "sweep"])] == [1]


@pytest.mark.parametrize("way", [["--config-dir", "elsewhere"], ["hydra.searchpath=[file://elsewhere]"]], ids=str)
def test_a_sweep_from_another_folder_of_settings_resumes(way, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere/experiment").mkdir(parents=True)
    (tmp_path / "elsewhere/experiment/paper.yaml").write_text("# @package _global_\nmodel: {lr: 0.125}\n")
    sweep = tmp_path / "sweep"
    own = ["experiment=paper", "seed=1,2", "trainer.max_steps=1", f"hydra.sweep.dir={sweep}"]
    cli.main(["train", "-m", *way, *arguments(tmp_path / "unused", text, *own)])
    shutil.rmtree(sweep / "1_seed-2")
    monkeypatch.chdir(sweep.parent.parent)
    cli.main(["train", f"resume={sweep}"])
    assert [(run.status, run.settings["model.lr"]) for run in find_runs([sweep])] == [("finished", 0.125)] * 2

    monkeypatch.setenv("WORDLM_CACHE", str(tmp_path / "another machine's"))
    shutil.rmtree(sweep / "1_seed-2")
    cli.main(["train", f"resume={sweep}"])
    assert [(run.status, run.settings["model.lr"]) for run in find_runs([sweep])] == [("finished", 0.125)] * 2

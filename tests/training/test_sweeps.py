import csv
import io
import json
import os
import statistics

import pytest
import yaml

from lm import cli
from lm.runs.compare import find_runs
from tests.support import ROOT, arguments, finish, refusal, results, start


def sweep(folder, text, *overrides):
    given = arguments(folder, text, "trainer.max_steps=8", f"hydra.sweep.dir={folder}", *overrides)
    return [*given[:3], "-m", *given[3:]]


def compare(capsys, *words):
    capsys.readouterr()
    cli.main(["compare", *map(str, words)])
    return capsys.readouterr().out


def test_a_grid_finishes_around_a_diverging_trial_and_ranks_the_rest(text, tmp_path, capsys):
    cli.main(["train", *sweep(tmp_path, text, "model.lr=1e38,0.01,0.5", "model.clip=null", "seed=1,2")])
    table = capsys.readouterr().out
    rows = json.loads(compare(capsys, tmp_path, "--json"))
    assert [row["status"] for row in rows] == ["finished"] * 4 + ["failed"] * 2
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
        cli.main(["train", *sweep(tmp_path, text, "model.dropout=1.5,2")])
    assert ["model.dropout" in run.results["error"] for run in find_runs([tmp_path])] == [True, True]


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
def test_each_launcher_runs_each_trial_once_with_its_own_settings(overrides, text, tmp_path):
    command = [ROOT / "train.py", *sweep(tmp_path, text, *overrides, "model.lr=0.01,0.5")]
    out, _ = finish(start(*command, env={"OMP_NUM_THREADS": None}))
    assert [(run.status, run.settings["model.lr"]) for run in find_runs([tmp_path])] == [
        ("finished", 0.5),
        ("finished", 0.01),
    ]
    assert out.count("valid_ppl") == 1
    if "experiment=slurm" not in overrides:  # two processes share the cores
        assert int(results(tmp_path / "0_lr-0.01")["hardware"].split()[-2]) <= max(1, os.cpu_count() // 2)


def test_compare_without_runs_says_so(tmp_path):
    assert "no runs under" in refusal("compare", tmp_path)

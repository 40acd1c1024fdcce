"""`compare`, on made-up results."""

import csv
import io
import json

import pytest
from filelock import FileLock
from scipy import stats

from lm.runs.folder import RunFolder
from lm.text import printing as tables
from lm.tracking import curves
from lm.tracking.groups import by_setting
from lm.tracking.ranking import find_runs
from tests.support import compare, refusal, snapshot

FIGURES = {0.1: [80.0, 81.0, 82.5], 0.2: [80.5, 83.0, 81.9, 82.2], 0.3: [90.0, 90.5], 0.4: [95.0]}


def write_run(path, valid_ppl, seed=1, status="finished", curve=(), **model):
    run = RunFolder(path)
    run.write_config({"seed": seed, "model": model})
    run.report(status=status, valid_ppl=valid_ppl, test_ppl=valid_ppl - 3, curve=list(curve))
    return path


@pytest.fixture
def sweep(tmp_path):
    for lr, values in FIGURES.items():
        for seed, value in enumerate(values):
            write_run(tmp_path / f"{lr}_{seed}", value, seed, lr=lr)
    write_run(tmp_path / "half", 10.0, seed=9, status="interrupted", lr=0.3)
    return tmp_path


def test_the_difference_from_the_best_has_welchs_interval(sweep, capsys):
    rows = {row["settings"]["model.lr"]: row for row in json.loads(compare(capsys, sweep, "--json"))}
    for lr in (0.2, 0.3):
        expected = stats.ttest_ind(FIGURES[lr], FIGURES[0.1], equal_var=False).confidence_interval(0.95)
        assert (rows[lr]["valid_ppl_diff_low"], rows[lr]["valid_ppl_diff_high"]) == pytest.approx(expected)
    assert rows[0.1]["valid_ppl_diff"] is None
    assert rows[0.4]["valid_ppl_diff"] == pytest.approx(95 - 243.5 / 3) and rows[0.4]["valid_ppl_diff_low"] is None

    best, near, far, single = compare(capsys, sweep).splitlines()[-4:]
    assert "best" in best and "within noise" in near and "too few seeds" in single
    assert "+9.08 (" in far and "noise" not in far


def test_markdown_and_latex_have_the_figures_of_the_plain_table(sweep, capsys):
    assert "| 3 | 81.17 ± 1.26 | 78.17 ± 1.26 | 0.1 | best | best |" in compare(capsys, sweep, "--markdown")
    assert r"3 & 81.17 $\pm$ 1.26 & 78.17 $\pm$ 1.26 & 0.1 & best & best \\" in compare(capsys, sweep, "--latex")


def test_names_and_values_stay_text(tmp_path, capsys):
    write_run(tmp_path / "[a]|*b*", 80.0, name="=1+1")
    write_run(tmp_path / "_c_d", 81.0, name="<b>&\\input{x}%$--\n")
    markdown = compare(capsys, tmp_path, "--markdown")
    assert all(text in markdown for text in (r"\[a\]\|\*b\*", r"\_c_d", r"\<b\>\&\\input{x}%\$-- "))
    latex = compare(capsys, tmp_path, "--latex")
    assert r"{[}a]\textbar{}{*}b{*}" in latex
    assert r"\textless{}b\textgreater{}\&\textbackslash{}input\{x\}\%\$-{}- " in latex
    assert next(csv.DictReader(io.StringIO(compare(capsys, tmp_path, "--csv"))))["model.name"] == "'=1+1"
    assert tables.markdown_text("a__b") == r"a\_\_b"


def point(step, seconds, valid_ppl):
    return {"step": step, "tokens": 100 * step, "seconds": seconds, "valid_ppl": valid_ppl}


def test_a_plot_has_a_band_over_the_validations_that_the_seeds_share(tmp_path, capsys):
    write_run(tmp_path / "a", 80, seed=1, curve=[point(10, 1, 90), point(20, 2, 80)])
    write_run(tmp_path / "b", 84, seed=2, curve=[point(10, 3, 92), point(13, 4, 70), point(20, 6, 84)])
    write_run(tmp_path / "c", 99, seed=3, status="failed", curve=[point(10, 1, 99)])
    for x, expected in {"seconds": [2, 4], "steps": [10, 20], "tokens": [1000, 2000]}.items():
        (label, band), (failed_label, _) = curves._lines(find_runs([tmp_path]), x)
        assert [list(part) for part in band] == [expected, [91, 82], [90, 80], [92, 84]]
    assert (label, failed_label) == ("(2 seeds)", "seed=3 (failed)")
    compare(capsys, tmp_path, "--plot", tmp_path / "plot.svg", "--x", "tokens")
    assert "tokens trained on" in (tmp_path / "plot.svg").read_text()


def test_a_dead_run_is_told_from_a_live_one_without_writing(tmp_path):
    dead = write_run(tmp_path / "dead", 80, status="running")
    live = write_run(tmp_path / "live", 81, status="running")
    with FileLock(live / ".lock"):
        before = snapshot(tmp_path)
        assert [run.status for run in find_runs([tmp_path])] == ["interrupted", "running"]
    assert snapshot(tmp_path) == before and not (dead / ".lock").exists()


def test_what_compare_cannot_do_is_refused(sweep):
    (sweep / "empty").mkdir()
    assert "no runs under" in refusal("compare", sweep / "empty")
    assert "add --plot" in refusal("compare", sweep, "--x", "steps")
    assert "choose one" in refusal("compare", sweep, "--latex", "--json")
    assert "nothing to plot" in refusal("compare", sweep, "--plot", sweep / "plot.png")


def test_a_change_of_speed_splits_a_setting_only_if_it_is_being_compared(tmp_path):
    def seeds_of_settings(*runs):
        for seed, backend in runs:
            run = RunFolder(tmp_path / f"{seed}_{backend}")
            run.write_config({"seed": seed, "backend": backend})
            run.report(status="finished", valid_ppl=80.0 + seed)
        return [len(group.seeds) for group in by_setting(find_runs([tmp_path]))]

    assert seeds_of_settings((1, "fused"), (2, "cudnn"), (3, "cudnn")) == [3]
    assert seeds_of_settings((1, "cudnn")) == [1, 3]

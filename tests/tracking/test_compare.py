"""`compare`, on made-up results."""

import csv
import io
import json

import pytest
from filelock import FileLock
from pytorch_lightning import Callback
from scipy import stats

import lm
from lm.runs.folder import RunFolder
from lm.runs.settings import with_defaults
from lm.text import printing as tables
from lm.tracking import curves
from lm.tracking.groups import by_setting
from lm.tracking.ranking import find_runs, rankings
from tests.support import arguments, compare, refusal, results, snapshot

FIGURES = {0.1: [80.0, 81.0, 82.5], 0.2: [80.5, 83.0, 81.9, 82.2], 0.3: [90.0, 90.5], 0.4: [95.0]}
TEXT = {"token_hashes": {"train": "a", "valid": "b", "test": "c"}, "vocabulary_hash": "d"}


def write_run(path, valid_ppl, seed=1, status="finished", curve=(), **model):
    run = RunFolder(path)
    run.write_config(with_defaults({"seed": seed, "model": model}))
    run.report(status=status, valid_ppl=valid_ppl, test_ppl=valid_ppl - 3, curve=list(curve), **TEXT)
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


def chart(folder, x="tokens"):
    return curves.chart_of(*rankings(find_runs([folder])), x)


def point(step, seconds, valid_ppl):
    return {"step": step, "tokens": 100 * step, "seconds": seconds, "valid_ppl": valid_ppl}


def test_a_plot_has_a_band_over_the_validations_that_the_seeds_share(tmp_path, capsys):
    write_run(tmp_path / "a", 80, seed=1, curve=[point(10, 1, 90), point(20, 2, 80)])
    write_run(tmp_path / "b", 84, seed=2, curve=[point(10, 3, 92), point(13, 4, 70), point(20, 6, 84)])
    write_run(tmp_path / "c", 99, seed=3, status="failed", curve=[point(10, 1, 99)])
    for x, expected in {"seconds": [2, 4], "steps": [10, 20], "tokens": [1000, 2000]}.items():
        (label, band, _), (failed_label, *_) = chart(tmp_path, x).lines
        assert [list(part) for part in band] == [expected, [91, 82], [90, 80], [92, 84]]
    assert (label, failed_label) == ("name=custom (2 seeds)", "seed=3 (failed)")
    compare(capsys, tmp_path, "--plot", tmp_path / "plot.svg")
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
            run.report(status="finished", valid_ppl=80.0 + seed, **TEXT)
        return [len(group.seeds) for group in by_setting(find_runs([tmp_path]))]

    assert seeds_of_settings((1, "fused"), (2, "cudnn"), (3, "cudnn")) == [3]
    assert seeds_of_settings((1, "cudnn")) == [1, 3]


def test_a_run_that_blew_up_is_named_and_flattens_nothing(tmp_path, capsys):
    write_run(tmp_path / "good", 80, lr=1, curve=[point(1, 1, 120), point(2, 2, 80)])
    write_run(tmp_path / "late", 150, lr=9, status="failed", curve=[point(1, 1, 150), point(2, 2, 7000)])
    old = write_run(tmp_path / "old", 2.5e37, lr=20, curve=[point(1, 1, 1e36), point(2, 2, 2.5e37)])
    as_saved = {"format_version": 1, "vocab_size": 10_000}  # wordlm 0.2 called it finished
    (old / "results.json").write_text(json.dumps(results(old) | as_saved))

    drawn = chart(tmp_path)
    assert {line.label: list(line.band.mean) for line in drawn.lines} == {
        "lr=1": [120, 80],
        "lr=9 (failed)": [150],
        "lr=20 (diverged)": [],
    }
    assert 70 < drawn.y_range()[0] < 80 and 150 < drawn.y_range()[1] < 160
    rows = json.loads(compare(capsys, tmp_path, "--json", "--plot", tmp_path / "plot.svg"))
    assert [(row["status"], row["seeds"]) for row in rows] == [("finished", 1), ("failed", 0), ("diverged", 0)]
    assert "lr=20 (diverged)" in (tmp_path / "plot.svg").read_text()


def test_a_plot_can_be_read_with_many_settings_that_differ_and_equal_figures(tmp_path, capsys, monkeypatch):
    from matplotlib.figure import Figure

    keys = ["lr", "dropout", "weight_decay", "word_dropout", "weight_drop", "clip", "beta1", "beta2", "adversarial"]
    for number in range(9):
        value = 196 + 1e-5 * number
        write_run(tmp_path / str(number), value, curve=[point(1, 1, value)], **dict.fromkeys(keys, 0.12345 + number))
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    compare(capsys, tmp_path, "--plot", tmp_path / "plot.png")

    (axes,) = figures[0].axes
    area, legend = axes.get_window_extent(), axes.get_legend().get_window_extent()
    assert area.width > 5.5 * figures[0].dpi and area.height > 3 * figures[0].dpi
    assert legend.y1 < area.y0 and legend.y0 >= 0 and legend.x1 <= figures[0].bbox.x1
    assert axes.yaxis.get_offset_text().get_text() == ""
    assert all(190 < float(label.get_text()) < 200 for label in axes.get_yticklabels())


def test_a_callbacks_results_and_the_parameters_are_columns(text, tmp_path, capsys):
    class Notes(Callback):
        def on_train_start(self, trainer, module):
            module.results |= {"worst_loss": 1.25, "history": [1, 2]}

    saved = lm.fit(*arguments(tmp_path / "run", text, "trainer.max_steps=1"), callbacks=[Notes()])
    header, row = (line.split() for line in compare(capsys, tmp_path).splitlines())
    assert dict(list(zip(header, row, strict=True))[-2:]) == {
        "parameters": f"{saved['parameters']:,}",
        "worst_loss": "1.25",
    }
    assert json.loads(compare(capsys, tmp_path, "--json"))[0]["worst_loss"] == 1.25


def test_a_report_names_no_path_and_keeps_runs_with_like_names_apart(tmp_path, capsys):
    for number, home in enumerate(["/home/ada/secret", "C:\\Users\\ada\\secret"]):
        run = RunFolder(tmp_path / "secret" / str(number))
        extra = {"files": [f"{home}/list.txt"], "note": f"from {home}/a b.txt", "ratio": "1/2"}
        extra |= {
            "lex": f"clients/acme/lex{number}.txt",
            "both": f"acme/a.txt,acme/{number}",
            "folder": f"my acme/{number}",
        }
        extra |= {"db": f"postgres://bob:secret@host{number}"}
        extra |= {"store": f"sqlite:///{home}/m.db", "lexicon": f"/Smith, J{home}/words"}
        run.write_config({"init_from": f"{home}/model", "extra": extra, "data": {"path": f"{home}/{number}.txt"}})
        commands = [[f"data.path='{home}/my text.txt'", f"++extra.file={home}/x", "seed=2"], [f"resume='{run.path}'"]]
        run.report(status="finished", valid_ppl=80 + number, commands=commands, cache=f"{home}/cache")
    compare(capsys, tmp_path / "secret", "--html", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text().partition("<script>")[0]
    assert "secret" not in page and "ada" not in page and "acme" not in page and str(tmp_path) not in page
    assert "python train.py &#39;data.path=my text.txt&#39; ++extra.file=x seed=2\npython train.py resume=0" in page
    assert ">lex1.txt<" in page and ">a.txt,1<" in page
    assert ">model<" in page and ">model (2)<" in page

    compare(capsys, tmp_path / "secret", "--html", tmp_path / "report.html")
    (tmp_path / "paper.html").write_text("<!doctype html>mine")
    assert "--force" in refusal("compare", tmp_path / "secret", "--html", tmp_path / "paper.html")


@pytest.mark.parametrize(
    "damage",
    [
        {"measures": None},
        {"measures": {"valid": {"tokens": "many"}}},
        {"valid_ppl": "80.1"},
        {"valid_ppl": -1},
        {"curve": [{"step": 1}]},
        {"curve": "none"},
        {"status": None},
        {"token_hashes": []},
        {"commands": "seed=1"},
    ],
    ids=str,
)
@pytest.mark.parametrize("version", [1, 2])
def test_damaged_results_name_their_run_as_unreadable(damage, version, tmp_path, capsys):
    write_run(tmp_path / "runs/good", 80, curve=[point(1, 1, 80)])
    bad = write_run(tmp_path / "runs/bad", 70, lr=3)
    (bad / "results.json").write_text(json.dumps(results(bad) | damage | {"format_version": version}))
    rows = json.loads(compare(capsys, tmp_path / "runs", "--json"))
    assert [(row["run"][-4:], row["status"]) for row in rows] == [("good", "finished"), ("/bad", "unreadable")]
    assert "bad   unreadable" in compare(capsys, tmp_path / "runs")


def test_figures_that_print_alike_are_a_tie(tmp_path, capsys):
    for lr, offset in {0.1: 0, 0.2: 0.001, 0.3: 5}.items():
        for seed in (1, 2):
            write_run(tmp_path / f"{lr}_{seed}", 80 + seed + offset, seed, lr=lr)
    first, second, third = compare(capsys, tmp_path).splitlines()[-3:]
    assert first.split()[-2:] == second.split()[-2:] == ["tie", "tie"] and "+5.00" in third

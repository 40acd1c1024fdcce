"""Runs saved by every release still open. The folders in formats/ are never regenerated."""

import json
import shutil

import pytest
import yaml

import lm
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.runs import checkpoints, model_folder
from lm.runs.results import FORMAT_VERSION as RESULTS_VERSION
from lm.settings.arguments import CommandLine
from lm.sweeps import record as sweeps
from lm.tracking.ranking import find_runs
from lm.training import LanguageModelModule
from tests.support import (
    ROOT,
    checkpoint,
    compare,
    losses,
    output,
    refusal,
    results,
    snapshot,
    train,
    write_lines,
    zipf_lines,
)

FORMATS = ROOT / "tests/formats"
RUNS = sorted(FORMATS.glob("[0-9]*"), key=lambda path: (int(path.name.partition("-")[0]), path.name))
# Each run stopped in mid-epoch. This is its last validation when resumed by the code that saved it.
LAST_VALID_PPL = {
    "1": 15.578681277698053,
    "2": 10.370184121122358,
    "3": 14.354866054945527,
    "4": 13.477008611227673,
    "4-pieces": 23.426854066609955,
    "5": 13.477008718245232,
    "6": 5.824169913718583,
    "7": 10.549496765498409,
    "8": 5.215284733774654,
    "9": 5.215284733774654,
    "10": 7.3832646006574185,
}


@pytest.mark.parametrize("saved", RUNS, ids=lambda path: path.name)
def test_a_saved_run_is_compared_scored_and_resumed(saved, text, tmp_path):
    run = shutil.copytree(saved, tmp_path / "run")
    before = results(saved)
    assert find_runs([run])[0].figure("valid_ppl") == before["valid_ppl"]
    assert lm.load(run).perplexity(text / "test.txt") == pytest.approx(before["test_ppl"], rel=1e-5)

    train(run, None, f"resume={run}", f"data.path={text}", "trainer.max_steps=null")

    after = results(run)
    assert after["status"] == "finished"
    assert after["curve"][0] == before["curve"][0]
    assert after["curve"][-1]["valid_ppl"] == pytest.approx(LAST_VALID_PPL[saved.name], rel=1e-5)
    assert list(losses(run)) == list(range(before["steps"] + 1, after["steps"] + 1))


@pytest.mark.parametrize("saved", RUNS, ids=lambda path: path.name)
def test_a_saved_checkpoint_loads_as_a_module(saved, tmp_path):
    LanguageModelModule.load_from_checkpoint(saved / "checkpoints/last.ckpt").save_model(tmp_path / "model")
    for name in ("weights.safetensors", "vocab.txt"):
        assert (tmp_path / "model" / name).read_bytes() == (saved / "model" / name).read_bytes()


def test_a_saved_run_keeps_its_snapshots_and_the_record_of_its_code(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(FORMATS / "7", tmp_path / "run")
    early = json.loads(output(capsys, "evaluate", run, "--snapshots", "--text", text / "test.txt", "--json"))
    assert (early["snapshot"], early["ppl"]) == (200, pytest.approx(15.383908180241773, rel=1e-5))

    again = train(tmp_path / "again", None, f"rerun={run}", f"data.path={text}", "hydra.run.dir=again")
    assert results(again)["test_ppl"] == pytest.approx(results(run)["test_ppl"], rel=1e-5)

    source = (run / "source/frozen_cells.py.txt").read_text()
    write_lines(tmp_path / "frozen_cells.py", [source.replace("tanh", "relu")])
    assert "frozen_cells.py has changed" in refusal("train", f"rerun={run}", f"data.path={text}")


def test_a_saved_run_keeps_its_experiment_when_it_is_resumed(text, tmp_path):
    run = shutil.copytree(FORMATS / "8", tmp_path / "run")
    train(run, None, f"resume={run}", f"data.path={text}")
    for key in ("experiment", "measured", "changed_on_resuming"):
        assert results(run)[key] == results(FORMATS / "8")[key]


def test_every_saved_run_and_sweep_is_compared_in_one_table(tmp_path, capsys):
    outputs = ["--html", tmp_path / "report.html", "--plot", tmp_path / "plot.png"]
    rows = json.loads(output(capsys, "compare", FORMATS, "--json", *outputs))
    saved = [path for path in FORMATS.rglob("results.json") if "_trial-" not in path.parent.name]  # a study's tuning
    assert len(rows) == len(saved) == len({row["experiment"] for row in rows}) + 4
    assert {row["status"] for row in rows} == {"finished"}


def test_naming_a_retuned_preset_again_keeps_the_saved_recipe_and_shape():
    resumed = lm.compose(f"resume={RUNS[0]}", "model=quick")
    assert resumed == lm.compose(f"resume={RUNS[0]}")
    assert (resumed.model.rotate, resumed.model.adversarial, resumed.trainer.precision) == (False, 0, "32-true")
    assert lm.compose(f"init_from={RUNS[0]}", "model=quick").model.hidden_size == 8


def test_a_saved_search_keeps_its_trials_and_goes_on(text, tmp_path, monkeypatch):
    import optuna

    monkeypatch.chdir(tmp_path)
    shutil.copytree(text, "text")
    search = shutil.copytree(FORMATS / "sweep-1", tmp_path / "search")
    saved_trials = {trial: snapshot(trial) for trial in search.glob("[01]_*")}

    train(None, None, "resume=search", "hydra.sweeper.n_trials=3")

    assert {trial: snapshot(trial) for trial in search.glob("[01]_*")} == saved_trials
    assert [run.status for run in find_runs([search])] == ["finished"] * 3
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("search/optuna.log"))
    first, second, _ = optuna.load_study(study_name="wordlm", storage=storage).trials
    assert (first.value, first.params["model.lr"]) == (15.985997334684528, 0.007076907181813103)
    assert (second.value, second.params["model.dropout"]) == (15.702389511006146, 0.1694619197355619)


def test_a_saved_study_gives_its_table_and_runs_the_seed_that_it_lacks(text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(text, "text")
    study = shutil.copytree(FORMATS / "sweep-4", tmp_path / "study")
    assert "LSTM lacks 1 of its 2 seeds" in compare(capsys, study)
    saved_trials = {trial: snapshot(trial) for trial in study.glob("0_*")}
    train(None, None, "resume=study")
    assert {trial: snapshot(trial) for trial in saved_trials} == saved_trials
    assert results(study / "0_seed-3")["experiment"] == results(study / "0_seed-2")["experiment"]


# The first digits of the vocabulary's hash and of each split's. Those of rules 1 are what wordlm 0.2.0 gives.
SPLITS = {
    (1, "text", "whitespace", "\n"): "577601 7e94f4 36467f b8730a",
    (1, "text", "words", " "): "2da4a8 0ab017 405865 bc3785",
    (1, "prose", "words", "\n\n"): "4b3bf1 738abf 728b6e 3f298f",
    (2, "text", "whitespace", "\n"): "fbc619 76faec 57e637 34c41f",
    (2, "text", "words", " "): "7cb110 0f3738 8fd808 ff0bf7",
    (2, "prose", "words", "\n\n"): "7cb110 0f3738 8fd808 ff0bf7",
}


@pytest.mark.parametrize(("rules", "name", "tokenizer", "separator"), SPLITS)
def test_each_version_of_the_rules_keeps_its_tokens_and_its_split(rules, name, tokenizer, separator, tmp_path):
    lines = [f"'Tis _{line}_, and the dogs' too\xad. <eos>" for line in zipf_lines(200)]
    path = write_lines(tmp_path / "text.txt", [separator.join(lines)])
    corpus = load_corpus(DataConfig(name=name, path=str(path), tokenizer=tokenizer, rules=rules))
    digests = [corpus.vocabulary.digest(), *corpus.token_hashes.values()]
    assert " ".join(digest[:6] for digest in digests) == SPLITS[rules, name, tokenizer, separator]


@pytest.mark.parametrize("saved", ["sweep-2", "sweep-3"])
def test_a_saved_grid_runs_the_trial_that_it_lacks(saved, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(text, "text")
    grid = shutil.copytree(FORMATS / saved, tmp_path / "grid")
    first = snapshot(grid / "0_seed-1")
    train(None, None, "resume=grid")
    assert snapshot(grid / "0_seed-1") == first
    assert results(grid / "1_seed-2")["token_hashes"] == results(grid / "0_seed-1")["token_hashes"]


def test_an_older_run_or_sweep_keeps_the_first_rules():
    assert [lm.compose(f"resume={run}").data.rules for run in RUNS] == [1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3]
    lines = [sweeps.expand_resume(CommandLine([f"resume={FORMATS}/sweep-{n}"])) for n in (1, 2, 3)]
    assert [[word for word in line.overrides if "rules" in word] for line in lines] == [
        ["data.rules=1"],
        ["data.rules=2"],
        [],
    ]


def test_every_version_of_every_format_is_frozen():
    def versions(pattern, parse):
        return {parse(path.read_bytes())["format_version"] for path in FORMATS.glob(pattern)}

    def up_to(latest):
        return set(range(1, latest + 1))

    assert {checkpoint(run)["wordlm"]["format_version"] for run in RUNS} == up_to(checkpoints.FORMAT_VERSION)
    assert versions("*/model/config.json", json.loads) == up_to(model_folder.FORMAT_VERSION)
    assert versions("*/results.json", json.loads) == up_to(RESULTS_VERSION)
    assert versions("*/sweep.yaml", yaml.safe_load) == up_to(sweeps.FORMAT_VERSION)

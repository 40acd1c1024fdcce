"""`logger=`, against the real packages. wandb is offline, and MLflow writes to a file."""

import csv
import json
import signal
import sys
from collections import defaultdict

import pytest

from lm.runs.figures import FIGURE_TAGS
from tests.support import arguments, curve, events, refusal, results, saboteur, train

pytestmark = pytest.mark.usefixtures("logged")


def tensorboard_points(run):
    tags = [tag for tag in events(run).Tags()["scalars"] if not tag.startswith(("Run/", "by_"))]
    return {tag: dict(curve(run, tag)) for tag in tags}


def csv_points(run):
    points = defaultdict(dict)
    with (run / "csv/metrics.csv").open() as file:
        for row in csv.DictReader(file):
            step = int(row.pop("step"))
            for tag in filter(row.get, row):
                assert step not in points[tag], f"{tag} is logged twice at step {step}"
                points[tag][step] = float(row[tag])
    return points


def mlflow_run(run):
    from mlflow import MlflowClient
    from sqlalchemy.engine import URL

    client = MlflowClient(str(URL.create("sqlite", database=str(run / "mlflow/mlflow.db"))))
    (only,) = client.search_runs([client.get_experiment_by_name("wordlm").experiment_id])
    return client, only


def mlflow_points(run):
    client, only = mlflow_run(run)
    histories = {tag: client.get_metric_history(only.info.run_id, tag) for tag in only.data.metrics}
    return {tag: {point.step: point.value for point in history} for tag, history in histories.items()}


def wandb_rows(path):
    """The file is in LevelDB's log format: blocks of 32 KiB, with 7 bytes before it and before each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = path.read_bytes()
    place = 7
    pieces = b""
    while place + 7 <= len(data):
        end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
        pieces += data[place + 7 : end]
        if data[place + 6] in (1, 4):  # a whole record, or its last piece
            items = Record.FromString(pieces).history.item
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            pieces = b""
        room = -end % 2**15
        place = end + room if room < 7 else end


def wandb_points(run):
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in files}) == 1, "a resumed run keeps its id"
    points = defaultdict(dict)
    for row in (row for path in files for row in wandb_rows(path)):
        step = row.pop("trainer/global_step", None)
        for tag in (tag for tag in row if not tag.startswith("_")):
            points[tag][step] = row[tag]
    return points


@pytest.fixture(scope="module")
def resumed(text, tmp_path_factory):
    run = tmp_path_factory.mktemp("loggers") / "a run, é#%41"
    overrides = ["logger=[tensorboard,csv,wandb,mlflow]", "trainer.limit_train_batches=3"]
    train(run, text, *overrides, "trainer.max_steps=2")
    return train(run, None, f"resume={run}", "trainer.max_steps=null", "model.lr=0.5")


def test_every_scalar_reaches_every_logger_and_resuming_loses_none(resumed):
    expected = tensorboard_points(resumed)
    assert list(expected["loss/train"]) == [1, 2, 3, 4, 5, 6]
    assert list(expected["perplexity/valid"]) == [2, 3, 6]
    assert expected["perplexity/test"][6] == pytest.approx(results(resumed)["test_ppl"])
    assert {"lr", "grad_norm/total", "throughput/words_per_sec", "memory/peak_mib"} < set(expected)
    for read in (csv_points, mlflow_points, wandb_points):
        found = read(resumed)
        if read is not csv_points:  # they cannot take back the figures of the first stop
            found |= {tag: {6: found[tag][6]} for tag in FIGURE_TAGS}
        assert found == {tag: pytest.approx(points) for tag, points in expected.items()}, read.__name__

    _, in_mlflow = mlflow_run(resumed)
    assert in_mlflow.info.status == "FINISHED"
    assert (in_mlflow.data.params["model.lr"], in_mlflow.data.tags["resumed.model.lr"]) == ("1.0", "0.5")


def test_mlflow_tells_an_interrupted_run_from_a_failed_one(text, tmp_path):
    stop = saboteur("SignalOnce", number=signal.SIGTERM, step=2, marker=tmp_path / "marker")
    with pytest.raises(SystemExit):
        train(tmp_path / "run", text, "logger=mlflow", *stop)
    _, in_mlflow = mlflow_run(tmp_path / "run")
    assert (in_mlflow.info.status, in_mlflow.data.metrics["Run-total/steps"]) == (
        "KILLED",
        results(tmp_path / "run")["steps"],
    )


def test_rows_after_the_last_checkpoint_are_replaced_on_resuming(text, tmp_path):
    run = tmp_path / "run"
    crash = saboteur("Crash", step=30)
    with pytest.raises(RuntimeError, match="sabotage"):
        train(run, text, "logger=csv", *crash)
    with (run / "csv/metrics.csv").open("a") as file:
        file.write("0.5,")  # as a process that is killed in mid-row leaves it
    train(run, None, f"resume={run}", "+callbacks.kill=null")
    assert list(csv_points(run)["loss/train"]) == list(range(1, 49))
    assert not (run / "tensorboard").exists()


def test_trainer_logger_false_turns_them_all_off(text, tmp_path):
    overrides = ["logger=[tensorboard,csv,wandb,mlflow]", "callbacks=detailed", "trainer.max_steps=2"]
    run = train(tmp_path / "run", text, *overrides, "trainer.logger=false")
    assert sorted(path.name for path in run.iterdir() if path.is_dir()) == ["checkpoints", "model", "source"]


@pytest.mark.parametrize("package", ["wandb", "mlflow"])
def test_a_missing_extra_is_named_and_leaves_no_folder(package, text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    message = refusal("train", *arguments(tmp_path / "run", text, f"logger=[csv,{package}]"))
    assert f"pip install {package}" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("logger=comet", "use one of csv, mlflow, tensorboard, wandb"),
        ("logger=csv,tensorboard", "write logger=[csv,tensorboard]"),
        ("logger.csv.prefix=a", "choose it with logger="),
        ("+logger.mine._target_=no.Such", "logger.mine"),
    ],
)
def test_a_wrong_logger_gets_one_line_and_leaves_no_folder(override, words, text, tmp_path):
    assert words in refusal("train", *arguments(tmp_path / "run", text, override))
    assert not (tmp_path / "run").exists()


def test_mlflow_keeps_its_database_in_a_run_whose_path_has_a_space(text, tmp_path):
    run = train(tmp_path / "My é%20 #1?" / "run", text, "logger=mlflow", "trainer.max_steps=1")
    assert list(tmp_path.rglob("mlflow.db")) == [run / "mlflow/mlflow.db"]
    assert list(tmp_path.iterdir()) == [run.parent]

"""Two CPU processes, talking over loopback."""

import signal
import socket

import pytest

from lm.cluster.worker import SETTINGS
from tests.support import (
    ROOT,
    arguments,
    assert_board_is_true,
    assert_same_weights,
    checkpoint,
    curve,
    finish,
    losses,
    refusal,
    results,
    saboteur,
    start,
    train,
)

RECIPE = [
    "model.dropout=0.3",
    "model.zoneout_h=0.1",
    "model.weight_drop=0.2",
    "model.sampled_words=9",
    "model.tied=true",
    "threads=1",
    "trainer.logger=true",
]


@pytest.fixture(scope="module")
def alone(text, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone") / "run", text, *RECIPE)


def assert_like(run, alone):
    assert losses(run) == pytest.approx(losses(alone), rel=1e-4)
    assert [step for step, _ in curve(run, "loss/train")] == list(losses(alone))
    for key in ("valid_tokens", "valid_ppl", "train_ppl", "test_ppl"):
        assert results(run)[key] == pytest.approx(results(alone)[key], rel=1e-4)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.slow
def test_two_processes_equal_one_and_resume_exactly_after_a_signal_to_either(alone, text, tmp_path, monkeypatch):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    _, screen = finish(start(ROOT / "train.py", *arguments(whole, text, *RECIPE, "trainer=ddp")))
    assert all(line in (whole / "train.log").read_text() for line in screen.splitlines())
    assert_like(whole, alone)
    assert results(whole)["valid_tokens"] == sum(
        len(line.split()) + 1 for line in (text / "valid.txt").read_text().splitlines()
    )
    assert len(list((whole / "tensorboard").glob("events*"))) == len(list((alone / "tensorboard").glob("events*")))
    assert_board_is_true(whole)

    # As in a batch script without srun. The signals go to each process in turn.
    for name, value in {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}.items():
        monkeypatch.setenv(name, value)
    command = arguments(cut, text, *RECIPE, "trainer.devices=2")
    for turn, number in enumerate((signal.SIGINT, signal.SIGTERM)):  # test_resume.py sends every kind to one process
        step = 20 * turn + 7
        with pytest.raises(SystemExit, match=str(128 + number)):
            train(None, None, *command, *saboteur("Signal", number=number, step=step, rank=turn % 2))
        assert results(cut)["status"] == "interrupted" and step <= checkpoint(cut)["global_step"] <= step + 1
        command = [f"resume={cut}"]
    train(None, None, *command, "+callbacks.kill=null")
    assert_same_weights(whole, cut)


@pytest.mark.parametrize(
    ("step", "words"), [("null", "not in this process"), (3, "killed by signal 9"), ("end", "status 7")]
)
@pytest.mark.slow
@pytest.mark.usefixtures("logged")
def test_a_workers_failure_becomes_the_runs(step, words, text, tmp_path):
    run = tmp_path / "run"
    message = refusal("train", *arguments(run, text, "trainer.devices=2", *saboteur("FailingWorker", step=step)))
    assert "process 1" in message and words in message
    assert results(run)["status"] == "failed" and words in results(run)["error"]
    assert_board_is_true(run)


def test_a_worker_ends_with_the_first_process(tmp_path):
    """Here while it is still importing, so that nothing of torch's can have told it."""
    first = start("-c", "import time; time.sleep(60)")
    (tmp_path / SETTINGS).write_text("{}")
    worker = start("-m", "lm.cluster", "lm.launch.run:train", tmp_path, tmp_path, first.pid)
    first.kill()  # and not yet collected, as a shell may leave it
    assert finish(worker, 1) == ("", "")
    finish(first, -signal.SIGKILL)


def srun(*words):
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "MASTER_PORT": free_port()}
    return [start(*words, env=job | {"SLURM_PROCID": task, "SLURM_LOCALID": task}) for task in "01"]


@pytest.mark.slow
def test_two_tasks_of_srun_need_no_count_for_each_node(alone, text, tmp_path):
    first, second = srun(ROOT / "train.py", *arguments(tmp_path / "run", text, *RECIPE, "trainer.devices=2"))
    assert "Epoch 1" in "".join(finish(first)) and "Epoch" not in "".join(finish(second))
    assert_like(tmp_path / "run", alone)


@pytest.mark.slow
def test_a_task_of_srun_that_refuses_stops_the_other(text, tmp_path):
    overrides = arguments(tmp_path / "run", text, "trainer.devices=2", *saboteur("FailingWorker"))
    first, second = (finish(task, 1)[1] for task in srun(ROOT / "train.py", *overrides))
    assert "another process of this run has stopped" in first and "not in this process" in second
    assert not (tmp_path / "run").exists()


def test_tasks_that_do_not_fit_the_devices_are_refused(text, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "3")
    assert "--ntasks-per-node=2" in refusal("train", *arguments(tmp_path / "run", text, "trainer.devices=2"))


@pytest.mark.slow
def test_torchrun(alone, text, tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    finish(start(*launcher, ROOT / "train.py", *arguments(tmp_path / "run", text, *RECIPE)))
    assert_like(tmp_path / "run", alone)


@pytest.mark.slow
def test_two_nodes(alone, text, tmp_path):
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [ROOT / "train.py", *arguments(tmp_path / "run", text, *RECIPE, "trainer.num_nodes=2")]
    for node in [start(*command, env=cluster | {"NODE_RANK": rank}) for rank in "01"]:
        finish(node)
    assert_like(tmp_path / "run", alone)

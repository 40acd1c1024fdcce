"""Two CPU processes, talking over loopback."""

import signal
import socket

import pytest

from tests.support import ROOT, arguments, assert_same_weights, curve, finish, losses, results, start, train
from tests.training.test_resume import signalled

RECIPE = [
    "model.dropout=0.3",
    "model.zoneout_h=0.1",
    "model.weight_drop=0.2",
    "model.sampled_words=9",
    "model.tied=true",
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


def test_two_processes_equal_one_and_resume_exactly(alone, text, tmp_path):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    _, screen = finish(start(ROOT / "train.py", *arguments(whole, text, *RECIPE, "trainer=ddp")))
    assert all(line in (whole / "train.log").read_text() for line in screen.splitlines())
    assert_like(whole, alone)
    assert results(whole)["valid_tokens"] == sum(
        len(line.split()) + 1 for line in (text / "valid.txt").read_text().splitlines()
    )
    assert len(list((whole / "tensorboard").glob("events*"))) == len(list((alone / "tensorboard").glob("events*")))
    finish(
        start(ROOT / "train.py", *arguments(cut, text, *RECIPE, "trainer.devices=2", *signalled(signal.SIGTERM, 30))),
        143,
    )
    finish(start(ROOT / "train.py", f"resume={cut}", "+callbacks.kill=null"))
    assert_same_weights(whole, cut)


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


def test_two_nodes(alone, text, tmp_path):
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [ROOT / "train.py", *arguments(tmp_path / "run", text, *RECIPE, "trainer.num_nodes=2")]
    for node in [start(*command, env=cluster | {"NODE_RANK": rank}) for rank in "01"]:
        finish(node)
    assert_like(tmp_path / "run", alone)

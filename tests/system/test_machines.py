"""Machines that differ from this one: no compiler, no POSIX, a Mac's GPU, and Pythons that cannot make a venv."""

import errno
import os
import shutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import psutil
import pytest
import torch
from packaging.requirements import Requirement
from pytorch_lightning import Trainer

import lm
from lm.kernels import library
from lm.system import memory
from lm.system.errors import explain
from lm.training import LanguageModelModule
from tests.support import ROOT, arguments, finish, output, refusal, results, start, train, write_lines

WITHOUT_POSIX = """
import os, signal, sys
import filelock, psutil, pytorch_lightning, torch  # they have their own ways for Windows
sys.modules |= dict.fromkeys(["fcntl", "resource", "termios", "grp"])
for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGKILL", "SIGPIPE"):
    delattr(signal, name)
for name in ("fork", "register_at_fork", "sched_getaffinity", "killpg", "setsid"):
    if hasattr(os, name):
        delattr(os, name)
lightning = pytorch_lightning.trainer.connectors.signal_connector
lightning._IS_WINDOWS = True
lightning._SignalConnector._valid_signals = staticmethod(lambda: {signal.SIGINT, signal.SIGTERM})
from lm.cli import main
run, lines, *words = sys.argv[1:]
main(["train", *words])
for verb in (["score", run, lines], ["evaluate", run], ["generate", run], ["compare", run]):
    main(verb)
"""


@pytest.fixture
def remove_compiler(monkeypatch):
    def remove():
        monkeypatch.setenv("CXX", "no-such-compiler")
        for name in ("_cpu_plan", "_main_library", "_cell_library"):  # without their caches
            monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)

    return remove


@pytest.mark.parametrize(("cell", "backend"), [("lstm", "cudnn"), ("peephole", "unrolled")])
@pytest.mark.slow
def test_a_saved_model_needs_no_compiler(cell, backend, remove_compiler, text, tmp_path, capsys):
    run = train(tmp_path / "run", text, f"model.cell={cell}", "trainer.max_steps=3")
    expected = lm.load(run).score("the cat sees a dog").logprob
    remove_compiler()
    capsys.readouterr()
    assert lm.load(run).score("the cat sees a dog").logprob == pytest.approx(expected, abs=1e-4)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Using the {backend} backend") and "C++ compiler" in line

    assert f"ppl {results(run)['test_ppl']:.2f}" in output(capsys, "evaluate", run, "--cache", "--dynamic", "--ngram")
    assert output(capsys, "generate", run, "--prompt", "the").startswith("the")
    assert refusal("generate", run, "--backend", "fused").endswith("or use --backend cudnn")
    message = refusal("train", *arguments(tmp_path / "new", text, f"model.cell={cell}"))
    assert "install one with `" in message and message.endswith(f"or use backend={backend}")


@pytest.mark.slow
def test_cudnn_and_the_commands_need_nothing_of_posix(text, tmp_path):
    run, lines = tmp_path / "run", write_lines(tmp_path / "lines", ["the cat"])
    words = arguments(run, text, "backend=cudnn", "trainer.max_steps=3")
    out, _ = finish(start("-c", WITHOUT_POSIX, run, lines, *words, env={"CXX": "missing"}))
    assert out.startswith("the cat\t-") and f"ppl {results(run)['test_ppl']:.2f}" in out


def test_a_macs_gpu_is_refused_with_what_to_use(run, text, tmp_path, monkeypatch):
    assert refusal("generate", run, "--device", "mps").endswith("use the device cpu")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name in ("mps", "gpu"):
        message = refusal("train", *arguments(tmp_path / "run", text, f"trainer.accelerator={name}"))
        assert "Mac's GPU" in message and message.endswith("use trainer.accelerator=cpu")

    module = LanguageModelModule(lm.compose(*arguments("unused", text)))
    trainer = module.trainer = Trainer(accelerator="cpu", logger=False)
    trainer.strategy._root_device = torch.device("mps")
    with pytest.raises(lm.UserError, match=r'use Trainer\(accelerator="cpu"\)'):
        module.configure_callbacks()[0].setup(trainer, module, "fit")


def test_a_mac_has_room_for_all_that_is_not_wired(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16, available=2, wired=3))
    assert memory.available_bytes() == 13


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused"), "check that the server is running"),
        (ConnectionError("no route"), "a connection failed (no route)"),
        (OSError(errno.EFBIG, "File too large", "last.ckpt"), "last.ckpt: File too large; raise the limit"),
        (OSError(errno.EMFILE, "Too many open files"), "ulimit -n"),
        (TimeoutError("timed out"), "TimeoutError: timed out"),
    ],
)
def test_a_failed_system_call_gets_its_real_cause(error, words):
    assert words in explain(error) and "permissions" not in explain(error)


def test_no_requirement_can_make_pip_replace_the_users_torch():
    """torch's CUDA builds each pin one version of cuda-toolkit."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["gpu"])
    bounds = {each.name: str(each.specifier) for each in requirements if each.name in ("torch", "cuda-toolkit")}
    assert bounds == {"torch": "", "cuda-toolkit": ""}


def test_too_old_a_torch_gets_one_line():
    code = "import torch, lm.cli; torch.__version__ = type(torch.__version__)('2.9.1+cu126'); lm.cli.main()"
    _, err = finish(start("-c", code, "generate", "latest"), status=1)
    assert err.startswith("error: wordlm needs torch 2.11 or newer") and err.count("\n") == 1


@pytest.mark.parametrize(
    ("python", "cure"),
    [
        ("exit 1", "needs Python 3.11 or newer"),
        ('[ "$1" = -c ] && exit; mkdir -p .venv/bin; ln -s "$0" .venv/bin/python; echo no pip; exit 1', "python3-venv"),
    ],
    ids=["too old", "fails half-way"],
)
def test_a_venv_that_cannot_be_made_gets_one_line_and_is_not_left(python, cure, tmp_path):
    tools = tmp_path / "bin"
    write_lines(tools / "python3", ["#!/bin/sh", python]).chmod(0o755)
    for name in ("rm", "mkdir", "ln"):
        (tools / name).symlink_to(shutil.which(name))
    script = ROOT / "scripts/make-venv"
    done = subprocess.run([script], cwd=tmp_path, env={"PATH": str(tools)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and cure in done.stderr
    assert not (tmp_path / ".venv").exists()


# It runs a test of its version, makes a .venv that is a link to itself, and notes what pip is asked for.
PRETENDED_PYTHON = """#!/bin/sh
case "$*" in
  *"find_spec('torch')"*) exit 1 ;;
  -c*) exec {real} -Sc "import sys; sys.version_info = {version}; exec(sys.argv[1].replace('pip', 'os'))" "$2" ;;
  *venv*) mkdir -p .venv/bin; ln -s "$0" .venv/bin/python ;;
  *install*) echo "{version} $5" > installed ;;
esac
"""


@pytest.mark.parametrize(("others", "installed"), [([], "(3, 15) torch"), ([13], "(3, 13) torch==2.13.0")])
def test_a_python_that_is_too_new_gives_way_or_gets_a_torch_that_suits(others, installed, tmp_path):
    tools = tmp_path / "bin"
    for name, minor in [("python3", 15), *((f"python3.{minor}", minor) for minor in others)]:
        write_lines(tools / name, [PRETENDED_PYTHON.format(real=sys.executable, version=(3, minor))]).chmod(0o755)
    for name in ("rm", "mkdir", "ln"):
        (tools / name).symlink_to(shutil.which(name))
    subprocess.run([tools / "python3", "-m", "venv"], cwd=tmp_path, check=True)  # as a failed attempt has left it
    subprocess.run([ROOT / "scripts/make-venv"], cwd=tmp_path, env={"PATH": str(tools)}, check=True)
    assert (tmp_path / "installed").read_text() == f"{installed}\n"


@pytest.mark.slow
def test_a_broken_venv_is_mended_and_its_torch_stays(tmp_path):
    packages = tmp_path / ".venv/lib/python{}.{}/site-packages".format(*sys.version_info)
    write_lines(packages / "torch/__init__.py", ["__version__ = 'mine'"])
    write_lines(tmp_path / ".venv/bin/python", ["#!/bin/sh", "exit 1"]).chmod(0o755)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    subprocess.run([ROOT / "scripts/make-venv"], cwd=tmp_path, env={"PATH": path, "PIP_NO_INDEX": "1"}, check=True)
    code = "import pip, torch; print(torch.__version__)"
    assert subprocess.check_output([tmp_path / ".venv/bin/python", "-c", code], cwd=tmp_path, text=True) == "mine\n"

"""What a run records of its making, `rerun=`, and what happens when the user's code has changed."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import lm
from lm import cli
from lm.rnn import naming
from lm.runs import folder, provenance
from lm.runs.settings import saved_settings
from lm.system.sources import do_the_same
from tests.support import assert_same_weights, output, refusal, results, train

FILES = {
    "lab_helper.py": "SCALE = 0.5\n",
    "lab_parts.py": """
import torch
from lab_helper import SCALE

class Stepper(torch.nn.LSTMCell):
    def forward(self, x, state):
        return super().forward(SCALE * x, state)
""",
    "lab_cells.py": """
import torch
from lm.rnn import define_cell

@define_cell(gates=1, states=1)
def simple(x, r, state, v):
    return (torch.tanh(x[0] + 0.5 * r[0]),)
""",
}
SHORT = ["trainer.max_steps=3", "backend=unrolled", "callbacks=minimal", "model.dropout=0.1"]
STEPPER, SIMPLE = "model.cell=lab_parts.Stepper", "model.cell=lab_cells.simple"


def forget_imports():
    for name in [*FILES, "lab_moved"]:
        sys.modules.pop(name.removesuffix(".py"), None)
    naming._named.clear()


def edit(file, old, new):
    file.write_text(file.read_text().replace(old, new))
    forget_imports()


def rerun(run, name, *overrides):
    return train(run.with_name(name), None, f"rerun={run}", f"hydra.run.dir={run.with_name(name)}", *overrides)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    yield tmp_path
    forget_imports()


def test_a_run_records_the_code_the_repository_and_the_packages(lab, text, monkeypatch):
    def git(*words):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "commit.gpgsign=false", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    git("init"), git("add", "."), git("commit", "-m", "first")
    edit(lab / "lab_helper.py", "0.5", "0.25")
    monkeypatch.setattr("lm.system.package.VERSION", "9.9.9")  # as after a pull, which pip does not notice
    monkeypatch.setattr(provenance, "installed_packages", provenance.installed_packages.__wrapped__)
    monkeypatch.setattr(folder, "_versions", folder._versions.__wrapped__)
    run = train(lab / "run", text, *SHORT, STEPPER)
    record = json.loads((run / "source/record.json").read_text())
    assert record["code"] == {"lab_parts.Stepper": ["lab_parts", "lab_helper"]}
    assert (run / "source/lab_helper.py.txt").read_text() == "SCALE = 0.25\n"
    assert (record["git"]["commit"], record["git"]["changed_files"]) == (git("rev-parse", "HEAD"), ["lab_helper.py"])
    assert torch.__version__.startswith(record["packages"]["torch"])
    assert record["packages"]["wordlm"] == results(run)["versions"]["wordlm"] == "9.9.9"
    assert results(run)["commands"][0][-1] == STEPPER
    assert sorted(path.name for path in (run / "model").iterdir()) == [
        "config.json",
        "vocab.txt",
        "weights.safetensors",
    ]


def test_a_rerun_is_the_same_bit_for_bit_unless_the_text_has_changed(lab, text):
    copy = shutil.copytree(text, lab / "text")
    run = train(lab / "run", copy, *SHORT, "seed=7")
    assert_same_weights(run, rerun(run, "again"))
    assert saved_settings(rerun(run, "other", "seed=8"))["model"] == saved_settings(run)["model"]
    assert results(lab / "other")["valid_ppl"] != results(run)["valid_ppl"]

    edit(copy / "train.txt", "the cat", "the dog")
    for overrides in ([], ["data.min_count=3"]):
        assert f"the text at {copy} has changed" in refusal("train", f"rerun={run}", *overrides)
    assert not (lab / "outputs").exists()
    assert results(rerun(run, "changed", "allow_changes=true"))["valid_ppl"] != results(run)["valid_ppl"]
    assert_same_weights(run, rerun(run, "moved", f"data.path={text}"))


def test_changed_code_is_refused_wherever_it_would_give_other_figures(lab, text, capsys):
    run = train(lab / "run", text, *SHORT, STEPPER)
    assert f"give {STEPPER} again" in refusal("train", f"rerun={run}")
    assert_same_weights(run, rerun(run, "again", STEPPER))
    evaluate = ["evaluate", run, "--cell", "lab_parts.Stepper", "--json"]
    before = output(capsys, *evaluate)

    edit(lab / "lab_parts.py", "class Stepper", "class Unused:\n    pass\n\n# A comment.\nclass Stepper")
    assert output(capsys, *evaluate) == before
    assert "lab_parts.py has changed" in refusal("train", f"rerun={run}", STEPPER)

    edit(lab / "lab_helper.py", "0.5", "5")
    for command in [
        evaluate,
        ["train", f"resume={run}", STEPPER],
        ["train", f"init_from={run}", STEPPER, "backend=unrolled"],
        ["train", "--config-path", run],
    ]:
        assert f"{lab / 'lab_helper.py'} has changed" in refusal(*command)
    assert output(capsys, *evaluate, "--allow-changes") != before
    with pytest.raises(lm.UserError, match="allow_changes=True"):
        lm.load(run, cell="lab_parts.Stepper")

    train(run, None, f"resume={run}", STEPPER, "allow_changes=true", "trainer.max_steps=4")
    assert (run / "source-until-step-3/lab_helper.py.txt").read_text() == FILES["lab_helper.py"]
    assert output(capsys, *evaluate) != before
    assert "resumed with another code.lab_parts.Stepper" in refusal("train", f"rerun={run}", STEPPER)


def test_a_module_that_is_named_for_a_model_must_be_its_code(lab, text, capsys):
    run = train(lab / "run", text, *SHORT, STEPPER)
    before = output(capsys, "evaluate", run, "--cell", "lab_parts.Stepper")
    moved = (lab / "lab_parts.py").rename(lab / "lab_moved.py")
    edit(moved, "class Stepper", "class Other(torch.nn.LSTMCell):\n    pass\n\nclass Stepper")
    assert output(capsys, "evaluate", run, "--cell", "lab_moved.Stepper") == before
    assert "not lab_moved.Other" in refusal("evaluate", run, "--cell", "lab_moved.Other")
    other = train(lab / "other", text, *SHORT, "model.cell=lab_moved.Other")
    assert "uses the one-step module lab_moved.Other" in refusal(
        "evaluate", run, "--with", other, "--cell", "lab_moved.Stepper"
    )
    edit(moved, "SCALE * x", "x")
    assert "lab_moved.py has changed" in refusal("evaluate", run, "--cell", "lab_moved.Stepper")


def test_the_recorded_command_names_the_users_configuration(lab, text):
    run = train(lab / "run", text, *SHORT)
    cli.main(["train", "--config-path", str(run), "seed=5", "hydra.run.dir=again"])
    assert results(lab / "again")["commands"] == [[f"--config-path={run}", "seed=5"]]


def test_a_cells_saved_equations_serve_once_its_file_is_gone(lab, text):
    run = train(lab / "run", text, *SHORT, SIMPLE)
    edit(lab / "lab_cells.py", "0.5", "0.75")
    for command in [[f"rerun={run}"], [f"rerun={run}", SIMPLE], ["--config-path", run]]:
        assert "lab_cells.py has changed" in refusal("train", *command)
    assert results(rerun(run, "edited", SIMPLE, "allow_changes=true"))["valid_ppl"] != results(run)["valid_ppl"]
    (lab / "lab_cells.py").unlink()
    forget_imports()
    assert_same_weights(run, rerun(run, "again"))


def test_a_rerun_keeps_what_the_clock_chose_and_refuses_a_recipe_that_changed_midway(lab, text):
    run = train(lab / "run", text, *SHORT, "trainer.max_steps=null", "model.epochs=999", "trainer.max_time=0.05")
    assert_same_weights(run, rerun(run, "again"))
    train(run, None, f"resume={run}", "model.lr=0.5")
    assert "resumed with another model.lr" in refusal("train", f"rerun={run}")


@pytest.mark.parametrize(
    ("new", "is_same"),
    [
        ('"""Words."""\nimport math\nimport os\nA = 2\nB = 4\ndef f():\n    """More."""\n    return A * math.pi', True),
        ("import math\nA = 2\ndef f():\n    return A * math.pi\nif __name__ == '__main__':\n    f()", True),
        ("import math\nA = 3\ndef f():\n    return A * math.pi", False),
        ("import cmath as math\nA = 2\ndef f():\n    return A * math.pi", False),
        ("import math\nA = 2\ndef f():\n    return A * math.pi\nmath.pi = 3", False),
        ("def f(", False),
    ],
)
def test_only_what_a_definition_uses_counts_as_a_change(new, is_same):
    old = b"import math\nA = 2\nB = 3\ndef f():\n    return A * math.pi\n"
    assert do_the_same(old, new.encode(), ["f"]) == is_same

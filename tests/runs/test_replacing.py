"""An output replaces only what wordlm itself has written there, and nobody has changed since."""

import json
import shutil
from xml.etree import ElementTree

import pytest
from PIL import Image

import lm
from lm import cli
from lm.system.outputs import JSON, Kind, Output
from tests.support import ROOT, arguments, refusal, snapshot, train, write_lines


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.usefixtures("one_trace")
@pytest.mark.parametrize("name", ["a.png", "a.svg", "a.pdf", "a.html", "a.onnx"])
def test_a_file_that_has_been_changed_needs_force(name, run, tmp_path):
    path = tmp_path / name
    verb, flag = {".html": ("compare", "--html"), ".onnx": ("export", "--onnx")}.get(path.suffix, ("compare", "--plot"))
    command = [verb, str(run), flag, str(path)]
    cli.main(command)
    cli.main(command)
    if path.suffix == ".png":
        Image.open(path).verify()
    elif path.suffix == ".svg":
        ElementTree.parse(path)
    flip_a_bit(path)
    changed = path.read_bytes()
    assert "add --force" in refusal(*command) and path.read_bytes() == changed
    cli.main([*command, "--force"])
    assert path.read_bytes() != changed


def test_sealed_json_is_json(tmp_path):
    kind = Kind("a report", JSON)
    Output(tmp_path / "a.json", kind, force=False).write(json.dumps({"rows": [1]}, indent=2).encode())
    assert json.loads((tmp_path / "a.json").read_text())["rows"] == [1]
    assert kind.has_written(tmp_path / "a.json") and not Kind("another", JSON).has_written(tmp_path / "a.json")


@pytest.mark.parametrize("name", ["results.json", "source/main.py", "snapshots/1/a.png", "tensorboard/notes"])
def test_a_run_does_not_write_among_the_users_files_of_the_same_names(name, text, tmp_path):
    write_lines(tmp_path / name, ["mine"])
    before = snapshot(tmp_path)
    assert "give another hydra.run.dir" in refusal("train", *arguments(tmp_path, text, "trainer.logger=true"))
    assert snapshot(tmp_path) == before


def test_nor_does_a_sweep(text, tmp_path):
    mine = write_lines(tmp_path / "0/results.json", ["mine"])
    words = [word for word in arguments("", text) if "run.dir" not in word]
    with pytest.raises(SystemExit):
        cli.main(["train", "-m", *words, f"hydra.sweep.dir={tmp_path}", "hydra.sweep.subdir=0"])
    assert mine.read_text() == "mine\n"


def test_a_run_leaves_the_users_other_files(text, tmp_path):
    mine = [write_lines(tmp_path / name, ["mine"]) for name in ("notes.txt", ".draft.tmp")]
    train(tmp_path, text, "trainer.max_steps=1")
    assert all(path.read_text() == "mine\n" for path in mine)


def test_weights_that_have_been_changed_are_refused_as_damaged(model_copy):
    with (model_copy / "weights.safetensors").open("r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(4096))
    assert "weights.safetensors is damaged (it does not match the checksum" in refusal("generate", model_copy)


@pytest.mark.parametrize("changed", ["weights.safetensors", "config.json", "older"])
def test_save_model_replaces_only_a_model_that_is_known_to_be_unchanged(changed, text, tmp_path):
    module = lm.training.LanguageModelModule(lm.compose(*arguments("x", text)))
    folder = tmp_path / "model"
    module.save_model(folder)
    module.save_model(folder)
    if changed == "older":
        shutil.copytree(ROOT / "tests/formats/7/model", folder, dirs_exist_ok=True)
    else:
        flip_a_bit(folder / changed)
    before = snapshot(folder)
    with pytest.raises(lm.UserError, match="force=True"):
        module.save_model(folder)
    assert snapshot(folder) == before
    module.save_model(folder, force=True)
    lm.load(folder)


def test_a_runs_model_is_not_lost_to_save_model_nor_a_changed_one_to_resuming(text, tmp_path):
    run = train(tmp_path / "run", text, "trainer.max_steps=1")
    module = lm.training.LanguageModelModule(lm.compose(*arguments("x", text)))
    with pytest.raises(lm.UserError, match="belongs to a run"):
        module.save_model(run / "model")
    module.save_model(run / "model", force=True)
    mine = (run / "model/weights.safetensors").read_bytes()
    for steps in (2, 3):
        train(run, None, f"resume={run}", f"trainer.max_steps={steps}")
    assert [path.read_bytes() for path in run.glob("model-changed-*/weights.safetensors")] == [mine]

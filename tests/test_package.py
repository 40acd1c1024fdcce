"""The wheel."""

import zipfile

from tests.support import arguments, finish, results, start


def test_the_wheel_holds_only_lm_and_trains_outside_the_checkout(text, tmp_path):
    finish(start("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {"lm"}
        assert {"lm/kernels/csrc/cuda/layer.cu", "lm/conf/config.yaml", "lm/callbacks/throughput.py"} <= set(
            wheel.namelist()
        )
        wheel.extractall(tmp_path / "site")
    (tmp_path / "callbacks.py").write_text("raise SystemExit('the user has a callbacks.py of their own')")
    code = "import lm.cli; print(lm.__path__); lm.cli.main()"
    command = start(
        "-c", code, "train", *arguments("run", text), cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}
    )
    assert finish(command)[0].strip() == str([str(tmp_path / "site/lm")])
    assert results(tmp_path / "run")["status"] == "finished"

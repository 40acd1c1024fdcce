"""The wheel, and the commands in the docs."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support import ROOT, arguments, finish, results, sentences, start, write_lines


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


def test_the_walk_from_a_text_file_to_surprisal(tmp_path):
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/surprisal.md").read_text(), re.S)
    write_lines(tmp_path / "corpus.txt", sentences(400))
    (tmp_path / "train.py").symlink_to(ROOT / "train.py")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    assert len(blocks) >= 3
    for language, code in blocks:
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        subprocess.run(command, cwd=tmp_path, env=environment | {"OMP_NUM_THREADS": "1"}, check=True)
    header, *rows = (row.split("\t") for row in (tmp_path / "surprisal.tsv").read_text().splitlines())
    assert header == ["line", "word", "surprisal", "entropy", "oov"] and all(float(row[2]) > 0 for row in rows)
    assert len(rows) == sum(len(line.split()) + 1 for line in (tmp_path / "items.txt").read_text().splitlines())
    assert json.loads((tmp_path / "outputs/mine/model/config.json").read_text())["data"]["min_count"] == 2


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"

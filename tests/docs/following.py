"""Runs the commands and the examples of a page, as its reader would."""

import contextlib
import glob
import io
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

import lm
from lm import cli
from tests.support import ROOT, start, write_lines

FEW_STEPS = [
    "trainer.max_steps=3",
    "model.batch_size=4",
    "model.bptt=6",
    "callbacks.sample.words=3",
    "trainer.accelerator=cpu",
    "trainer.enable_progress_bar=false",
]
_OUR_COMMAND = re.compile(r"(?:(?P<before>.*) \| )?python (?:-m lm |(?=train\.py))(?P<words>.*?)(?: > (?P<file>\S+))?")
_FILE_NAME = re.compile(r"# (\S+\.(?:py|yaml))\n")


def blocks_of(page):
    return re.findall(r"```(sh|python|yaml)\n(.*?)```", (ROOT / page).read_text(), re.S)


class Reader:
    """Follows pages in the current folder. wordlm's commands run in this process, which is much quicker.

    A training gets `shorter` as well as the page's overrides, and reads `text` in place of Penn Treebank.
    """

    def __init__(self, text, monkeypatch):
        self.text = text
        self.shorter = list(FEW_STEPS)
        self.names = {}  # what the Python examples have defined
        self.printed = ""
        self.modules = []
        self._monkeypatch = monkeypatch
        monkeypatch.setattr("lm.sweeps.job._start_of_process", time.monotonic)  # `minutes=` counts from there.
        for name in ("fit", "compose"):
            whole = getattr(lm, name)
            monkeypatch.setattr(lm, name, lambda *words, whole=whole: whole(*self._shortened(words)))

    def follow(self, page):
        blocks = blocks_of(page)
        for _, code in blocks:
            if found := _FILE_NAME.match(code):
                write_lines(Path(found[1]), [code])
                if found[1].endswith(".py"):
                    self.modules.append(Path(found[1]).stem)
        for language, code in blocks:
            if language == "sh":
                self.type(code)
            elif not _FILE_NAME.match(code):
                self.run_python(code)

    def run_python(self, code):
        exec(code, self.names)

    def type(self, code):
        for part in re.split(r"^((?:.* \| )?python .*|make .*|source .*)$", code, flags=re.M):
            line = part.partition("  # ")[0].strip().replace("make train", "python train.py")
            if found := _OUR_COMMAND.fullmatch(line):
                self._run_ours(found["before"], shlex.split(found["words"]), found["file"])
            elif line.startswith("make "):  # The tests themselves run under these.
                subprocess.run([*line.split(), "--dry-run"], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
            elif not line.startswith("source "):
                subprocess.run(["bash", "-ec", part], check=True)

    def _run_ours(self, before, words, file):
        words = [path for word in words for path in _expanded(word)]
        if words[0] == "board":
            _open_board(words)
            return
        if words[0] == "train.py":
            words = ["train", *self._shortened(words[1:])]
        if words[0] == "bench":
            words += ["--seconds", "0.01"]
        pipe = subprocess.Popen(["bash", "-ec", before or "true"], stdout=subprocess.PIPE, text=True)
        with pipe, self._monkeypatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
            patch.setattr(sys, "stdin", pipe.stdout)
            cli.main(words)
        self.printed += printed.getvalue()
        if file:
            Path(file).write_text(printed.getvalue())

    def _shortened(self, words):
        given = {word.partition("=")[0]: word for word in words}
        if "resume" in given or "rerun" in given:
            return list(words)
        added = {word.partition("=")[0]: word for word in self.shorter}
        if "data" not in given:
            added |= {"data": "data=text", "data.path": f"data.path={self.text}"}
        if "experiment=slurm" in words:  # There is no cluster, so the settings are only composed.
            return ["--cfg", "hydra", *(word for word in words if word.startswith(("experiment", "hydra")))]
        if "experiment=study" in words or "experiment=optuna" in words:
            added["hydra.sweeper.n_trials"] = "hydra.sweeper.n_trials=2"
        return list((given | added).values())


def _expanded(word):
    """Expands a `*` as the shell does: a pattern that matches nothing stays as it is."""
    if "*" not in word:
        return [word]
    return sorted(glob.glob(word)) or [word]


def _open_board(words):
    process = start("-u", "-m", "lm", *words, cwd=Path.cwd(), stderr=subprocess.STDOUT)
    try:
        assert any("http://" in line for line in process.stdout)
    finally:
        process.kill()
        process.communicate()

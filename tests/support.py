"""Helpers for running the product in tests."""

import functools
import json
import os
import random
import string
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer

import lm
from lm import cli
from lm.kernels import build, library

ROOT = Path(__file__).parents[1]
TINY = [
    "model=small",
    "model.hidden_size=16",
    "model.batch_size=4",
    "model.bptt=6",
    "model.epochs=2",
    "trainer.log_every_n_steps=1",
    "trainer.enable_progress_bar=false",
    "trainer.accelerator=cpu",
]
# A tiny run has these too, unless its test names a logger or callbacks, or uses the fixture `logged`.
WITHOUT_LOGGER = ["trainer.logger=false", "trainer.log_every_n_steps=20"]
# With TINY, validation is best after a few epochs and then gets worse.
OVERFITTING = [
    "model=quick",
    "model.embedding_size=16",
    "model.sampled_words=0",
    "model.dropout=0",
    "model.weight_decay=0",
    "model.schedule=constant",
    "model.warmup_steps=0",
    "model.lr=0.05",
    "model.word_dropout=0.02",
    "model.weight_drop=0.1",
    "model.forget_bias=0",
    "model.adversarial=0",
    "model.rotate=false",
    "trainer.precision=32-true",
    "model.epochs=6",
]


def sentences(count, seed=0):
    """Lines from a small grammar, so that there is something to learn."""
    generator = random.Random(seed)
    nouns = ["cat", "dog", "café", "niño", "*bird*", "fish", "річка", "馬"]
    verbs, others = ["sees", "likes", "finds", "hears"], ["today", "again", "slowly", "<unk>"]
    return [
        " ".join(["the", generator.choice(nouns), generator.choice(verbs), "a", generator.choice(nouns)])
        + "".join(f" {generator.choice(others)}" for _ in range(generator.randrange(3)))
        for _ in range(count)
    ]


def book(paragraphs):
    """Hard-wrapped, with curly quotes."""
    texts = []
    for seed in range(paragraphs):
        first, second, third = (line.replace(" <unk>", "") for line in sentences(3, seed))
        text = f"{first.capitalize()}. “Don\u2019t say {second},” said Mr. {seed}. {third.capitalize()}!"
        texts.append(textwrap.fill(text, 50))
    return "\n\n".join(texts)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def arguments(folder, text, *overrides):
    """A tiny run on `text`; with no text, the overrides alone."""
    tiny = [] if text is None else [*TINY, "data=text", f"data.path={text}", f"hydra.run.dir={folder}"]
    if tiny and not any("logger" in override or override.startswith("callbacks=") for override in overrides):
        tiny += WITHOUT_LOGGER
    if tiny and not any(override.lstrip("~").startswith(("callbacks=", "callbacks.sample")) for override in overrides):
        tiny.append("callbacks.sample.words=3")
    return list({argument.partition("=")[0]: argument for argument in [*tiny, *overrides]}.values())


def train(folder, text, *overrides):
    """Runs train.py in this process."""
    cli.main(["train", *arguments(folder, text, *overrides)])
    return folder


def start(*words, **options):
    """Starts Python on the checkout."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | options.pop("env", {})
    environment = {name: value for name, value in environment.items() if value is not None}
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT, "env": environment}
    return subprocess.Popen([sys.executable, *map(str, words)], **defaults | options)


def finish(process, status=0, given=None):
    try:
        out, err = process.communicate(given, timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, f"{out}\n{err}"
    return out, err


def refusal(*words):
    """The one line with which a command is refused."""
    with pytest.raises(SystemExit) as stop:
        cli.main(list(map(str, words)))
    message = stop.value.code
    assert isinstance(message, str) and message.startswith("error: ") and "\n" not in message, message
    return message


def skip_or_fail(reason):
    """CI installs every tool that a check needs, so there a missing one is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def recipe(*overrides):
    return lm.compose(*overrides).model


def results(run):
    return json.loads((run / "results.json").read_text())


def events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload()


def curve(run, tag):
    return [(point.step, point.value) for point in events(run).Scalars(tag)]


def losses(run):
    return dict(curve(run, "loss/train"))


def checkpoint(run, name="last"):
    return torch.load(run / "checkpoints" / f"{name}.ckpt", weights_only=True)


def snapshot(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_same_weights(a, b):
    torch.testing.assert_close(checkpoint(a)["state_dict"], checkpoint(b)["state_dict"], rtol=0, atol=0)
    assert (a / "model/weights.safetensors").read_bytes() == (b / "model/weights.safetensors").read_bytes()


def use_cell_builds(monkeypatch, plan, source, cuda):
    """Builds every cell's library with the toolchain of `plan`, whatever the device."""
    open_for = functools.cache(lambda cell: library.open_library(build.for_cell(plan, source, cell), cuda))
    monkeypatch.setattr(library, "cell_library_for", lambda cell, device: open_for(cell))


def saboteur(name, **arguments):
    """The overrides that add a callback of tests/saboteurs.py."""
    given = {"_target_": f"tests.saboteurs.{name}", **arguments}
    return [f"+callbacks.kill.{key}={int(value) if key == 'number' else value}" for key, value in given.items()]


def output(capsys, *words):
    capsys.readouterr()
    cli.main(list(map(str, words)))
    return capsys.readouterr().out


def compare(capsys, *words):
    return output(capsys, "compare", *words)


def hparams_row(run):
    """The settings, the status and the figures, as TensorBoard finds them."""
    from tensorboard.plugins.hparams import api_pb2, metadata

    logged = events(run)
    content = logged.PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    end = metadata.parse_session_end_info_plugin_data(content[metadata.SESSION_END_INFO_TAG])
    row = {key: getattr(value, value.WhichOneof("kind")) for key, value in start.hparams.items()}
    for tag in logged.Tags()["scalars"]:
        if tag.startswith("Run-"):
            (row[tag],) = (point.value for point in logged.Scalars(tag))
    return row | {"end": api_pb2.Status.Name(end.status)}


def assert_board_is_true(run):
    row, saved = hparams_row(run), results(run)
    assert row["_status"] == saved["status"]
    for tag in (
        "Run-result/valid_ppl",
        "Run-test/test_ppl",
        "Run-result/words_per_sec",
        "Run-total/steps",
        "Run-total/seconds",
    ):
        assert row.get(tag) == pytest.approx(saved[tag.partition("/")[2]]), tag


def zipf_lines(count, seed=0):
    """Lines of random words, many of which occur once."""
    generator = random.Random(seed)

    def word():
        rank = int(5000 ** generator.random())
        return "".join(random.Random(rank).choices(string.ascii_lowercase, k=2 + len(str(rank)) * 2))

    return [" ".join(word() for _ in range(generator.randrange(6, 14))) for _ in range(count)]


def plain_trainer(**given):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "log_every_n_steps": 1}
    return Trainer(**quiet | {"accelerator": "cpu", "enable_model_summary": False} | given)


def weights(module):
    return torch.cat([weight.detach().flatten() for weight in module.parameters()])


def random_model(folder, text, *overrides, words=None):
    """Saves a tiny untrained model whose weights all matter, and returns its folder. `words` reorders the words."""
    from lm.data.corpus import load_corpus
    from lm.data.vocabulary import Vocabulary
    from lm.model import LanguageModel
    from lm.runs import model_folder

    config = lm.compose(*arguments(folder, text, "model.embedding_size=8", "backend=unrolled", *overrides))
    corpus = load_corpus(config.data)
    vocabulary = corpus.vocabulary if words is None else Vocabulary(words(corpus.vocabulary.words))
    network = LanguageModel(config.model, len(vocabulary), "unrolled").requires_grad_(False)
    for weight in network.parameters():
        weight.normal_(0, 0.5)
    model_folder.save(folder, network, vocabulary, config.data, corpus.token_hashes)
    return folder

"""What a model folder, a run and an output file may give away or replace."""

import errno
import json
import logging
import random
import re
import resource
import shutil
import string
from collections import Counter

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_lightning.loggers.logger import DummyLogger
from sentencepiece import SentencePieceTrainer

import lm
from lm.system import credentials
from lm.training import LanguageModelModule
from tests.own_parts import WithDatabase
from tests.support import (
    ROOT,
    arguments,
    checkpoint,
    compare,
    output,
    refusal,
    results,
    saboteur,
    sentences,
    snapshot,
    train,
    write_lines,
    zipf_lines,
)

WITH_SPELLING_FILE = ROOT / "tests/formats/4"


def content_of(folder):
    return b"\n".join([str(path).encode() + b"\n" + content for path, content in snapshot(folder).items()])


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from(["text", "prose"]), st.booleans())
def test_no_word_that_occurs_once_is_in_any_file_of_the_model(tmp_path_factory, seed, kind, is_copied):
    folder = tmp_path_factory.mktemp("private")
    lines = [f"{line.capitalize()} ." for line in zipf_lines(150, seed)]
    secret = "".join(random.Random(seed).choices(string.ascii_lowercase, k=12))
    lines.insert(seed % 2 * 75, f"Key {secret} .")
    for name in ["a.txt", "b.txt"][: 1 + is_copied]:
        write_lines(folder / "text" / name, lines)
    LanguageModelModule(lm.compose(*arguments("unused", folder / "text", f"data={kind}"))).save_model(folder / "model")

    files = b"\n".join(snapshot(folder / "model").values()).lower()
    counts = Counter(" ".join(lines).lower().split())
    once = [word for word, count in counts.items() if count == 1 and len(word) >= 8]
    assert secret in once and len(once) > 100
    assert [word for word in once if word.encode() in files] == []
    assert str(folder).lower().encode() not in files


def test_a_model_names_no_path_and_still_finds_its_text(text, tmp_path, monkeypatch):
    SentencePieceTrainer.train(input=text / "valid.txt", model_prefix=tmp_path / "own", vocab_size=45, minloglevel=2)
    pieces = ["data.tokenizer=sentencepiece", f"data.tokenizer_model={tmp_path / 'own.model'}"]
    assert str(text).encode() in (tmp_path / "own.model").read_bytes()
    run = train(tmp_path / "run", text, *pieces, "trainer.max_steps=2")
    LanguageModelModule.load_from_checkpoint(run / "checkpoints/last.ckpt").save_model(tmp_path / "saved")
    for model in (run / "model", tmp_path / "saved"):
        assert not any(str(text.parent).encode() in content for content in snapshot(model).values())
        assert lm.load(model).perplexity() == pytest.approx(results(run)["test_ppl"])
    assert lm.compose(f"init_from={tmp_path / 'saved'}", *pieces).model.hidden_size == 16

    monkeypatch.setenv("WORDLM_CACHE", str(tmp_path / "another machine's cache"))
    assert lm.load(run / "model", "cudnn").perplexity() == pytest.approx(results(run)["test_ppl"])
    assert "evaluate --text FILE" in refusal("evaluate", tmp_path / "saved", "--backend=cudnn")


def test_an_older_models_spelling_file_serves_it_but_reaches_no_new_model(text, tmp_path):
    old = shutil.copytree(WITH_SPELLING_FILE, tmp_path / "old")
    LanguageModelModule.load_from_checkpoint(old / "checkpoints/last.ckpt").save_model(tmp_path / "again")
    before, after = lm.load(old), lm.load(tmp_path / "again")
    left_out = next(w for w in (old / "model/spelling.txt").read_text().split() if w not in before.vocabulary.ids)
    assert before.score(left_out).logprob > after.score(left_out).logprob + 1
    assert before.evaluate(f"the {left_out}") == after.evaluate(f"the {left_out}")

    options = [f"init_from={old}", "data=text", f"data.path={text}", "model.batch_size=4", "trainer.max_steps=1"]
    train(None, None, *options, f"hydra.run.dir={tmp_path / 'new'}")
    train(None, None, f"resume={old}", f"data.path={text}", "trainer.max_steps=6")
    assert list(tmp_path.rglob("spelling.txt")) == []


def test_bits_per_byte_that_were_counted_otherwise_are_ranked_apart(text, tmp_path, capsys):
    old = shutil.copytree(WITH_SPELLING_FILE, tmp_path / "old")
    train(tmp_path / "new", text, "data.tokenizer=words", "data.max_vocab=12", "trainer.max_steps=1")
    assert results(old)["measures"]["valid"]["hash"] == results(tmp_path / "new")["measures"]["valid"]["hash"]
    assert sorted(row["text"] for row in json.loads(compare(capsys, tmp_path, "--json"))) == [1, 2]


class Remote(DummyLogger):
    given = None

    def __init__(self, address, api_key):
        super().__init__()
        Remote.given = (address, api_key)

    def log_metrics(self, metrics, step=None):
        raise ConnectionError(f"{self.given[0]} is down")


@pytest.mark.parametrize("from_environment", [False, True])
def test_a_password_reaches_its_logger_and_nothing_else(from_environment, text, tmp_path, capfd, monkeypatch):
    address = "http://ann:hunter2@127.0.0.1:1/path"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADDRESS", address)
    remote = ["+logger.remote._target_=tests.runs.test_sharing.Remote", "logger.remote.api_key=hunter2key"]
    with_address = [*remote, f"logger.remote.address={'${oc.env:ADDRESS}' if from_environment else address}"]
    tiny = [
        word for word in arguments("", text, "trainer.max_steps=2", "trainer.logger=true") if "hydra.run" not in word
    ]
    train(None, None, "-m", *tiny, *with_address, "seed=1,2")
    assert Remote.given == (address, "hunter2key")

    trial = next(tmp_path.glob("outputs/*/0_*"))
    assert "logger.remote.address; give that key again" in refusal("train", f"resume={trial}", *remote)
    train(None, None, f"resume={trial}", *with_address, "trainer.max_steps=3")
    assert checkpoint(trial)["wordlm"]["config"]["logger"]["remote"]["address"] == "http://ann:***@127.0.0.1:1/path"
    screen = "".join(capfd.readouterr())
    assert "ann:***@" in screen and "hunter2" not in screen and b"hunter2" not in content_of(tmp_path)
    assert "hunter2" not in refusal("train", "logger.mlflow.tracking_uri=http://ann:hunter2!(@127.0.0.1")


@pytest.mark.parametrize(
    "value",
    [
        "{uri:'db://h/x?password=1234&a=b'}",
        "{uri:'https://me@x.org:1234/a@h/'}",
        "{password:1234}",
        "{uri:'host=h password=1234'}",
        "{uri:1,hf_token:'1234',slack_token:'xoxb-12345678'}",
        "{all:['x://u:1234@h']}",
    ],
)
def test_a_credential_is_hidden_in_any_form(value, monkeypatch):
    monkeypatch.setenv("WORDLM_CREDENTIALS", "{}")
    assert "1234" not in repr(lm.compose(f"+logger.mine={value}").logger)
    real = yaml.safe_load(re.sub(r"([{,]\w+:)", r"\1 ", value))
    assert credentials.reveal("logger.mine", credentials.hide("logger.mine", real)) == real


def test_a_token_of_the_text_is_no_credential():
    assert lm.compose("model=small", "+callbacks.mine.eos_token=END").callbacks["mine"] == {"eos_token": "END"}
    extra = lm.compose("model=small", "+extra={split_token:and,ntoken:5000,separator:'***'}").as_settings()["extra"]
    assert extra == {"split_token": "and", "ntoken": 5000, "separator": "***"}


def test_a_password_that_an_older_run_saved_is_not_shown_and_is_no_change(text, tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/formats/5", tmp_path / "run")
    saved = yaml.safe_load((run / "config.yaml").read_text()) | {"extra": {"db": "db://me:hunter2@host"}}
    (run / "config.yaml").write_text(yaml.safe_dump(saved))
    assert "hunter2" not in output(capsys, "compare", run, "--json")
    train(run, None, f"resume={run}", f"data.path={text}")
    assert results(run)["changed_on_resuming"] == [] and b"hunter2" not in (run / "results.json").read_bytes()


def test_a_password_in_extra_reaches_the_module_and_nothing_else(text, tmp_path, capfd):
    address = "postgresql://me:hunter2@host/db"
    own = ["module=tests.own_parts.WithDatabase", f"+extra.db={address}"]
    run = train(tmp_path / "run", text, *own, "+extra.break_token='<br>'", "trainer.max_steps=1", "logger=csv")
    assert WithDatabase.given == {"db": address, "break_token": "<br>"}
    assert "extra.db; give that key again" in refusal("train", f"resume={run}", own[0])
    train(run, None, f"resume={run}", *own, "trainer.max_steps=2")
    assert WithDatabase.given["db"] == address and results(run)["settings"]["extra.break_token"] == "<br>"
    assert "hunter2" not in "".join(capfd.readouterr()) and b"hunter2" not in content_of(tmp_path)


def test_a_password_of_optunas_storage_reaches_optuna_and_nothing_else(text, tmp_path, capfd, caplog, monkeypatch):
    import optuna

    given = []
    database = optuna.storages.InMemoryStorage()

    class Database:
        def __new__(cls, address):
            given.append(address)
            return database

    monkeypatch.setattr(optuna.storages, "RDBStorage", Database)
    address = "postgresql://ann:hunter2@127.0.0.1/studies"
    search = ["experiment=optuna", "hydra.sweeper.n_trials=1", f"hydra.sweeper.storage={address}"]
    with caplog.at_level(logging.INFO):
        train(tmp_path, text, "-m", *search, "trainer.max_steps=1", f"hydra.sweep.dir={tmp_path / 'sweep'}")
    assert set(given) == {address}
    assert "hunter2" not in "".join(capfd.readouterr()) + caplog.text and b"hunter2" not in content_of(tmp_path)


def test_no_run_or_model_is_ever_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "notes/a.txt", sentences(90))
    first = train("outputs/first", "**/*.txt", "trainer.max_steps=1")
    shutil.copytree(tmp_path / first / "model", tmp_path / "notes/shared model")
    expected = results(tmp_path / first)["token_hashes"]
    for number, path in enumerate(["**/*.txt", "."]):
        assert results(train(tmp_path / f"outputs/{number}", path, "trainer.max_steps=1"))["token_hashes"] == expected
    assert "has no text" in refusal("train", *arguments("outputs/third", "outputs/first"))


@pytest.mark.usefixtures("one_trace")
def test_an_output_replaces_only_its_own_kind_unless_forced(run, model_copy, tmp_path, capsys):
    bench = ["bench", "layers", "--shape", 1, 1, 1, 1, "--seconds", 0.01]
    commands = {
        "a.onnx": ["export", model_copy, "--onnx"],
        **{f"b.{kind}": ["compare", run, "--plot"] for kind in ("png", "svg", "pdf")},
        "c.png": [*bench, "--plot"],
        "d.json": [*bench, "--output"],
    }
    for name, command in commands.items():
        path = write_lines(tmp_path / name, ["my notes on wordlm compare"])
        assert "add --force" in refusal(*command, path) and path.read_text() == "my notes on wordlm compare\n"
        output(capsys, *command, path, "--force")
        output(capsys, *command, path)
        assert b"my notes" not in path.read_bytes()
    before = snapshot(tmp_path)
    assert "add --force" in refusal(*commands["b.png"], tmp_path / "c.png")
    assert "add --force" in refusal(*commands["a.onnx"], model_copy / "weights.safetensors")
    assert "a folder" in refusal(*commands["a.onnx"], model_copy, "--force")
    with pytest.raises(lm.UserError, match="is not an export"):
        lm.load(run).export_onnx(tmp_path / "d.json")
    assert snapshot(tmp_path) == before


def test_a_users_file_in_the_model_folder_outlasts_resuming(text, tmp_path):
    run = train(tmp_path / "run", text, "trainer.max_steps=1")
    write_lines(run / "model/README.md", ["mine"])
    train(run, None, f"resume={run}", "trainer.max_steps=2")
    assert (run / "model/README.md").read_text() == "mine\n"


def test_whoever_may_read_a_models_vocabulary_may_read_its_weights(run):
    assert (run / "model/weights.safetensors").stat().st_mode == (run / "model/vocab.txt").stat().st_mode


def test_what_a_killed_save_has_left_stays_out_of_the_model(run, tmp_path):
    write_lines(tmp_path / ".model.new/.tmp123", ["half of the weights"])
    LanguageModelModule.load_from_checkpoint(run / "checkpoints/last.ckpt").save_model(tmp_path / "model")
    assert {path.name for path in (tmp_path / "model").iterdir()} == {"config.json", "vocab.txt", "weights.safetensors"}


def test_weights_that_cannot_be_written_leave_the_old_model(run, model_copy):
    module = LanguageModelModule.load_from_checkpoint(run / "checkpoints/last.ckpt")
    before = snapshot(model_copy)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"weights\.safetensors") as caught:
            module.save_model(model_copy)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert snapshot(model_copy) == before


def test_seeds_are_pooled_only_if_their_texts_are_the_same(text, tmp_path, capsys):
    own = shutil.copytree(text, tmp_path / "text")
    for seed in (1, 2, 3):
        if seed == 3:
            write_lines(own / "train.txt", sentences(80)[::-1])
        train(tmp_path / "runs" / str(seed), own, f"seed={seed}", "trainer.max_steps=1")
    rows = json.loads(compare(capsys, tmp_path / "runs", "--json"))
    assert {row["settings"]["seed"]: row["seeds"] for row in rows} == {1: 2, 2: 2, 3: 1}
    assert "text_hash" in compare(capsys, tmp_path / "runs")
    assert "text_hash" not in compare(capsys, tmp_path / "runs/1", tmp_path / "runs/2")


def test_for_the_commands_latest_is_the_newest_run_with_a_model(text, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("outputs/good", text, "trainer.max_steps=1")
    with pytest.raises(RuntimeError, match="sabotage"):
        train("outputs/failed", text, *saboteur("Crash", step=1))
    assert output(capsys, "evaluate", "latest") == output(capsys, "evaluate", "outputs/good")
    assert lm.compose("init_from=latest").init_from.endswith("good")
    assert "failed" in compare(capsys, "latest")


def test_a_search_over_texts_is_refused(text, tmp_path):
    search = ["-m", "experiment=optuna", "data.lowercase=choice(true,false)", f"hydra.sweep.dir={tmp_path}/sweep"]
    assert "search on one text" in refusal("train", *arguments(tmp_path, text, *search))

import json

import pytest
from pytorch_lightning import Callback

import lm
from lm.callbacks.board import fenced
from tests.support import (
    OVERFITTING,
    arguments,
    assert_board_is_true,
    curve,
    events,
    hparams_row,
    refusal,
    results,
    sentences,
    train,
)

pytestmark = pytest.mark.usefixtures("logged")
TAGS = [
    *(f"perplexity/{split}" for split in ("train", "valid", "test")),
    *("progress/tokens", "progress/epoch"),
    *("loss/train", "lr", "throughput/words_per_sec", "throughput/gflops", "memory/peak_mib"),
    *(
        f"grad_norm/{name}"
        for name in ("total", "clipped_fraction", "embedding", "rnn_0", "rnn_1", "projection", "shortcut", "head")
    ),
]


def test_the_tags_are_all_there_and_layers_add_up(run):
    logged = events(run)
    copies = ("Run/", "by_", "Run-")
    assert sorted(tag for tag in logged.Tags()["scalars"] if not tag.startswith(copies)) == sorted(TAGS)
    assert len(logged.Tensors("sample/text_summary")) == results(run)["epochs"]
    assert b"hidden_size: 16" in logged.Tensors("config/text_summary")[0].tensor_proto.string_val[0]
    layers = sum(logged.Scalars(tag)[0].value ** 2 for tag in TAGS[-6:])
    assert layers**0.5 == pytest.approx(logged.Scalars("grad_norm/total")[0].value)


def test_a_point_is_the_token_weighted_mean_of_its_steps(text, tmp_path):
    run = train(tmp_path / "run", text, "model.epochs=1", "trainer.log_every_n_steps=1000")
    assert curve(run, "perplexity/train") == [(results(run)["steps"], pytest.approx(results(run)["train_ppl"]))]


def test_histograms_projector_and_trace(text, tmp_path):
    run = train(tmp_path / "run", text, "callbacks=detailed", "trainer.max_steps=7")
    assert {"weights/embedding.weight", "gradients/embedding.weight"} <= set(events(run).Tags()["histograms"])
    assert [event.step for event in events(run).Histograms("weights/head.bias")][-1] == 7
    assert "café" in next((run / "tensorboard").rglob("metadata.tsv")).read_text()
    assert any(
        event["name"] == "wordlm::scan_forward" for event in json.loads((run / "trace.json").read_text())["traceEvents"]
    )


def test_text_cannot_leave_its_fence():
    assert fenced("*a* ```` b") == "`````\n*a* ```` b\n`````"


def test_curves_against_tokens_and_epochs(run):
    saved = results(run)
    last = saved["curve"][-1]
    assert curve(run, "progress/tokens")[-1] == (saved["steps"], last["tokens"])
    assert curve(run, "by_tokens/perplexity/valid")[-1] == (last["tokens"], pytest.approx(last["valid_ppl"]))
    assert [step for step, _ in curve(run, "by_epochs_x1000/perplexity/valid")] == list(range(1000, 7000, 1000))
    assert last["tokens"] == 6 * (sum(len(line.split()) + 1 for line in sentences(80)) // 4 * 4)


def test_the_row_has_the_kept_models_figures_and_follows_a_resumed_run(text, tmp_path):
    run = train(tmp_path / "run", text, *OVERFITTING, "callbacks=minimal")
    assert results(run)["valid_ppl"] < curve(run, "perplexity/valid")[-1][1]
    assert_board_is_true(run)
    (run / "tensorboard/running").mkdir()  # as wordlm 0.2 left it after a crash
    train(run, None, f"resume={run}", "model.epochs=7", "model.lr=0.01")
    assert_board_is_true(run)
    assert (hparams_row(run)["model.lr"], hparams_row(run)["end"]) == (0.01, "STATUS_SUCCESS")
    assert not (run / "tensorboard/running").exists()


def test_a_second_resume_prints_none_of_tensorboards_remarks_on_the_first(text, tmp_path, capsys):
    run = train(tmp_path / "run", text, "trainer.max_epochs=1")
    train(run, None, f"resume={run}", "trainer.max_epochs=2")
    capsys.readouterr()
    train(run, None, f"resume={run}", "trainer.max_epochs=3")
    printed = "".join(capsys.readouterr())
    assert "Epoch 3" in printed
    assert "TensorFlow" not in printed


@pytest.mark.parametrize(("lr", "validation"), [(1e9, "null"), (1e9, "0"), (30, "null")])
def test_a_run_that_blows_up_has_diverged_and_charts_only_what_explains_it(lr, validation, text, tmp_path):
    run = tmp_path / "run"
    assert "diverged" in refusal(
        "train", *arguments(run, text, f"model.lr={lr}", f"trainer.limit_val_batches={validation}")
    )
    saved, row = results(run), hparams_row(run)
    assert (saved["status"], saved["diverged"], row["_status"], row["end"]) == (
        "failed",
        True,
        "diverged",
        "STATUS_FAILURE",
    )
    assert saved["steps"] >= 24 and saved["seconds"] > 0 and not (run / "model").exists()
    logged = events(run)
    charted = [point.value for tag in logged.Tags()["scalars"] if "perplexity" in tag for point in logged.Scalars(tag)]
    assert 0 < max(charted) <= 10 * saved["vocab_size"]
    assert len(curve(run, "grad_norm/total")) == len(curve(run, "lr")) > len(curve(run, "loss/train"))


def test_a_run_that_diverged_before_any_checkpoint_has_its_steps_and_can_start_again(text, tmp_path):
    run = tmp_path / "run"
    assert "non-finite" in refusal("train", *arguments(run, text, "model.lr=1e30", "model.clip=null"))
    assert results(run)["steps"] >= 1 and not (run / "checkpoints/last.ckpt").exists()
    train(run, None, f"resume={run}", "model.lr=0.1", "trainer.max_steps=1")
    assert (results(run)["status"], results(run)["steps"]) == ("finished", 1)


def test_a_running_run_has_one_folder_of_events(text, tmp_path):
    class Looks(Callback):
        def on_train_epoch_end(self, trainer, module):
            folders.extend(path for path in (tmp_path / "run/tensorboard").iterdir() if path.is_dir())

    folders = []
    lm.fit(*arguments(tmp_path / "run", text), callbacks=[Looks()])
    assert folders == []


def test_the_end_of_a_run_names_the_shape_the_board_and_a_next_command(run):
    *_, model, command, board = (run / "train.log").read_text().splitlines()
    assert "an embedding of 12, 2 x lstm of 16, and a tied softmax head" in model
    assert command.endswith(f"python -m lm generate {run}") and board.endswith(f"python -m lm board {run}")


def test_a_sampled_perplexity_is_labelled_and_a_sample_is_wrapped(text, tmp_path):
    run = train(tmp_path / "run", text, "model.sampled_words=5", "trainer.max_steps=1", "callbacks.sample.words=200")
    assert curve(run, "Run/2_train_perplexity_sampled_estimate") == curve(run, "perplexity/train")
    sample = events(run).Tensors("sample/text_summary")[0].tensor_proto.string_val[0].decode()
    assert 60 < max(map(len, sample.splitlines())) <= 80


def test_a_curves_seconds_leave_out_start_up(text, tmp_path):
    class SlowStart(Callback):
        def setup(self, trainer, module, stage):
            module.ledger.started -= 1000

    saved = lm.fit(*arguments(tmp_path / "run", text, "trainer.max_steps=2"), callbacks=[SlowStart()])
    assert 0 < saved["curve"][0]["seconds"] < 1000 < saved["seconds"]

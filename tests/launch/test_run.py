"""One run: what it computes, and what it leaves."""

import math
import pkgutil

import numpy as np
import pytest
import torch
import yaml

import lm
from lm.bench.plain import PlainModel
from lm.data.batches import Streams
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.launch import gpu_check
from lm.ops import update
from lm.system.errors import UserError
from lm.training.initialisation import initial_model
from lm.training.optim.fused import Optimizer
from tests.support import (
    ROOT,
    TINY,
    arguments,
    checkpoint,
    curve,
    finish,
    losses,
    recipe,
    refusal,
    results,
    sentences,
    start,
    train,
)

MODERN = ["model=awd", "model.embedding_size=8", "model.lr=2", "model.sampled_words=9", "model.average=exponential"]
RECIPES = {
    "dropout": ["model.dropout=0.5"],
    "gru": ["model.dropout=0.3", "model.cell=gru", "model.tied=true", "model.lr=0.3"],
    "modern": MODERN,
    "adamw": ["model=quick", "model.embedding_size=8", "model.sampled_words=9"],
    "zoneout": ["model.zoneout_h=0.2", "model.zoneout_c=0.5", "model.dropout=0.2"],
}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.usefixtures("logged")
def test_one_seed_gives_the_same_loss_at_every_step_on_every_backend(name, text, tmp_path):
    overrides = [*RECIPES[name], "trainer.max_steps=30", "callbacks=minimal"]
    expected = losses(train(tmp_path / "unrolled", text, *overrides, "backend=unrolled"))
    assert list(expected) == list(range(1, 31))
    for backend in ["fused"] if name == "zoneout" else ["fused", "cudnn"]:
        assert losses(train(tmp_path / backend, text, *overrides, f"backend={backend}")) == pytest.approx(
            expected, rel=1e-4
        )


@pytest.mark.usefixtures("logged")
def test_the_small_recipe_and_its_logs_equal_a_plain_pytorch_loop(text, tmp_path):
    overrides = ["model.clip=1.0", "model.flat_epochs=1"]
    run, settings = train(tmp_path / "run", text, *overrides), recipe(*TINY, *overrides)
    corpus = load_corpus(DataConfig(name="text", path=str(text)))
    torch.manual_seed(1)
    first = initial_model(settings, corpus.counts, "unrolled").state_dict()
    plain = PlainModel(settings, len(corpus.vocabulary))
    plain.load_state_dict(first)
    optimizer = torch.optim.SGD([p for name, p in plain.named_parameters() if "bias_hh" not in name])
    expected, norms = [], []
    for rate in (1.0, 0.5):
        state, total, optimizer.param_groups[0]["lr"] = None, np.zeros(2), rate
        for window in Streams(corpus.ids["train"], 4).windows(6):
            loss, state = plain(window.inputs, window.targets, state)
            optimizer.zero_grad()
            (loss / 4).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0).item())
            optimizer.step()
            state, total = [part.detach() for part in state], total + np.array([loss.item(), window.targets.numel()])
            expected.append(loss.item() / window.targets.numel())
    assert list(losses(run).values()) == pytest.approx(expected, rel=1e-4)
    assert [value for _, value in curve(run, "grad_norm/total")] == pytest.approx(norms, rel=1e-3)
    assert [value for _, value in curve(run, "grad_norm/clipped_fraction")] == [norm > 1 for norm in norms]
    assert results(run)["train_ppl"] == pytest.approx(math.exp(total[0] / total[1]), rel=1e-5)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("decay_biases", [True, False])
def test_weight_decay_spares_the_biases_when_asked(decay_biases, fused):
    matrix, bias = torch.ones(3, 1), torch.ones(3)
    matrix.grad, bias.grad = torch.zeros(3, 1), torch.zeros(3)
    settings = recipe("model.lr=0.5", "model.weight_decay=0.5", f"model.decay_biases={decay_biases}")
    Optimizer([matrix, bias], settings, fused).step()
    assert (matrix == 0.75).all() and (bias == (0.75 if decay_biases else 1)).all()


@pytest.mark.usefixtures("logged")
def test_a_run_folder_has_all_its_parts(run):
    found = results(run)
    assert found["status"] == "finished" and found["epochs"] == 6 and found["backend"] == "fused"
    assert found["steps"] == len(losses(run))
    assert found["test_tokens"] == sum(len(line.split()) + 1 for line in sentences(30, seed=2))
    assert found["seconds"] > found["curve"][-1]["seconds"]
    assert found["test_ppl"] < found["vocab_size"] / 2
    assert found["valid_ppl"] == min(point["valid_ppl"] for point in found["curve"])
    assert set(found["data_hashes"]) == {"train", "valid", "test"} and "torch" in found["versions"]
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["hidden_size"] == 16
    assert "unknown" in (run / "train.log").read_text()
    assert checkpoint(run)["global_step"] == found["steps"] >= checkpoint(run, "best")["global_step"]
    assert sorted(path.name for path in (run / "model").iterdir()) == [
        "config.json",
        "vocab.txt",
        "weights.safetensors",
    ]


@pytest.mark.usefixtures("logged")
def test_validation_in_mid_epoch_does_not_change_training(text, tmp_path):
    plain = train(tmp_path / "a", text, *MODERN, "model.schedule=plateau", "model.decay=0.5")
    often = train(
        tmp_path / "b", text, *MODERN, "model.schedule=plateau", "model.decay=0.5", "trainer.val_check_interval=5"
    )
    assert losses(plain) == losses(often)
    assert len(results(often)["curve"]) > 2 * len(results(plain)["curve"])


@pytest.mark.parametrize("limit", ["trainer.max_steps=1", "trainer.max_time=0.0001"])
@pytest.mark.usefixtures("logged")
def test_a_run_cut_short_still_validates_tests_and_saves(limit, text, tmp_path):
    found = results(train(tmp_path / "run", text, limit, "trainer.log_every_n_steps=50"))
    assert (found["status"], found["steps"]) == ("finished", 1)
    assert curve(tmp_path / "run", "perplexity/valid") == [(1, pytest.approx(found["valid_ppl"]))]
    assert found["words_per_sec"] > 4 * 6 / found["seconds"], "one window, in part of the run's time"
    assert list(losses(tmp_path / "run")) == [1]
    assert lm.load(tmp_path / "run").perplexity() == found["test_ppl"]


@pytest.mark.usefixtures("logged")
def test_every_integer_is_a_seed(text, tmp_path):
    def loss(name, seed):
        return losses(train(tmp_path / name, text, f"seed={seed}", "trainer.max_steps=1"))[1]

    assert loss("a", 0) == loss("b", 0) not in (loss("c", -1), loss("d", 2**70 + 5))


def test_the_saved_model_is_the_average_that_was_validated(text, tmp_path):
    run = train(tmp_path / "run", text, "model.average=exponential")
    saved, last = lm.load(run).model.embedding.weight, checkpoint(run)
    assert torch.equal(saved, last["optimizer_states"][0]["state"][0]["average"])
    assert not torch.equal(saved, last["state_dict"]["model.embedding.weight"])


def test_the_best_weights_are_kept_and_early_stopping_ends_the_run(text, tmp_path):
    overrides = ["model.keep=best", "model.schedule=constant", "model.lr=3", "callbacks.early_stopping.patience=1"]
    run = train(tmp_path / "run", text, *overrides, "model.epochs=40")
    found, best = results(run), checkpoint(run, "best")
    assert found["epochs"] < 40 and found["valid_ppl"] == found["curve"][-2]["valid_ppl"]
    assert best["global_step"] == found["curve"][-2]["step"] < checkpoint(run)["global_step"]
    assert torch.equal(lm.load(run).model.head.bias, best["state_dict"]["model.head.bias"])


@pytest.mark.parametrize("backend", ["fused", "cudnn"])
@pytest.mark.usefixtures("logged")
def test_bfloat16_follows_float32_and_logs_true_norms(backend, text, tmp_path):
    runs = [
        train(tmp_path / p, text, f"trainer.precision={p}", f"backend={backend}", "trainer.max_steps=5")
        for p in ("32", "bf16-mixed")
    ]
    for tag in ("loss/train", "grad_norm/total"):
        assert dict(curve(runs[1], tag)) == pytest.approx(dict(curve(runs[0], tag)), rel=0.05)
    assert lm.load(runs[1]).perplexity() == results(runs[1])["test_ppl"]


def test_a_cpu_without_bfloat16_says_so(text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lm.kernels.library.has_fast_bfloat16", lambda: False)
    train(tmp_path / "run", text, "trainer.precision=bf16-mixed", "trainer.max_steps=1")
    assert "will not be faster" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["fused", "unrolled"])
def test_divergence_stops_the_run_before_it_reaches_a_checkpoint(backend, text, tmp_path):
    run = train(tmp_path / "run", text, "trainer.max_steps=3", f"backend={backend}")
    message = refusal("train", f"resume={run}", "model.lr=1e38", "model.clip=null", "trainer.max_steps=20")
    assert "non-finite" in message and " at step " in message and " in layer " in message
    assert results(run)["status"] == "failed" and checkpoint(run)["global_step"] == 3


@pytest.mark.slow
def test_cudnn_needs_no_compiler_and_the_screen_stays_clean(text, tmp_path):
    overrides = ["backend=cudnn", "trainer.enable_progress_bar=true", "trainer.max_steps=9"]
    folder = tmp_path / "é, (x)=[1] ${y} 'z'"
    out, err = finish(start(ROOT / "train.py", *arguments(folder, text, *overrides), env={"CXX": "missing"}))
    assert out == "" and "native RNN" in err and "words/s" in err and " left" in err
    assert not any(word in err for word in ("Tip", "Warning", "LeafSpec", "GPU available", "HYDRA"))
    assert results(folder)["steps"] == 9


@pytest.mark.parametrize("width", [128, 200])
def test_the_first_use_check_allows_for_rounding_at_a_cells_kinks(width):
    settings = recipe("model=small", "model.cell=rnn_relu", f"model.hidden_size={width}")
    gpu_check.check_backend(settings, "unrolled", torch.device("cpu"), False, gpu_check.Arithmetic(torch.float16))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        ("lm.ops.attention._Attend", "model=transformer"),
        ("lm.ops.pointer._Pointed", "model=pointer"),
        ("lm.rnn.operators._Direct", "model.mlp=1"),
    ],
)
def test_the_first_use_check_refuses_a_backward_pass_with_the_right_norms(function, shape, monkeypatch):
    settings, cpu = recipe(shape, "model.hidden_size=16", "model.embedding_size=16"), torch.device("cpu")
    gpu_check.check_backend(settings, "fused", cpu, graph=False)
    kind = pkgutil.resolve_name(function)

    def spoiled(*upstream, backward=kind.backward):
        gradients = list(backward(*upstream))
        place = next(place for place, gradient in enumerate(gradients) if gradient is not None)
        gradients[place] = gradients[place].flip(0)
        return tuple(gradients)

    monkeypatch.setattr(kind, "backward", spoiled)
    with pytest.raises(UserError, match="differs from unrolled"):
        gpu_check.check_backend(settings, "fused", cpu, graph=False)


def test_the_first_use_check_refuses_a_wrong_backend(monkeypatch):
    settings, cpu = recipe("model=quick"), torch.device("cpu")
    gpu_check.check_backend(settings, "fused", cpu, graph=False)
    right = update._update_kernel
    monkeypatch.setattr(
        update,
        "_update_kernel",
        lambda slots, rule, varying: right(slots, rule._replace(rate=rule.rate * 1.1), varying),
    )
    with pytest.raises(UserError, match=r"differs from unrolled.*backend=cudnn"):
        gpu_check.check_backend(settings, "fused", cpu, graph=False)

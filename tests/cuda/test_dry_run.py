"""The real Python side on a device that runs nothing. Every value read from it is zero, so none is checked."""

import ctypes
import gc
import itertools
import json
import statistics

import pytest
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.checkpoint import checkpoint

import lm
from lm.kernels import cuda_graphs
from lm.model.layers.attention import Attention
from lm.rnn.backends import loop_choice
from lm.system import hardware
from lm.training import LanguageModelModule, TextDataModule
from tests.support import ROOT, arguments, output, results, train, write_lines

pytestmark = [pytest.mark.dry_run, pytest.mark.usefixtures("logged")]
quick = pytest.mark.quick_dry_run
PRESETS = sorted(path.stem for path in (ROOT / "conf/model").glob("*.yaml"))
PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]
GPU = "trainer.accelerator=cuda"
SHORT = ["trainer.limit_val_batches=1", "trainer.limit_test_batches=1", "trainer.enable_progress_bar=false"]
UNSAVED = ["trainer.enable_checkpointing=false", "logger=csv"]


@pytest.fixture(autouse=True)
def no_checks_of_values(monkeypatch, tmp_path):
    monkeypatch.setattr("lm.launch.gpu_check.relative_error", lambda got, want: 0.0)
    monkeypatch.setattr(loop_choice, "largest_error", lambda found, expected: 0.0)
    monkeypatch.setattr(loop_choice, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr("lm.model.totals.perplexity", lambda loss, tokens: 100.0)
    monkeypatch.setattr("lm.model.totals.known_perplexity", lambda *sums: 100.0)


def counts():
    device = ctypes.CDLL("libcuda.so.1")
    return torch.tensor([device.null_launches(), device.null_cooperative_launches(), device.null_replays()])


class Steps(Callback):
    """For each step: its launches, those of them that are persistent loops, and the graphs it replays."""

    def __init__(self):
        self.counts = []

    def on_train_batch_end(self, *_):
        self.counts.append(counts())

    def usual(self):
        changes = torch.stack(self.counts).diff(dim=0)
        return [statistics.median_high(column) for column in changes.T.tolist()]


def fit(folder, *overrides, steps=4, callbacks=()):
    counter = Steps()
    given = [GPU, *SHORT, *UNSAVED, f"trainer.max_steps={steps}", f"hydra.run.dir={folder}", *overrides]
    assert lm.fit(*given, callbacks=[counter, *callbacks])["status"] == "finished"
    return counter.usual()


def cases():
    """Every preset, backend and precision. For each preset, one is in the quick part, and the precisions take turns."""
    for number, preset in enumerate(PRESETS):
        for backend, precision in itertools.product(["fused", "cudnn", "unrolled"], PRECISIONS):
            is_quick = (backend, precision) == ("fused", PRECISIONS[number % len(PRECISIONS)])
            yield pytest.param(preset, backend, precision, marks=[quick] if is_quick else [])


@pytest.mark.parametrize(("preset", "backend", "precision"), list(cases()))
def test_every_preset_backend_and_precision_trains_in_a_graph(preset, backend, precision, tmp_path):
    _, _, replays = fit(tmp_path / "run", f"model={preset}", f"backend={backend}", f"trainer.precision={precision}")
    assert replays == 1


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_hybrid_with_a_pointer_trains_in_a_graph(precision, tmp_path):
    shape = ["model.layer=[recurrent,attention,gla]", "model.conv=3", "model.head=pointer"]
    assert fit(tmp_path / "run", *shape, f"trainer.precision={precision}")[2] == 1


@pytest.mark.parametrize("precision", PRECISIONS[:2])
def test_a_step_of_medium_takes_few_launches(precision, tmp_path, monkeypatch, capsys):
    found = {}
    for setting in "10":
        monkeypatch.setenv("WORDLM_PERSISTENT", setting)
        found[setting] = fit(tmp_path / setting, "model=medium", f"trainer.precision={precision}", steps=6)
    with capsys.disabled():
        print(
            f"\nmedium, {precision}: {found['1'][0]} launches a step with the persistent loop, {found['0'][0]} without"
        )
    assert found["1"][0] < 80 and (found["1"][1], found["0"][1]) == (4, 0)


def test_the_choice_of_loop_is_printed_cached_and_saved(text, tmp_path, capsys, monkeypatch):
    run = train(tmp_path / "a", text, GPU, "trainer.max_steps=2")
    (choice,) = (choice for choice in results(run)["time_loops"] if choice["batch"] == 4)
    assert choice["loop"] == min(choice["milliseconds"], key=choice["milliseconds"].get)
    assert f"Time loop for lstm at batch 4, width 16, tf32: {choice['loop']}" in capsys.readouterr().err
    monkeypatch.delattr(loop_choice, "_try_loops")
    assert choice in results(train(tmp_path / "b", text, GPU, "trainer.max_steps=2"))["time_loops"]

    (other,) = {"general", "persistent"} - {choice["loop"]}
    (run / "results.json").write_text(json.dumps(results(run) | {"time_loops": [choice | {"loop": other}]}))
    train(run, None, f"resume={run}", "trainer.max_steps=4")
    assert choice | {"loop": other} in results(run)["time_loops"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_check_before_a_run_replays_the_persistent_loop(precision, tmp_path, monkeypatch):
    class AtStart(Callback):
        def on_fit_start(self, *_):
            seen.append(counts() - before)

    monkeypatch.setenv("WORDLM_PERSISTENT", "1")
    seen, before = [], counts()
    fit(tmp_path / "run", "model=medium", f"trainer.precision={precision}", callbacks=[AtStart()])
    _, persistent_launches, replays = seen[0]
    assert persistent_launches >= 2 * 2 * 4 and replays == 4  # two steps of four launches, eager and replayed


def test_the_trial_suits_a_users_own_program():
    loop_choice.forget()
    hardware.set_tf32(False)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with torch.device("cuda"):
        layer = lm.rnn.LSTM(8, 8, backend="fused")
        checkpoint(lambda x: layer(x)[0], torch.zeros(3, 5, 8), use_reentrant=False).sum().backward()
    assert [choice["batch"] for choice in loop_choice.choices()] == [5]


def test_a_graphs_cublas_workspace_is_its_own():
    x = torch.zeros(8, 8, device="cuda")
    replay = cuda_graphs.captured(x.device, lambda: x @ x)
    own = [part for part in torch.cuda.memory_snapshot() if part["segment_pool_id"] == replay.__self__.pool()]
    assert max(part["total_size"] for part in own) >= 8 << 20


@quick
def test_a_graph_needs_no_workspace_from_torchs_handle(tmp_path, monkeypatch):
    def as_from_torch_2_15(lend=torch.cuda.current_blas_handle):
        handle = lend()
        ctypes.CDLL("libcuda.so.1").cublasSetWorkspace_v2(ctypes.c_void_p(handle), None, 0)
        return handle

    monkeypatch.setattr(torch.cuda, "current_blas_handle", as_from_torch_2_15)
    assert fit(tmp_path / "run", "model=small")[2] == 1


@quick
def test_attention_leaves_cudnns_kernel_out(monkeypatch):
    def noting(*arguments, attend=torch.nn.functional.scaled_dot_product_attention, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    allowed = []
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    layer = Attention(64).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        layer(torch.zeros(32, 2, 64, device="cuda"), layer.initial_state(2))
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@quick
def test_the_gradients_get_their_histograms(text, tmp_path, monkeypatch):
    tags = set()
    monkeypatch.setattr("lm.callbacks.histograms._log", lambda trainer, tag, *_: tags.add(tag))
    train(tmp_path / "run", text, GPU, "callbacks=detailed", "trainer.max_steps=3")
    assert {"gradients/rnn.weight_hh_l0", "weights/rnn.weight_hh_l0"} <= tags


def test_raising_the_accumulation_leaves_the_rate_to_the_schedule(tmp_path):
    class Rates(Callback):
        def on_train_end(self, trainer, module):
            rates.extend(step.lr for step in module.recent)

    rates = []
    callbacks = [GradientAccumulationScheduler({0: 2}), Rates()]
    fit(tmp_path / "run", "model=small", "model.vary_bptt=true", "model.loss=mean", callbacks=callbacks)
    assert rates == [1.0] * 4


def test_a_sweeps_memory_stays_flat(text, tmp_path):
    held = []
    freeze = gc.freeze

    def noting():
        held.append(torch.cuda.memory_allocated())
        freeze()

    words = [word for word in arguments(tmp_path, text, GPU, "trainer.max_steps=3") if "hydra.run" not in word]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "freeze", noting)
        train(None, None, "-m", *words, "seed=1,2,3,4", f"hydra.sweep.dir={tmp_path}/sweep")
    assert len(held) >= 4 and held[-3] == held[-2] == held[-1]


@pytest.mark.parametrize("backend", ["fused", "cudnn"])
def test_varying_windows_replay_graphs_that_share_their_memory(backend, tmp_path):
    class Memory(Callback):
        def on_train_batch_end(self, *_):
            held.append(torch.cuda.memory_allocated())

    held = []
    before = counts()
    fit(tmp_path / "run", "model=awd", f"backend={backend}", steps=30, callbacks=[Memory()])
    assert (counts() - before)[2] >= 30
    assert held[-1] - held[0] < 4 * results(tmp_path / "run")["parameters"] / 2


@quick
def test_a_run_resumes_and_its_model_serves_every_command(text, tmp_path, capsys):
    run = train(
        tmp_path / "run", text, GPU, "trainer.max_steps=5", "model.optimizer=adamw", "model.average=exponential"
    )
    train(run, None, f"resume={run}", "trainer.max_steps=30")
    assert results(run)["steps"] == 30
    lines = write_lines(tmp_path / "lines", ["the cat", "a dog sees"])
    pairs = write_lines(tmp_path / "pairs", ["good,bad", "the cat,cat the"])
    for backend in ("fused", "cudnn", "unrolled"):
        on_gpu = ["--device", "cuda", "--backend", backend]
        assert len(output(capsys, "score", run, lines, "--words", "--context", *on_gpu).splitlines()) == 7
        assert len(output(capsys, "score", run, lines, *on_gpu).splitlines()) == 2
        assert "overall" in output(capsys, "pairs", run, pairs, *on_gpu)
        assert output(capsys, "generate", run, "--words", 3, "--prompt", "the", *on_gpu).startswith("the")
        assert "[cache+dynamic+ngram" in output(
            capsys, "evaluate", run, "--cache", "--dynamic", "--ngram", "--combine", *on_gpu
        )
        model = lm.load(run, backend, "cuda")
        log_probs, _ = model.step([2, 3], model.start(3)[1][[0, 2]])
        assert log_probs.is_cuda and log_probs.shape == (2, 19)


def test_what_would_notice_a_graph_turns_it_off_with_a_line(tmp_path, capsys):
    class Watcher(Callback):
        calls = 0

        def on_after_backward(self, trainer, module):
            self.calls += all(weight.grad is not None for weight in module.parameters() if weight.requires_grad)

    watcher = Watcher()
    assert fit(tmp_path / "a", "model=small", callbacks=[watcher])[2] == 0 and watcher.calls == 4
    assert "without a CUDA graph, which is slower, because Watcher has on_after_backward" in capsys.readouterr().out
    assert fit(tmp_path / "b", "model=small", "+trainer.detect_anomaly=true")[2] == 0
    assert "because anomaly detection is on" in capsys.readouterr().out


@pytest.mark.parametrize("option", ["trainer.accumulate_grad_batches=2", "model.optimizer=torch.optim.RMSprop"])
def test_the_passes_are_still_a_graph_where_the_update_cannot_be(option, tmp_path):
    assert fit(tmp_path / "run", "model=small", option)[2] == 1


@pytest.mark.filterwarnings("error:The AccumulateGrad")
@quick
def test_ddp_replays_a_graph(text, monkeypatch):
    monkeypatch.setattr(torch.nn.parallel.distributed, "_verify_param_shape_across_processes", lambda *_: None)
    config = lm.compose(*arguments("unused", text, GPU))
    counter = Steps()
    strategy = DDPStrategy(process_group_backend="gloo", find_unused_parameters=False)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(accelerator="cuda", devices=1, strategy=strategy, max_steps=1, callbacks=[counter], **options)
    before = counts()
    try:
        trainer.fit(LanguageModelModule(config), TextDataModule(config))
    finally:
        torch.distributed.destroy_process_group()
    assert (counts() - before)[2] >= 1


def test_a_failed_capture_names_the_cure(tmp_path, monkeypatch):
    monkeypatch.setattr("lm.training.objective.mean_square", lambda x: x.sum() * x.sum().item())
    with pytest.raises(lm.rnn.BackendError, match=r"cannot be captured .*; use cuda_graph=false"):
        fit(tmp_path / "run", "model=small", "model.activation_penalty=1")


def test_cudnn_runs_in_the_precision_asked_for():
    layer = lm.rnn.LSTM(8, 8, backend="cudnn").cuda()
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cuda", dtype):
            assert layer(torch.zeros(3, 2, 8, device="cuda"))[0].dtype == dtype


@quick
@pytest.mark.parametrize("text", [["data.context=line", "model=pointer"], ["data=recall", "data.lines=2000"]])
def test_lines_and_answers_train_in_graphs(text, tmp_path):
    before = counts()
    fit(tmp_path / "run", *text, "model.activation_penalty=1", steps=40)
    assert (counts() - before)[2] > 0

import pytest
from pytorch_lightning import Callback

import lm
from tests.support import arguments, curve


class Clock(Callback):
    """Training runs at 100 words a second after three slow steps, and a window of validation takes an hour."""

    def __init__(self):
        self.seconds = 0.0

    def perf_counter(self):
        return self.seconds

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        words_per_sec = 10 if module.progress.step < 3 else 100
        self.seconds += batch.targets.numel() / words_per_sec

    def on_validation_batch_start(self, *_):
        self.seconds += 3600


@pytest.mark.parametrize("windows", [1, 2])
@pytest.mark.usefixtures("logged")
def test_speed_leaves_out_warm_up_and_validation(windows, text, tmp_path, monkeypatch):
    clock = Clock()
    monkeypatch.setattr("lm.callbacks.throughput.time", clock)
    overrides = [f"trainer.accumulate_grad_batches={windows}", "trainer.val_check_interval=10"]
    found = lm.fit(*arguments(tmp_path, text, *overrides), callbacks=[clock])

    assert found["words_per_sec"] == pytest.approx(100)
    rates = [10] * 3 + [100] * (found["steps"] - 3)
    assert [rate for _, rate in curve(tmp_path, "throughput/words_per_sec")] == pytest.approx(rates)
    weights = 2 * 4 * 16 * (16 + 16) + 16 * found["vocab_size"]  # two layers of four gates, and the head
    assert curve(tmp_path, "throughput/gflops")[-1][1] == pytest.approx(100 * 6 * weights / 1e9)

"""The LightningModule: one training step, validation, and what a checkpoint needs to resume exactly."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor

from lm.data.batches import EVALUATION_TOKENS, Streams, Window, window_edges
from lm.data.corpus import Corpus
from lm.launch.trainer_options import TrainerOptions, portion
from lm.model import LanguageModel, State
from lm.model.perplexity import perplexity, read_window
from lm.rnn.masks import Masks
from lm.runs.checkpoints import FORMAT_VERSION
from lm.training.config import Config
from lm.training.graph import GraphedPasses
from lm.training.guard import Step, check_finite
from lm.training.objective import Objective
from lm.training.optimizer import Optimizer
from lm.training.schedule import Progress, learning_rate

VALIDATION_STREAMS = 20


class _Loader:
    """Has no position of its own: each pass asks the module where the run stands."""

    def __init__(self, windows: Callable[[], Iterator[Window]]) -> None:
        self._windows = windows

    def __iter__(self) -> Iterator[Window]:
        return self._windows()


class Training(LightningModule):
    """Callbacks read `progress`, `recent`, `recent_losses`, `log_due` and `valid_ppl`, and add to `results`."""

    def __init__(
        self, config: Config, options: TrainerOptions, corpus: Corpus, model: LanguageModel, started: float
    ) -> None:
        super().__init__()
        self.automatic_optimization = False  # so that the backward pass can be part of a CUDA graph
        self.config, self.recipe, self.options, self.corpus, self.model = config, config.model, options, corpus, model
        self.objective = Objective(self.recipe, corpus.counts)
        self.optimizer = Optimizer([p for p in model.parameters() if p.requires_grad], self.recipe, model.fused)
        self.layers = [model.layer_of(name) for name, p in model.named_parameters() if p.requires_grad]
        self.epochs = options.max_epochs if options.max_epochs and options.max_epochs > 0 else self.recipe.epochs
        self.progress = Progress()
        self.results: dict[str, Any] = {}
        self.recent: list[Step] = []  # the steps since the last log point
        self.recent_losses: list[float] = []  # their losses over all processes, filled by `settle`
        self.log_due = False
        self.valid_ppl: float | None = None  # of the current weights
        self._epoch_loss, self._epoch_tokens = 0.0, 0
        self._state: State = []
        self._saved: dict[str, Any] = {}
        self._graph: GraphedPasses | None = None
        self._started = started
        self._mixed = options.precision_name != "32-true"

    def __setattr__(self, name: str, value: Any) -> None:
        # Lightning notes the current hook on the module some 25 times a step, and nn.Module's setter is slow.
        setter = object.__setattr__ if name == "_current_fx_name" else LightningModule.__setattr__
        setter(self, name, value)

    @property
    def seconds(self) -> float:
        """Wall time of the run, earlier processes included."""
        return self.progress.seconds + time.monotonic() - self._started

    @property
    def train_ppl(self) -> float | None:
        """Over the current epoch, or the last one if the next has not begun."""
        return perplexity(self._epoch_loss, self._epoch_tokens) if self._epoch_tokens else self.progress.train_ppl

    @property
    def epoch_finished(self) -> bool:
        return self.progress.window >= self.windows

    def record(self, metrics: dict[str, float]) -> None:
        """Logs at the current step, without `self.log`'s 0.3 ms for each value."""
        for logger in self.trainer.loggers:
            logger.log_metrics(metrics, self.progress.step)

    def total(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        return self.trainer.strategy.reduce(values, reduce_op="sum") if self.trainer.world_size > 1 else values

    # Data

    def setup(self, stage: str) -> None:
        part = self.trainer.global_rank, self.trainer.world_size
        device = self.trainer.strategy.root_device
        self.model.use_masks(Masks(*part))
        # DDP and CUDA graphs need gradients of a fixed shape.
        self.model.sparse_gradients = self.model.fused and device.type == "cpu" and self.trainer.world_size == 1
        # Lightning's way to the backward pass visits every callback twice, which a small step feels.
        hooks = itertools.product(("on_before_backward", "on_after_backward"), self.trainer.callbacks)  # type: ignore[attr-defined]
        hooked = any(getattr(type(callback), name) is not getattr(Callback, name) for name, callback in hooks)
        self._backward_is_watched = hooked or self.trainer.world_size > 1 or self.options.precision_name == "16-mixed"
        self._train = Streams(self.corpus.ids["train"], self.recipe.batch_size, *part)
        valid = self.corpus.ids["valid"]
        self._valid = Streams(valid, max(1, min(VALIDATION_STREAMS, len(valid) // 500)), *part, every_token=True)
        self._train.keep_on(device)
        self._valid.keep_on(device)
        self._plan_epoch()

    def _plan_epoch(self) -> None:
        recipe, seed = self.recipe, self.config.seed % 2**64
        edges = window_edges(self._train.steps, recipe.bptt, recipe.vary_bptt, seed, self.progress.epoch)
        self.windows = portion(self.options.limit_train_batches, len(edges) - 1)
        self._edges = edges[: self.windows + 1]

    def train_dataloader(self) -> _Loader:
        def windows() -> Iterator[Window]:
            return itertools.starmap(self._train.window, itertools.pairwise(self._edges[self.progress.window :]))

        return _Loader(windows)

    def val_dataloader(self) -> list[int]:
        return [0]  # one pass on every process, even one that has no streams to read

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # windows are cut on their device

    # Training

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer

    def training_step(self, window: Window, batch_idx: int) -> None:
        recipe, progress, optimizer = self.recipe, self.progress, self.optimizer
        if self.log_due:
            self.recent, self.recent_losses, self.log_due = [], [], False
        if progress.window == 0:
            self._state = self.model.initial_state(self._train.width)
        steps = len(window.inputs)
        lr = learning_rate(recipe, progress, self.windows, self.epochs)
        optimizer.param_groups[0]["lr"] = lr * steps / recipe.bptt if recipe.vary_bptt and recipe.loss == "mean" else lr
        optimizer.averaging = recipe.average == "exponential" or progress.triggered
        optimizer.norms = None

        loss = self._differentiate(window)
        with self._without_autocast():
            self.optimizers().step()  # type: ignore[union-attr]
        for weight in optimizer.weights:
            weight.grad = None

        progress.step, progress.window, self.valid_ppl = progress.step + 1, progress.window + 1, None
        self.recent.append(Step(progress.step, loss, steps * recipe.batch_size, lr, optimizer.norms))
        if self.device.type == "cpu":
            self.settle()

    def _differentiate(self, window: Window) -> Tensor:
        if self._graph is None and self._can_capture() and len(window.inputs) == self.recipe.bptt:
            self._graph = GraphedPasses(self.model, self.objective, window, self._state)
        if self._graph is not None and self._graph.fits(window):
            loss, self._state = self._graph(window, self._state)
            return loss
        objective, loss, self._state = self.objective(self.model, window, self._state)
        with self._without_autocast():
            self.manual_backward(objective) if self._backward_is_watched else objective.backward()
        return loss

    def _without_autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, enabled=False) if self._mixed else nullcontext()

    def _can_capture(self) -> bool:
        alone_on_a_gpu = self.device.type == "cuda" and self.trainer.world_size == 1
        return self.config.cuda_graph and alone_on_a_gpu and self.options.precision_name != "16-mixed"

    def settle(self) -> None:
        """Reads the losses of the steps taken since the last call, which makes a GPU wait."""
        if not (steps := self.recent[len(self.recent_losses) :]):
            return
        if (ranks := self.trainer.world_size) > 1:
            losses = (self.total(torch.stack([step.loss for step in steps])) / ranks).tolist()
        else:
            losses = [step.loss.item() for step in steps]
        check_finite(steps, losses, self.optimizer.weights, self.layers)
        self.recent_losses += losses
        for step, loss in zip(steps, losses, strict=True):
            self._epoch_loss, self._epoch_tokens = (
                self._epoch_loss + loss * step.tokens,
                self._epoch_tokens + step.tokens,
            )

    def finish_epoch(self) -> None:
        self.progress.train_ppl, self._epoch_loss, self._epoch_tokens = self.train_ppl, 0.0, 0
        scheduled = (self.progress.epoch + 1) % (self.options.check_val_every_n_epoch or 1) == 0
        self.progress.finish_epoch(self.recipe, self.valid_ppl if scheduled else None)
        self._plan_epoch()

    # Validation: on the averaged weights if there are any, from a state of its own

    def on_validation_start(self) -> None:
        self.optimizer.swap_average()

    def validation_step(self, batch: int, batch_idx: int) -> None:
        steps = max(1, EVALUATION_TOKENS // VALIDATION_STREAMS)
        count = portion(self.options.limit_val_batches, math.ceil(self._valid.steps / steps))
        sums, state = torch.zeros(2, dtype=torch.float64, device=self.device), None
        for window in itertools.islice(self._valid.windows(steps), count):
            losses, _, state = read_window(self.model, window, state)
            sums[0] += losses.sum(dtype=torch.float64)
            sums[1] += len(losses)
        loss, tokens = self.total(sums).tolist()
        if not self.trainer.sanity_checking:
            self.valid_ppl, self.results["valid_tokens"] = perplexity(loss, tokens), int(tokens)
            self.progress.curve.append(
                {"step": self.progress.step, "seconds": self.seconds, "valid_ppl": self.valid_ppl}
            )
            self.log("perplexity/valid", self.valid_ppl, logger=False, batch_size=1)  # for Lightning's own callbacks

    def on_validation_end(self) -> None:
        self.optimizer.swap_average()

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]  # `progress` replaces Lightning's count of batches
        state = self._state
        if self.trainer.world_size > 1:  # [ranks, layers, batch, width] -> [layers, whole batch, width]
            state = [self.trainer.strategy.all_gather(part).transpose(0, 1).flatten(1, 2) for part in state]
        checkpoint["epoch"] = self.progress.epoch
        checkpoint["wordlm"] = {
            "format_version": FORMAT_VERSION,
            "progress": dataclasses.asdict(self.progress) | {"seconds": self.seconds},
            "epoch_sums": [self._epoch_loss, self._epoch_tokens],
            "valid_ppl": self.valid_ppl,
            "results": self.results,
            "state": [part.to("cpu", copy=True) for part in state],
            "cpu_random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = self._saved = checkpoint["wordlm"]
        self.progress, self.valid_ppl, self.results = (
            Progress(**saved["progress"]),
            saved["valid_ppl"],
            saved["results"],
        )
        self._epoch_loss, self._epoch_tokens = saved["epoch_sums"]
        self.trainer.fit_loop.epoch_progress.current.processed = self.progress.epoch  # type: ignore[attr-defined]
        self._plan_epoch()

    def on_train_start(self) -> None:
        if not self._saved:
            return
        rank, ranks = self.trainer.global_rank, self.trainer.world_size
        self._state = [part.chunk(ranks, dim=1)[rank].to(self.device) for part in self._saved["state"]]
        torch.set_rng_state(self._saved["cpu_random"])
        if self.device.type == "cuda" and self._saved["cuda_random"] is not None:
            torch.cuda.set_rng_state(self._saved["cuda_random"], self.device)

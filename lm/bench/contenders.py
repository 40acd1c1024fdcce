"""The trainers that `bench train` times. Each runs in a process of its own and waits for its turn.

Separate processes give each its own peak memory, and let wordlm's side be the real `train.py`.
"""

import contextlib
import dataclasses
import functools
import gc
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from tqdm import tqdm

from lm.bench import timing
from lm.bench.plain import PlainTrainer
from lm.data.batches import Streams, Window
from lm.data.corpus import load_corpus
from lm.launch.run import train
from lm.launch.settling import config_for
from lm.system import hardware, memory
from lm.system.errors import explain
from lm.training import Config, LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback
from lm.training.initialisation import initial_model
from lm.training.objective import Objective
from lm.training.optim.fused import Optimizer
from lm.training.optim.updates import Updates

PLAIN = {"plain": "eager", "plain-compiled": "compiled", "plain-captured": "captured"}
BARE = "fused-bare"  # the fused step in a bare loop: no Lightning, no callbacks, no graph
LINES = "fused-lines"  # the fused backend with data.context=line; it runs only when asked for by name
_WARMUP_STEPS = 3
_ENDLESS_EPOCHS = 10**6  # a limit of -1 is refused for a schedule that ends


@dataclass
class Turns:
    """Paces a trainer, which calls `step_done` after each step.

    The trainer runs for as many seconds as `connection` sends, and then its speed and peak memory are sent back.
    """

    connection: Connection
    device: torch.device
    extra: Callable[[], dict[str, str]] = dict
    _steps: int = -_WARMUP_STEPS
    _words: int = 0
    _start: float = 0.0
    _seconds: float = 0.0

    def step_done(self, words: int) -> None:
        self._steps += 1
        self._words += words
        is_warming_up = self._steps < 0
        is_within_turn = self._steps > 0 and time.perf_counter() - self._start < self._seconds
        if is_warming_up or is_within_turn:
            return
        hardware.synchronize(self.device)
        rate = self._words / (time.perf_counter() - self._start)
        peak = torch.cuda.max_memory_allocated() / 2**20 if self.device.type == "cuda" else memory.peak_mib()
        self.connection.send({"words_per_sec": rate, "peak_mib": peak, **self.extra()})
        self._seconds = self.connection.recv()
        self._words = 0
        self._start = time.perf_counter()


class TakeTurns(BuiltInCallback):
    def __init__(self, step_done: Callable[[int], None]) -> None:
        self._step_done = step_done

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if not module.is_within_step:
            self._step_done(module.recent[-1].tokens)


def serve(name: str, overrides: list[str], device: torch.device, folder: Path, connection: Connection) -> None:
    """Runs a contender until its process is killed. If it fails, sends a message that says why."""
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process would leak
    with open(os.devnull, "w") as sys.stderr, contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        try:
            _serve(name, overrides, Turns(connection, device), folder)
        except Exception as error:
            connection.send(explain(error) or repr(error).splitlines()[0][:300])


def _backend_of(name: str) -> str:
    if name in PLAIN:
        return "unrolled"  # any backend will do: the plain trainer has its own model
    if name in (BARE, LINES):
        return "fused"
    return name


def _serve(name: str, overrides: list[str], turns: Turns, folder: Path) -> None:
    if name == LINES:
        overrides = [*overrides, "data.context=line"]
    config = config_for([*overrides, f"backend={_backend_of(name)}", f"trainer.accelerator={turns.device.type}"])
    if name in PLAIN or name == BARE:
        _serve_loop(name, config, turns)
        return
    endless = dataclasses.replace(
        config.trainer, max_epochs=_ENDLESS_EPOCHS, limit_val_batches=0, enable_checkpointing=False
    )
    train(dataclasses.replace(config, trainer=endless), folder, callbacks=[TakeTurns(turns.step_done)])


def _serve_loop(name: str, config: Config, turns: Turns) -> None:
    recipe = config.model
    corpus = load_corpus(config.data)
    precision = config.trainer.precision_name
    hardware.set_tf32(config.tf32)
    streams = Streams(corpus.ids["train"], recipe.batch_size)
    streams.keep_on(turns.device)
    if name == BARE:
        gc.freeze()  # as a real training run does
        step = _bare_step(config, corpus.counts, turns.device, precision)
    else:
        trainer = PlainTrainer(recipe, corpus.counts, turns.device, precision, PLAIN[name])
        turns.extra = lambda: {"rnn_dtype": str(trainer.rnn_dtype)}
        step = functools.partial(_plain_step, trainer)
    for first in itertools.cycle(range(0, streams.steps - recipe.bptt, recipe.bptt)):
        step(streams.window(first, first + recipe.bptt))
        turns.step_done(recipe.bptt * recipe.batch_size)


def _plain_step(trainer: PlainTrainer, window: Window) -> None:
    trainer.step(torch.cat([window.inputs[:1], window.targets]))


def _bare_step(config: Config, counts: np.ndarray, device: torch.device, precision: str) -> Callable[[Window], None]:
    model = initial_model(config.model, counts, "fused").to(device)
    objective = Objective(config.model, counts).to(device)
    weights: list[torch.Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
    updates = Updates(config.model)
    optimizer = updates.recipes_optimizer(weights, fused=True)
    if isinstance(optimizer, Optimizer):
        optimizer.averaging = config.model.average == "exponential"
        model.sparse_gradients = device.type == "cpu"
    state = model.initial_state(config.model.batch_size)

    def step(window: Window) -> None:
        with timing.autocast(device, precision):
            value, _, state[:] = objective(model, window, state)
        value.backward()
        updates.clip_and_decay(optimizer)
        optimizer.step()
        for weight in weights:
            weight.grad = None

    return step

"""The trainers that `bench train` times. Each runs in a process of its own and waits for its turn.

Separate processes give each its own peak memory, and let wordlm's side be the real `train.py`.
"""

import contextlib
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

import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from pytorch_lightning import Callback
from tqdm import tqdm

from lm.bench import timing
from lm.bench.plain import PlainTrainer
from lm.data.batches import Streams, Window
from lm.data.corpus import load_corpus
from lm.launch import arguments
from lm.launch.run import train
from lm.system import hardware, memory, schema
from lm.system.errors import explain
from lm.training.config import Config
from lm.training.objective import Objective, initial_model
from lm.training.optimizer import Optimizer

PLAIN = {"plain": "eager", "plain-compiled": "compiled", "plain-captured": "captured"}
BARE = "fused-bare"  # the fused step in a bare loop: no Lightning, no callbacks, no graph
_WARMUP_STEPS = 3


def settings_for(overrides: list[str]) -> dict[str, Any]:
    with initialize_config_dir(str(arguments.conf_folder()), version_base="1.3"):
        settings: Any = OmegaConf.to_container(compose("config", arguments.prepare(overrides).overrides), resolve=True)
    return dict(settings)


@dataclass
class Turns:
    """Is told of each step's end. Trains for as many seconds as it is sent, then replies."""

    connection: Connection
    device: torch.device
    extra: Callable[[], dict[str, str]] = dict
    _steps: int = -_WARMUP_STEPS
    _words: int = 0
    _start: float = 0.0
    _seconds: float = 0.0

    def step_done(self, words: int) -> None:
        self._steps, self._words = self._steps + 1, self._words + words
        if self._steps < 0 or (self._steps and time.perf_counter() - self._start < self._seconds):
            return
        hardware.synchronize(self.device)
        rate = self._words / (time.perf_counter() - self._start)
        peak = torch.cuda.max_memory_allocated() / 2**20 if self.device.type == "cuda" else memory.peak_mib()
        self.connection.send({"words_per_sec": rate, "peak_mib": peak, **self.extra()})
        self._seconds = self.connection.recv()
        self._words, self._start = 0, time.perf_counter()


class TakeTurns(Callback):
    def __init__(self, step_done: Callable[[int], None]) -> None:
        self._step_done = step_done

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        self._step_done(module.recent[-1].tokens)


def serve(name: str, overrides: list[str], device: torch.device, folder: Path, connection: Connection) -> None:
    """Runs until it is killed, or sends a message that says why it cannot."""
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process would leak
    with open(os.devnull, "w") as sys.stderr, contextlib.suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        try:
            _serve(name, overrides, Turns(connection, device), folder)
        except Exception as error:
            connection.send(explain(error) or repr(error).splitlines()[0][:300])


def _serve(name: str, overrides: list[str], turns: Turns, folder: Path) -> None:
    backend = "unrolled" if name in PLAIN else "fused" if name == BARE else name
    settings = settings_for([*overrides, f"backend={backend}", f"trainer.accelerator={turns.device.type}"])
    if name not in PLAIN and name != BARE:
        settings["trainer"] |= {"max_epochs": -1, "limit_val_batches": 0, "enable_checkpointing": False}
        train(settings, folder, callbacks=[TakeTurns(turns.step_done)])
        return

    config = schema.parse(Config, settings)
    recipe, corpus, precision = config.model, load_corpus(config.data), config.trainer["precision"]
    hardware.set_tf32(config.tf32)
    streams = Streams(corpus.ids["train"], recipe.batch_size)
    streams.keep_on(turns.device)
    if name == BARE:
        gc.freeze()  # as a run does
        step = _bare_step(config, corpus.counts, turns.device, precision)
    else:
        trainer = PlainTrainer(recipe, len(corpus.vocabulary), turns.device, precision, PLAIN[name])
        turns.extra = lambda: {"rnn_dtype": str(trainer.rnn_dtype)}
        step = functools.partial(_plain_step, trainer)
    for first in itertools.cycle(range(0, streams.steps - recipe.bptt, recipe.bptt)):
        step(streams.window(first, first + recipe.bptt))
        turns.step_done(recipe.bptt * recipe.batch_size)


def _plain_step(trainer: PlainTrainer, window: Window) -> None:
    trainer.step(torch.cat([window.inputs[:1], window.targets]))


def _bare_step(config: Config, counts: Any, device: torch.device, precision: str) -> Callable[[Window], None]:
    model = initial_model(config.model, counts, "fused").to(device)
    model.sparse_gradients = device.type == "cpu"
    objective = Objective(config.model, counts).to(device)
    optimizer = Optimizer([p for p in model.parameters() if p.requires_grad], config.model, fused=True)
    optimizer.averaging = config.model.average == "exponential"
    state = model.initial_state(config.model.batch_size)

    def step(window: Window) -> None:
        with timing.autocast(device, precision):
            value, _, state[:] = objective(model, window, state)
        value.backward()
        optimizer.step()
        for weight in optimizer.weights:
            weight.grad = None

    return step

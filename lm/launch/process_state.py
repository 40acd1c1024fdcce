"""What a run changes in its process, and puts back afterwards."""

import functools
import gc
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pytorch_lightning.utilities import rank_zero_only

from lm.cluster.processes import started_by_slurm
from lm.kernels import buffers
from lm.rnn.backends import loop_choice
from lm.system import hardware
from lm.system.environment import environment_with
from lm.training.trainer_options import TrainerOptions

# Most list the hardware, give tips and report each stage. The profilers' logger, with its reports, is left alone.
_LOGGER_LEVELS = {
    "wordlm": logging.WARNING,  # the first process makes it speak again when it opens the run's log
    "tensorboard": logging.ERROR,  # on reading a resumed run's curves, it warns of the purge that was asked for
    "pytorch_lightning.utilities.rank_zero": logging.WARNING,
    "pytorch_lightning.accelerators.cuda": logging.WARNING,
    "lightning_fabric.utilities.rank_zero": logging.WARNING,
    "lightning_fabric.utilities.distributed": logging.WARNING,
}
_MUTED_WARNINGS = (
    r".*LeafSpec",  # this and the next are Lightning's own uses of what torch deprecates
    r"torch\.distributed\.nn\.functional\.all_gather is deprecated",
    r"GPU available but not used",  # the user has asked for the CPU
    r"The number of training batches .* is smaller than the logging interval",  # steps count across epochs
    r"The `srun` command is available",  # the launcher decides how processes start
    r"`broadcast_buffers` is deprecated",  # older versions of torch have only this name
    r".*find_unused_parameters=True was specified",  # a user's part may have some
    r"Be aware that when using `ckpt_path`, callbacks",  # a resumed run may drop a callback
)


@contextmanager
def borrowed_process(threads: int | None, options: TrainerOptions) -> Iterator[None]:
    if torch.cuda.is_initialized():
        gc.collect()  # or this run's `gc.freeze` would keep the last one's tensors for good
    loop_choice.forget()
    with ExitStack() as stack:
        stack.enter_context(environment_with())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(_quiet_libraries())
        for hook in ("excepthook", "exit"):  # wandb sets its own
            stack.callback(setattr, sys, hook, getattr(sys, hook))
        stack.callback(buffers.release)
        stack.callback(gc.unfreeze)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_num_threads(threads or _own_share_of_cores(options))
        if options.world_size == 1:  # Lightning would take srun's other tasks for this run's, and mute their loggers
            guard: Any = rank_zero_only
            stack.callback(setattr, guard, "rank", guard.rank)
            guard.rank = 0
        yield


def _own_share_of_cores(options: TrainerOptions) -> int:
    cores = hardware.thread_count()
    if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun has divided them already
        return cores
    if started_by_slurm() and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    return max(1, cores // options.processes)


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    with ExitStack() as stack:
        for name, level in _LOGGER_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        stack.callback(setattr, threading, "excepthook", threading.excepthook)
        threading.excepthook = functools.partial(_unless_tensorboards, threading.excepthook)
        stack.enter_context(warnings.catch_warnings())
        for message in _MUTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


def _unless_tensorboards(
    report: Callable[[threading.ExceptHookArgs], object], failure: threading.ExceptHookArgs
) -> None:
    """Reports a thread's failure. TensorBoard's writer raises its own again at the next write, which gets one line."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        report(failure)

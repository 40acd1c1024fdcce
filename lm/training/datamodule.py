"""The DataModule: a corpus as windows for training, validation and the test."""

import torch
from pytorch_lightning import LightningDataModule

from lm.data.batches import Streams, Window, stream_offsets, window_edges
from lm.data.corpus import Corpus, load_corpus
from lm.system.errors import UserError
from lm.training import loop_state
from lm.training.config import BatchSettings, Config
from lm.training.initialisation import training_corpus
from lm.training.loaders import TrainingWindows, UnbrokenWindows, ValidationWindows
from lm.training.trainer_options import portion


class TextDataModule(LightningDataModule):
    """Serves the text of `config.data` in the batches of `config.model`. A batch is a `Window`."""

    def __init__(self, config: Config, corpus: Corpus | None = None) -> None:
        super().__init__()
        self.config = config
        self.corpus = training_corpus(config) if corpus is None else corpus
        self._streams: Streams | None = None

    def setup(self, stage: str) -> None:
        self._streams = None
        if self.trainer is None:
            return
        # A model that has learnt from another text must see this one in its own ids.
        learnt = getattr(self.trainer.lightning_module, "corpus", self.corpus)
        if not learnt.vocabulary.is_same(self.corpus.vocabulary):
            self.corpus = load_corpus(self.config.data, learnt.vocabulary)
        if stage == "fit":
            check_batches(self.config.model, self.corpus, self.trainer.world_size)
            if self.config.model.vary_bptt or self.config.model.rotate:  # each epoch has its own windows
                self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def train_dataloader(self) -> TrainingWindows:
        epoch = 0 if self.trainer is None else self.trainer.current_epoch
        if self._streams is None or self.config.model.rotate:
            self._streams = self._training_streams(epoch)
        return TrainingWindows(self._streams, self.epoch_edges(epoch))

    def _training_streams(self, epoch: int) -> Streams:
        ids = self.corpus.ids["train"]
        count = self.config.model.batch_size
        offsets = None
        if self.config.model.rotate:
            steps = len(ids) // count
            offsets = stream_offsets(steps, count, self.config.generator_seed, epoch * self._steps_of_an_epoch(steps))
        streams = Streams(ids, count, *self._place(), offsets=offsets)
        streams.keep_on(self._device())
        return streams

    def _steps_of_an_epoch(self, steps: int) -> int:
        """Returns how many of a stream's `steps` are left by `limit_train_batches`."""
        limit = 1.0 if self.trainer is None else self.trainer.limit_train_batches
        if isinstance(limit, int):
            return min(steps, limit * self.config.model.bptt)
        return int(limit * steps)

    def val_dataloader(self) -> ValidationWindows:
        windows = ValidationWindows(self.corpus.ids["valid"], *self._place())
        windows.streams.keep_on(self._device())
        return windows

    def test_dataloader(self) -> UnbrokenWindows:
        return UnbrokenWindows(self.corpus.ids["test"])

    def transfer_batch_to_device(self, batch: Window, device: torch.device, dataloader_idx: int) -> Window:
        if self.trainer is not None and self.trainer.training:
            loop_state.align_logging_step(self.trainer)  # the last hook before callbacks see the batch
        return Window(batch.inputs.to(device), batch.targets.to(device), batch.padded)

    def epoch_edges(self, epoch: int) -> list[int]:
        """Returns where each of an epoch's windows begins, and then where the last one ends."""
        batches = self.config.model
        steps = len(self.corpus.ids["train"]) // batches.batch_size
        return window_edges(steps, batches.bptt, batches.vary_bptt, self.config.generator_seed, epoch)

    def tokens_before(self, epoch: int, window: int) -> int:
        """Returns how many tokens a run has trained on when it reaches that window of that epoch."""
        limit = 1.0 if self.trainer is None else self.trainer.limit_train_batches
        steps = self.epoch_edges(epoch)[window]
        for earlier in range(epoch):
            edges = self.epoch_edges(earlier)
            steps += edges[portion(limit, len(edges) - 1)]
        return steps * self.config.model.batch_size

    def _place(self) -> tuple[int, int]:
        """Returns this process's rank, and the number of processes."""
        if self.trainer is None:
            return 0, 1
        return self.trainer.global_rank, self.trainer.world_size

    def _device(self) -> torch.device:
        if self.trainer is None:
            return torch.device("cpu")
        return self.trainer.strategy.root_device


def check_batches(batches: BatchSettings, corpus: Corpus, processes: int) -> None:
    if batches.batch_size % processes:
        raise UserError(
            f"model.batch_size={batches.batch_size} does not divide among {processes} processes; "
            f"use a multiple of {processes}"
        )
    sizes = {split: len(ids) for split, ids in corpus.ids.items()}
    needed = batches.batch_size * batches.bptt
    if sizes["train"] < needed or not all(sizes.values()):
        found = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
        raise UserError(
            f"too little text ({found} tokens): training needs at least {needed:,} tokens "
            "(model.batch_size x model.bptt) and the other splits 1; add text, or lower those"
        )

"""The DataModule: a corpus as windows for training, validation and the test."""

import torch
from pytorch_lightning import LightningDataModule

from lm.data.batches import Window
from lm.data.corpus import Corpus, load_corpus
from lm.data.lines import LineWindows
from lm.training import loop_state
from lm.training.config import Config
from lm.training.epochs import check_batches, epochs_of
from lm.training.first_text import training_corpus
from lm.training.loaders import TrainingWindows, UnbrokenWindows, ValidationWindows, validation_windows
from lm.training.trainer_options import portion


class TextDataModule(LightningDataModule):
    """Serves the text of `config.data` in the batches of `config.model`. A batch is a `Window`."""

    def __init__(self, config: Config, corpus: Corpus | None = None) -> None:
        super().__init__()
        self.config = config
        self.corpus = training_corpus(config) if corpus is None else corpus
        self.epochs = epochs_of(config, self.corpus)

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            return
        # A model that has learnt from another text must see this one in its own ids.
        learnt = getattr(self.trainer.lightning_module, "corpus", self.corpus)
        if not learnt.vocabulary.is_same(self.corpus.vocabulary):
            self.corpus = load_corpus(self.config.data, learnt.vocabulary)
        if stage == "fit":
            check_batches(self.config, self.corpus, self.trainer.world_size)
            self.epochs = epochs_of(self.config, self.corpus)
            if self.epochs.differ:
                self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def train_dataloader(self) -> TrainingWindows:
        epoch = 0 if self.trainer is None else self.trainer.current_epoch
        return self.epochs.windows(epoch, self._place(), self._device(), self._limit())

    def val_dataloader(self) -> ValidationWindows | LineWindows:
        windows = validation_windows(self.corpus.text("valid"), self.config.data.by_line, *self._place())
        if isinstance(windows, ValidationWindows):
            windows.streams.keep_on(self._device())
        return windows

    def test_dataloader(self) -> UnbrokenWindows | LineWindows:
        text = self.corpus.text("test")
        return LineWindows(text) if self.config.data.by_line else UnbrokenWindows(text.ids)

    def predict_dataloader(self) -> UnbrokenWindows | LineWindows:
        text = self.corpus.text("test")
        return LineWindows(text, in_order=True) if self.config.data.by_line else UnbrokenWindows(text.ids)

    def transfer_batch_to_device(self, batch: Window, device: torch.device, dataloader_idx: int) -> Window:
        if self.trainer is not None and self.trainer.training:
            loop_state.align_logging_step(self.trainer)  # the last hook before callbacks see the batch
        return batch.to(device)

    def tokens_before(self, epoch: int, window: int) -> int:
        """Returns how many tokens a run has trained on when it reaches that window of that epoch."""
        tokens = self.epochs.tokens_in(epoch, window)
        for earlier in range(epoch):
            tokens += self.epochs.tokens_in(earlier, portion(self._limit(), self.epochs.count(earlier)))
        return tokens

    def _limit(self) -> int | float:
        return 1.0 if self.trainer is None else self.trainer.limit_train_batches

    def _place(self) -> tuple[int, int]:
        """Returns this process's rank, and the number of processes."""
        if self.trainer is None:
            return 0, 1
        return self.trainer.global_rank, self.trainer.world_size

    def _device(self) -> torch.device:
        if self.trainer is None:
            return torch.device("cpu")
        return self.trainer.strategy.root_device

"""The LightningModule, the DataModule, optimizers and schedules. They know no command line or run folder."""

from lm.training.config import Config
from lm.training.datamodule import TextDataModule
from lm.training.module import LanguageModelModule

__all__ = ["Config", "LanguageModelModule", "TextDataModule"]

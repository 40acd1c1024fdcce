"""Writes the most frequent words' embeddings for TensorBoard's projector."""

from pytorch_lightning import Trainer

from lm.callbacks import board
from lm.system.fields import Count
from lm.system.validation import convert
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback


class Projector(BuiltInCallback):
    def __init__(self, words: int = 5000) -> None:
        self._words = convert(Count, words, "words")

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        vectors = module.model.embedding.weight[: self._words].detach().to("cpu", copy=True)
        words = module.corpus.vocabulary.words[: self._words]
        step = module.progress.step
        board.write(trainer, lambda writer: writer.add_embedding(vectors, words, global_step=step))

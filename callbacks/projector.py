"""The most frequent words' embeddings, for TensorBoard's projector."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from lm.callbacks.board import writer_of
from lm.system.schema import Count, convert


class Projector(Callback):
    def __init__(self, words: int = 5000) -> None:
        self._words = convert(Count, words, "words")

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if (writer := writer_of(trainer)) is not None:
            vectors = module.model.embedding.weight[: self._words].detach().cpu()
            writer.add_embedding(
                vectors, module.corpus.vocabulary.words[: self._words], global_step=module.progress.step
            )

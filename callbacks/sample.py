"""Writes a piece of generated text to TensorBoard after each validation."""

import math
import textwrap

from pytorch_lightning import Trainer

from lm.callbacks import board
from lm.data.tokenizer import Tokenizer
from lm.inference.generate import Sampling, generate
from lm.system.fields import Count
from lm.system.validation import convert
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback

_WIDTH = 80  # TensorBoard does not wrap a code block


class Sample(BuiltInCallback):
    def __init__(self, words: int = 60) -> None:
        self._words = convert(Count, words, "words")

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if (
            not board.has_board(trainer)
            or trainer.sanity_checking
            or module.valid_ppl == math.inf
            or module.corpus.answers
        ):
            return
        # Sampling has its own seed, so it does not disturb training's random state.
        ids = generate(module.model, [], self._words, Sampling(seed=0), module.config.data.by_line)
        vocabulary = module.corpus.vocabulary
        text = "".join(Tokenizer(module.config.data, vocabulary.tokenizer_model).join(vocabulary.words[i] for i in ids))
        lines = [textwrap.fill(line, _WIDTH, break_on_hyphens=False) for line in text.splitlines()]
        board.write_text(trainer, "sample", "\n".join(lines), module.progress.step)

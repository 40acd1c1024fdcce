"""A saved model with its vocabulary and tokenizer: what `lm.load` returns."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np

from lm.data.config import SPLITS
from lm.data.corpus import Corpus, load_corpus
from lm.data.reading import clean, read_text
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS_ID, UNK_ID, Vocabulary
from lm.inference.evaluate import Evaluation, evaluate
from lm.inference.generate import Sampling, as_text, generate, next_word
from lm.inference.score import LineScore, score_ids
from lm.model import LanguageModel
from lm.rnn.naming import CellLike
from lm.runs import model_folder
from lm.system import hardware, schema
from lm.system.errors import UserError

Text = str | Iterable[str] | os.PathLike[str]  # the text itself, its lines, or a file


@dataclass(eq=False, repr=False)
class TrainedModel:
    model: LanguageModel
    vocabulary: Vocabulary
    description: model_folder.Description

    @classmethod
    def open(
        cls, run: str | os.PathLike[str], backend: str | None = None, device: str = "cpu", cell: CellLike | None = None
    ) -> "TrainedModel":
        """By default on the backend that trained it."""
        hardware.use_one_thread_after_fork()
        folder = model_folder.locate(run)
        description = model_folder.describe(folder)
        model_folder.supply_cell(folder, description.architecture, cell)
        backend = schema.convert(model_folder.BackendName, backend or description.backend, "backend")
        vocabulary = model_folder.load_vocabulary(folder, description)
        model = model_folder.load_model(folder, description, len(vocabulary), backend)
        place = hardware.find_device(device)
        if place.type == "cuda":
            hardware.set_tf32(False)
        return cls(model.to(place).requires_grad_(False), vocabulary, description)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.description.data)

    @overload
    def score(self, lines: str, batch_size: int = 128) -> LineScore: ...  # type: ignore[overload-overlap]
    @overload
    def score(self, lines: Iterable[str], batch_size: int = 128) -> list[LineScore]: ...
    def score(self, lines: str | Iterable[str], batch_size: int = 128) -> LineScore | list[LineScore]:
        """Scores one line, or each of several. A line's score depends on that line alone."""
        if isinstance(lines, str):
            return self.score([lines], batch_size)[0]
        schema.convert(schema.Count, batch_size, "batch_size")
        texts = [clean(line).rstrip("\r\n") for line in lines]
        words = [self.tokenizer.words(text) for text in texts]
        ids = [[*self.vocabulary.encode(line), EOS_ID] for line in words]
        nats = score_ids(self.model, ids, batch_size)
        return [
            LineScore(
                text=text,
                logprob=-float(line_nats[0].sum()),
                tokens=len(line_ids),
                oov=line_ids.count(UNK_ID),
                _words=line_words,
                _ids=line_ids,
                _nats=line_nats,
            )
            for text, line_words, line_ids, line_nats in zip(texts, words, ids, nats, strict=True)
        ]

    def next_word_probabilities(self, prompt: str = "") -> dict[str, float]:
        log_p, _ = next_word(self.model, [EOS_ID, *self._prompt_ids(prompt)], None)
        return dict(zip(self.vocabulary.words, log_p.double().softmax(0).tolist(), strict=True))

    def perplexity(self, text: Text | None = None, *, split: str = "test", method: str = "static") -> float:
        return self.evaluate(text, split=split, method=method).ppl

    def evaluate(
        self, text: Text | None = None, *, split: str = "test", method: str = "static", encoding: str = "utf-8"
    ) -> Evaluation:
        """Of `text` as one stream, or else of a split of the training corpus.

        method: static, cache or dynamic. The last two are tuned on the corpus's validation split.
        """
        if text is None:
            return self.evaluate_ids([self.split_ids(split)], method)
        if isinstance(text, os.PathLike):
            pieces: Iterable[str] = read_text(Path(text), encoding, "encoding=")
        elif isinstance(text, str):
            pieces = read_text(text.encode())
        else:
            pieces = (clean(line).rstrip("\r\n") + "\n" for line in text)
        return self.evaluate_ids(self.encode(pieces), method)

    def evaluate_ids(self, blocks: Iterable[np.ndarray], method: str) -> Evaluation:
        validation = None if method == "static" else self.split_ids("valid")
        return evaluate(self.model, blocks, method, validation)

    def encode(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The ids of text from `read_text`."""
        return (np.array(self.vocabulary.encode(tokens), np.int32) for tokens in self.tokenizer.stream(pieces))

    @cached_property
    def _corpus(self) -> Corpus:
        try:
            return load_corpus(self.description.data, self.vocabulary)
        except UserError as error:
            cause = str(error).partition(";")[0]
            raise UserError(
                f"cannot read this model's corpus: {cause}; put it back, or evaluate --text FILE"
            ) from error

    def split_ids(self, split: str) -> np.ndarray:
        if split not in SPLITS:
            raise UserError(f"there is no split {split}; use one of {', '.join(SPLITS)}")
        if self._corpus.token_hashes[split] != self.description.token_hashes.get(split):
            path = self.description.data.path
            raise UserError(
                f"the {split} text at {path} has changed since training; restore it, or evaluate --text FILE"
            )
        return self._corpus.ids[split]

    def _prompt_ids(self, prompt: str) -> list[int]:
        (tokens,) = self.tokenizer.stream([clean(prompt)])
        return self.vocabulary.encode(tokens)

    def continuation(self, prompt: str, words: int, sampling: Sampling) -> Iterator[str]:
        """The next `words` tokens, as they are drawn."""
        schema.convert(schema.Natural, words, "words")
        ids = generate(self.model, self._prompt_ids(prompt), words, sampling)
        return (self.vocabulary.words[index] for index in ids)

    def generate(
        self,
        prompt: str = "",
        words: int = 50,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str:
        """The text that follows the prompt. Each <eos> counts as a word and becomes a line break."""
        return as_text(self.continuation(prompt, words, Sampling(temperature, top_k, top_p, seed)))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        from lm.inference.export import export_onnx

        export_onnx(self.model, self.vocabulary, self.description.data, Path(path))

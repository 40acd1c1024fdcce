"""A saved model with its vocabulary and tokenizer: what `lm.load` returns."""

import dataclasses
import itertools
import math
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import overload

import numpy as np
import torch
from torch import Tensor

from lm.data.answers import text_of
from lm.data.config import DataConfig
from lm.data.measure import TextMeter, ids_of
from lm.data.splitters.pieces import starts_word
from lm.data.text_measure import TextMeasure
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS, EOS_ID, UNK_ID, Vocabulary
from lm.inference import prefixes, probing
from lm.inference.decoding import Decoder, DecoderState, Ids
from lm.inference.evaluate import Evaluation, evaluate, evaluate_lines, evaluate_method
from lm.inference.generate import Sampling, generate, next_word
from lm.inference.methods.tuning import Tuner
from lm.inference.model_corpus import ModelCorpus
from lm.inference.score import NO_CONTEXT, Context, IdScorer, LineScore, read_context, score_ids
from lm.model import LanguageModel
from lm.model.ensemble import Predictor
from lm.runs import model_folder
from lm.system import validation
from lm.system.errors import ArgumentError
from lm.system.fields import Count, Natural
from lm.text.files import TextFile
from lm.text.layout import Layout
from lm.text.misreading import ARGUMENTS
from lm.text.reading import clean, read_text

Text = str | Iterable[str] | os.PathLike[str]  # the text itself, its lines, or a file


def _pieces_of(text: Text, encoding: str, layout: Layout) -> Iterable[str]:
    if isinstance(text, os.PathLike):
        return TextFile(Path(text), encoding, ARGUMENTS).text(layout, checks_look=False)
    if not isinstance(text, str):
        return layout.text((clean(line).rstrip("\r\n") + "\n" for line in text), "the text")
    if os.path.isfile(os.path.expanduser(text)):
        raise ArgumentError(f"{text!r} names a file; give Path({text!r}) for the file, or [{text!r}] for those words")
    return layout.text(read_text(text.encode()), "the text")


def _check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise ArgumentError(f"{name} is a {type(value).__name__}; give one string")


@dataclass(eq=False, repr=False)
class TrainedModel:
    """A saved model with its vocabulary and tokenizer. Several threads may use it at once.

    `vocabulary.words` lists its words in the order of their ids, and `vocabulary.encode(words)` returns their ids.
    """

    model: Predictor
    vocabulary: Vocabulary
    description: model_folder.Description
    folder: Path
    has_unknown_word: bool = True  # An imported model may have had none, and then gives it no probability.
    language: str | None = None  # of the text that it is given, if that is not the one that it was trained on

    @property
    def data(self) -> DataConfig:
        """The options by which the model reads a text."""
        return dataclasses.replace(self.description.data, language=self.language or self.description.data.language)

    @property
    def network(self) -> LanguageModel:
        """The model's one network. An ensemble has none."""
        if not isinstance(self.model, LanguageModel):
            raise ArgumentError("an ensemble is not one network; open one of its models by itself")
        return self.model

    @cached_property
    def tokenizer(self) -> Tokenizer:
        data = self.data
        # An old model may have learnt <s> and </s> as words.
        has_learnt_marks = not data.has_pieces and bool({"<s>", "</s>"} & self.vocabulary.ids.keys())
        return Tokenizer(data, self.vocabulary.tokenizer_model, keeps_marks=has_learnt_marks)

    @cached_property
    def word_starts(self) -> Tensor | None:
        """A mask of the pieces that can start a word, or None if the model's tokens do not show where words start."""
        if not self.description.data.has_pieces:
            return None
        return torch.tensor([starts_word(piece) for piece in self.vocabulary.words], device=self.model.device)

    @overload
    def score(self, lines: str, batch_size: int = 128, *, spell: bool = True, context: str = "") -> LineScore: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self, lines: Iterable[str], batch_size: int = 128, *, spell: bool = True, context: str = ""
    ) -> list[LineScore]: ...
    def score(
        self, lines: str | Iterable[str], batch_size: int = 128, *, spell: bool = True, context: str = ""
    ) -> LineScore | list[LineScore]:
        """Scores one line, or each of several. A line's score depends on no other line.

        An unknown word costs `<unk>` and, with `spell`, its spelling. Each line continues the text `context`.
        A line break in a line or in the context is read as `<eos>`.
        """
        if isinstance(lines, str):
            return self.score([lines], batch_size, spell=spell, context=context)[0]
        validation.convert(Count, batch_size, "batch_size")
        _check_text("context", context)
        before = read_context(self.model, self._prompt_ids(context + " "))  # a line starts with a word of its own
        return self.score_with(lambda ids: self.score_ids(ids, batch_size, before), lines, spell)

    def score_ids(
        self, lines: list[list[int]], batch_size: int, context: Context = NO_CONTEXT, entropy: bool = True
    ) -> list[np.ndarray]:
        """Scores lines of ids. Without `entropy`, a pointer or an ensemble need not predict every word."""
        if isinstance(self.model, LanguageModel) and prefixes.suits(self.model, len(lines)):
            return prefixes.score_as_trees(self.model, lines, batch_size, context)
        return score_ids(self.model, lines, batch_size, context, entropy=entropy)

    def score_with(
        self, scorer: IdScorer, lines: Iterable[str], spell: bool, are_rows: bool = False
    ) -> list[LineScore]:
        """Scores the lines' ids with `scorer`. As in training, a table's row is one line, whatever its breaks."""
        texts = [clean(line).rstrip("\r\n") for line in lines]
        marked = list(map(self.tokenizer.words if are_rows else self.tokenizer.words_of_lines, texts))
        words = list(map(self.tokenizer.unmarked, marked))
        ids = [[*self.vocabulary.encode(line), EOS_ID] for line in words]
        if not self.has_unknown_word:
            for line, line_ids in zip(words, ids, strict=True):
                if UNK_ID in line_ids:
                    raise self._cannot_score(repr(line[line_ids.index(UNK_ID)]))
        nats = scorer(ids)
        if spell:
            self._add_spelling(words, nats)
        scores = [
            LineScore(
                text=text,
                logprob=-math.fsum(line_nats[0].tolist()),
                tokens=len(line_ids),
                oov=line_ids.count(UNK_ID),
                _words=line_words,
                _ids=line_ids,
                _nats=line_nats,
            )
            for text, line_words, line_ids, line_nats in zip(texts, words, ids, nats, strict=True)
        ]
        if self.tokenizer.answer_mark is not None:
            for score, tokens in zip(scores, marked, strict=True):
                self._count_only_answers(score, tokens)
        return scores

    def _count_only_answers(self, score: LineScore, tokens: list[str]) -> None:
        """Makes the figures of a line that has marks those of its answers. Each word keeps its own."""
        if self.tokenizer.answer_mark not in tokens:
            return
        marked_ids = ids_of([*tokens, EOS], self.tokenizer, self.vocabulary)
        ids, answers = text_of(marked_ids, self.tokenizer.answer_mark, repr(score.text[:60]))
        score.logprob = -math.fsum(score._nats[0, answers].tolist())
        score.tokens = len(ids[answers])
        score.oov = int(np.count_nonzero(ids[answers] == UNK_ID))

    def _cannot_score(self, what: str) -> ArgumentError:
        return ArgumentError(
            f"{self.folder} was imported without <unk>, so it has no probability for {what}; "
            "leave out the lines with unknown words, or train it on a text that has some, with init_from="
        )

    def _add_spelling(self, words: list[list[str]], nats: list[np.ndarray]) -> None:
        spelling = self.vocabulary.spelling_nats([word for line in words for word in line])
        first = 0
        for line, line_nats in zip(words, nats, strict=True):
            line_nats[0, : len(line)] += spelling[first : first + len(line)]
            first += len(line)

    def ids(self, text: str) -> list[int]:
        """Returns the ids of the tokens of `text`, with no `<eos>` at its end. An unknown word is `<unk>`."""
        _check_text("text", text)
        return self.vocabulary.encode(self.tokenizer.unmarked(self.tokenizer.words_of_lines(clean(text))))

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.model)

    def start(self, count: int = 1) -> tuple[Tensor, DecoderState]:
        """Starts `count` hypotheses at the beginning of a line.

        Returns the log-probabilities [count, vocabulary] of the line's first token, and the state.
        """
        return self._decoder.start(validation.convert(Count, operator.index(count), "count"))

    def step(self, ids: Ids, state: DecoderState) -> tuple[Tensor, DecoderState]:
        """Feeds one id to each hypothesis. Returns the log-probabilities of what follows, and the new state."""
        return self._decoder.step(ids, state)

    @overload
    def hidden_states(self, text: str, *, context: str = "") -> list[Tensor]: ...  # type: ignore[overload-overlap]
    @overload
    def hidden_states(self, text: Iterable[str], *, context: str = "") -> list[list[Tensor]]: ...
    def hidden_states(self, text: str | Iterable[str], *, context: str = "") -> list[Tensor] | list[list[Tensor]]:
        """Returns each layer's output [tokens, width], with a row after each token of `ids(text)`.

        For several lines it returns such a list for each. Each line follows `context`, as in `score`.
        """
        if isinstance(text, str):
            return self.hidden_states([text], context=context)[0]
        _check_text("context", context)
        return probing.layer_outputs(self.model, list(map(self.ids, text)), self._prompt_ids(context + " "))

    def next_word_probabilities(self, prompt: str = "") -> dict[str, float]:
        """Returns each word's probability of coming after the prompt."""
        log_p, _ = next_word(self.model, [EOS_ID, *self._prompt_ids(prompt)], None)
        return dict(zip(self.vocabulary.words, log_p.double().softmax(0).tolist(), strict=True))

    def perplexity(self, text: Text | None = None, *, split: str = "test", method: str = "static") -> float:
        """Returns the perplexity that `evaluate` finds."""
        return self.evaluate(text, split=split, method=method).ppl

    def evaluate(
        self, text: Text | None = None, *, split: str = "test", method: str = "static", encoding: str = "utf-8"
    ) -> Evaluation:
        """Evaluates the model on `text` or, if there is none, on a split of the training corpus.

        `text` is a string, a list of lines or a `Path`. It is read as one stream, unless the model trained on lines.
        `method` is `static`, `ngram_alone`, or any of `cache`, `dynamic` and `ngram` joined by `+`.
        """
        if text is None:
            return self.evaluate_measured([self.corpus.marked_ids(split)], self.corpus.measure(split), method)
        data = self.data
        blocks, measure = self.encode_text(_pieces_of(text, encoding, data.layout_to_score(data.is_prose)))
        return self.evaluate_measured(blocks, measure, method)

    def encode_text(self, pieces: Iterable[str]) -> tuple[Iterable[np.ndarray], TextMeasure]:
        """Returns the ids of running text in blocks, and its measure, which is complete once all blocks are read."""
        meter = TextMeter(self.tokenizer, self.vocabulary)
        return meter.encode(self.tokenizer.tidier.pieces(pieces)), meter.measure

    def evaluate_measured(self, blocks: Iterable[np.ndarray], measure: TextMeasure | None, method: str) -> Evaluation:
        """Evaluates blocks of ids, and adds bits per byte. `measure` need be complete only once `blocks` are read."""
        result = self._evaluate_ids(blocks, method)
        if result.oov and not self.has_unknown_word:
            raise self._cannot_score(f"{result.oov:,} of the text's words")
        if measure is not None and result.accuracy is None:
            result.bits_per_byte = measure.bits_per_byte(result.ppl)
            result.bits_per_character = measure.bits_per_character(result.ppl)
        return result

    def _evaluate_ids(self, blocks: Iterable[np.ndarray], method: str) -> Evaluation:
        if method == "static" and self.data.by_line:
            ids = np.concatenate([np.zeros(0, np.int32), *blocks])
            return evaluate_lines(self.model, text_of(ids, self.data.answer_mark, "the text"))
        if method == "static":
            return evaluate(self.model, blocks)
        self.corpus.check_can_tune(method)
        return evaluate_method(blocks, method, self._tuner.method(method))

    @cached_property
    def corpus(self) -> ModelCorpus:
        return ModelCorpus(self.description, self.vocabulary, self.folder)

    @cached_property
    def _tuner(self) -> Tuner:
        training = self.corpus.ids("train") if self.corpus.is_unchanged("train") else None
        return Tuner(self.model, self.corpus.ids("valid"), training)

    def _prompt_tokens(self, prompt: str) -> list[str]:
        (tokens,) = self.tokenizer.stream(self.tokenizer.tidier.pieces([clean(prompt)]))
        return self.tokenizer.unmarked(tokens)

    def _prompt_ids(self, prompt: str) -> list[int]:
        return self.vocabulary.encode(self._prompt_tokens(prompt))

    def continuation_text(self, prompt: str, words: int, sampling: Sampling) -> Iterator[str]:
        """Samples the next `words` tokens, and yields the text that each adds to the prompt."""
        validation.convert(Natural, words, "words")
        before = self._prompt_tokens(prompt)
        ids = generate(self.model, self.vocabulary.encode(before), words, sampling, self.data.by_line)
        tokens = itertools.chain(before, (self.vocabulary.words[index] for index in ids))
        return itertools.islice(self.tokenizer.join(tokens), len(before), None)

    def generate(
        self,
        prompt: str = "",
        words: int = 50,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        no_unk: bool = False,
    ) -> str:
        """Samples text, and returns it without the prompt. Each `<eos>` counts as a word and becomes a line break."""
        sampling = Sampling(temperature, top_k, top_p, seed, no_unk)
        text = "".join(self.continuation_text(prompt, words, sampling))
        return text if self.tokenizer.has_characters else text.removeprefix(" ")

    def export_onnx(self, path: str | os.PathLike[str], format: str = "step", force: bool = False) -> None:
        """Writes the model to an ONNX file.

        `format` is `step`, `sherpa-online` or `sherpa-offline`.
        Without `force`, it replaces only an earlier export that you have not edited.
        """
        from lm.export.onnx_file import export_onnx

        export_onnx(self.network, self.vocabulary, self.description.data, Path(path), format, force)

    def export_hf(self, folder: str | os.PathLike[str], force: bool = False) -> None:
        """Writes a folder that Hugging Face's transformers can load without wordlm.

        Without `force`, the folder must be new, empty, or an earlier export that is unchanged.
        """
        from lm.export.hf.folder import Source, export_hf

        export_hf(
            Source(self.network, self.vocabulary, self.tokenizer, self.description, self.folder), Path(folder), force
        )

"""`python -m lm score`: from files to rows."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from lm.data.advice import MANY_UNKNOWN
from lm.data.layout import Item, Layout
from lm.inference.inputs import TextFile
from lm.inference.rows import RowWriter
from lm.inference.score import LineScore
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError, warn

_LINES_AT_ONCE = 4096  # sorted by length together
_LONGEST_LINE_BY_WORDS = 10_000_000  # characters
_LINE_COLUMNS = ("text", "logprob", "tokens", "oov")
_WORD_COLUMNS = ("line", "word", "surprisal", "entropy", "oov")
_GIBBERISH_WORDS = 4


class UnknownWords:
    """Counts those that cost only an <unk>, though the text spells them out."""

    def __init__(self) -> None:
        self._new = 0
        self._words = 0
        self._has_gibberish = False

    def add(self, score: LineScore) -> None:
        words = score.tokens - 1
        self._new += score.new_words
        self._words += words
        self._has_gibberish |= score.new_words == words >= _GIBBERISH_WORDS

    def warn_if_many(self) -> None:
        if self._has_gibberish or self._new >= MANY_UNKNOWN * max(self._words, 1):
            warn(
                f"{self._new:,} of {self._words:,} words are unknown, and each costs only an <unk>, "
                "so gibberish can outscore real text; use --spell"
            )


def print_scores(trained: TrainedModel, args: Namespace) -> None:
    writer = RowWriter(_WORD_COLUMNS if args.words else _LINE_COLUMNS, args.json, args.header, args.spreadsheet)
    if args.column is None:
        writer.start(["id"] if args.keyed else [])
    unknown = UnknownWords()
    number = 0
    for items in _batches(args):
        scores = trained.score([item.text for item in items], args.batch_size, spell=args.spell)
        for item, score in zip(items, scores, strict=True):
            number += 1
            unknown.add(score)
            for row in _rows(trained, number, score, args):
                writer.write(item.fields, row)
        sys.stdout.flush()
    writer.start()
    if not args.spell:
        unknown.warn_if_many()


def _batches(args: Namespace) -> Iterator[list[Item]]:
    layout = Layout(args.prose, args.column, args.keyed)
    for argument in args.files or ["-"]:
        file = TextFile(argument, args.encoding)
        for items in file.items(layout):
            if args.words and any(len(item.text) > _LONGEST_LINE_BY_WORDS for item in items):
                raise UserError(
                    f"{file.name} has a line of over {_LONGEST_LINE_BY_WORDS:,} characters, the most that --words "
                    "takes; break it into lines, or use --prose"
                )
            if args.prose:
                items = [item for item in items if item.text or item.fields]
            for first in range(0, len(items), _LINES_AT_ONCE):
                yield items[first : first + _LINES_AT_ONCE]


def _rows(trained: TrainedModel, number: int, score: LineScore, args: Namespace) -> Iterator[dict[str, Any]]:
    if args.words and not args.json:
        for word in score.words:
            yield {"line": number, **word._asdict()}
        return
    row: dict[str, Any] = {"text": score.text, "logprob": score.logprob, "tokens": score.tokens, "oov": score.oov}
    if args.words:
        row["words"] = _placed_words(trained, score)
    yield row


def _placed_words(trained: TrainedModel, score: LineScore) -> list[dict[str, Any]]:
    words = [word._asdict() for word in score.words]
    spans = trained.tokenizer.spans(score.text)
    if spans is not None:
        of_eos = (len(score.text), len(score.text))
        for word, (start, end) in zip(words, [*spans, of_eos], strict=True):
            word |= {"start": start, "end": end}
    return words

"""`score --word-column`: a table with one word a row comes back with each word's surprisal."""

import functools
import itertools
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lm.data.files import TextFile
from lm.data.prose import sentence_lines
from lm.data.reading import clean
from lm.data.tables import read_table, text_in
from lm.inference.alignment import align
from lm.inference.rows import RowWriter
from lm.inference.stories import StoryScorer
from lm.inference.trained import TrainedModel
from lm.inference.unknown import UnknownWords
from lm.system.errors import UserError, warn

_COLUMNS = ("surprisal", "oov", "eos_surprisal")
_QUOTED_CELL = re.compile(r'".*"".*"')


@dataclass
class _Entry:
    """A row of the table. Its cell may also hold several words, or none."""

    cells: dict[str, Any]
    words: list[str]
    surprisal: float | None = None
    oov: bool | None = None
    eos_surprisal: float | None = None


def print_word_tables(trained: TrainedModel, args: Namespace, unknown: UnknownWords) -> None:
    writer = RowWriter(_COLUMNS, args.json, header=True, spreadsheet=args.spreadsheet)
    for argument in args.files or ["-"]:
        entries, texts = _read(TextFile(argument, args.encoding), args.word_column, args.group)
        if not entries:
            raise UserError(f"{argument} has no rows; give a header, and then a row for each word")
        if texts:
            _score(trained, texts, args, unknown)
        for entry in entries:
            writer.write(entry.cells, {name: getattr(entry, name) for name in _COLUMNS})
        sys.stdout.flush()


def _read(file: TextFile, column: str, group: str | None) -> tuple[list[_Entry], list[list[_Entry]]]:
    """Every row, and for each text those of its rows that have a word."""
    entries = []
    texts = defaultdict(list)
    names = []
    for row in read_table(file.lines(), file.name, column, quotes_are_text=True):
        entry = _Entry(row.cells, clean(text_in(row, column, file.name)).split())
        entries.append(entry)
        name = "" if group is None else text_in(row, group, file.name).strip()
        if entry.words:
            texts[name].append(entry)
            names.append(name)
    if len(list(itertools.groupby(names))) > len(texts):
        warn(
            f"{file.name}: rows with the same {group} lie apart, and are read as one text; give each text its own value"
        )
    if any(_QUOTED_CELL.fullmatch(word) for entry in entries for word in entry.words):
        warn(f"{file.name} seems to have quoted cells, but between tabs quotes belong to the word; save it as CSV")
    return entries, list(texts.values())


def _sentences(text: list[_Entry]) -> Iterator[list[_Entry]]:
    """A sentence that ends within a row goes on, since a row has one surprisal."""
    words = " ".join(word for entry in text for word in entry.words)
    sentences = "".join(sentence_lines([f"{words}\n"])).split("\n")
    ends = set(itertools.accumulate(len(sentence.replace(" ", "")) for sentence in sentences))
    sentence = []
    characters = 0
    for entry in text:
        sentence.append(entry)
        characters += sum(map(len, entry.words))
        if characters in ends:
            yield sentence
            sentence = []


def _score(trained: TrainedModel, texts: list[list[_Entry]], args: Namespace, unknown: UnknownWords) -> None:
    sentences = []
    continues = []
    for text in texts:
        for number, sentence in enumerate(_sentences(text)):
            sentences.append(sentence)
            continues.append(number > 0)
    lines = [" ".join(word for entry in sentence for word in entry.words) for sentence in sentences]
    scorer = functools.partial(StoryScorer(trained.model, args.batch_size).score, continues=continues)
    for sentence, score in zip(sentences, trained.score_with(scorer, lines, args.spell), strict=True):
        unknown.add(score)
        aligned = iter(align(score, trained.tokenizer))
        for entry in sentence:
            own = list(itertools.islice(aligned, len(entry.words)))
            entry.surprisal = sum(word.surprisal for word in own)
            entry.oov = any(word.oov for word in own)
        sentence[-1].eos_surprisal = next(aligned).surprisal

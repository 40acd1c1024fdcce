"""`score --word-column`: a table with one word a row comes back with each word's surprisal."""

import functools
import itertools
import sys
from argparse import Namespace
from collections.abc import Iterator

from lm.cli.rows import RowWriter
from lm.inference.alignment import align
from lm.inference.readings import Entry, find_readings
from lm.inference.stories import StoryScorer
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError
from lm.system.startup import without_full_collections
from lm.text.files import TextFile
from lm.text.prose import sentence_lines
from lm.text.whole_table import read_whole_table

_COLUMNS = ("surprisal", "oov", "eos_surprisal")


def print_word_tables(trained: TrainedModel, args: Namespace) -> None:
    writer = RowWriter(_COLUMNS, args.json, header=True, spreadsheet=args.spreadsheet)
    for argument in args.files or ["-"]:
        file = TextFile.from_argument(argument, args.encoding, args.as_written)
        with without_full_collections():
            table = read_whole_table(list(file.lines()), file.name, args.word_column)
        if not table.lines:
            raise UserError(f"{file.name} has no rows; give a header, and then a row for each word")
        readings = find_readings(table, args.word_column, args.group, args.position)
        if readings.texts:
            _score(trained, readings.texts, args)
        figures = [{name: getattr(entry, name) for name in _COLUMNS} for entry in readings.entries]
        writer.write_table(table, figures, readings.entry_of_row)
        sys.stdout.flush()


def _sentences(text: list[Entry]) -> Iterator[list[Entry]]:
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


def _score(trained: TrainedModel, texts: list[list[Entry]], args: Namespace) -> None:
    sentences = []
    continues = []
    for text in texts:
        for number, sentence in enumerate(_sentences(text)):
            sentences.append(sentence)
            continues.append(number > 0)
    lines = [" ".join(word for entry in sentence for word in entry.words) for sentence in sentences]
    scorer = functools.partial(
        StoryScorer(trained.model, args.batch_size, trained.word_starts).score, continues=continues
    )
    for sentence, score in zip(sentences, trained.score_with(scorer, lines, args.spell), strict=True):
        aligned = iter(align(score, trained.tokenizer))
        for entry in sentence:
            own = list(itertools.islice(aligned, len(entry.words)))
            entry.surprisal = sum(word.surprisal for word in own)
            entry.oov = any(word.oov for word in own)
        sentence[-1].eos_surprisal = next(aligned).surprisal

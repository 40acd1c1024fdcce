"""`score --word-column`: a table with one word a row comes back with each word's surprisal."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lm.inference.alignment import align
from lm.inference.readings import Entry, find_readings
from lm.inference.rows import RowWriter
from lm.inference.stories import StoryScorer
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError
from lm.system.startup import without_full_collections
from lm.text.files import TextFile
from lm.text.prose import sentence_lines
from lm.text.whole_table import read_whole_table

COLUMNS = ("surprisal", "oov", "eos_surprisal")  # the columns that are added to each row


class Columns(NamedTuple):
    """The names of the table's own columns."""

    word: str
    groups: Sequence[str]
    position: str | None


def print_scored(
    trained: TrainedModel, file: TextFile, columns: Columns, writer: RowWriter, spell: bool, batch_size: int
) -> None:
    with without_full_collections():
        table = read_whole_table(list(file.lines()), file.name, columns.word)
    if not table.lines:
        raise UserError(f"{file.name} has no rows; give a header, and then a row for each word")
    readings = find_readings(table, *columns)
    if readings.texts:
        _score(trained, readings.texts, spell, batch_size)
    figures = [{name: getattr(entry, name) for name in COLUMNS} for entry in readings.entries]
    writer.write_table(table, figures, readings.entry_of_row)
    sys.stdout.flush()


def _sentences(text: list[Entry]) -> Iterator[list[Entry]]:
    """Splits a text's entries into sentences.

    A sentence that ends within a row is joined to the next one, since a row has only one surprisal.
    """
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


def _score(trained: TrainedModel, texts: list[list[Entry]], spell: bool, batch_size: int) -> None:
    sentences = []
    continues = []
    for text in texts:
        for number, sentence in enumerate(_sentences(text)):
            sentences.append(sentence)
            continues.append(number > 0)
    lines = [" ".join(word for entry in sentence for word in entry.words) for sentence in sentences]
    scorer = functools.partial(StoryScorer(trained.model, batch_size, trained.word_starts).score, continues=continues)
    for sentence, score in zip(sentences, trained.score_with(scorer, lines, spell), strict=True):
        aligned = iter(align(score, trained.tokenizer))
        for entry in sentence:
            own = list(itertools.islice(aligned, len(entry.words)))
            entry.surprisal = sum(word.surprisal for word in own)
            entry.oov = any(word.oov for word in own)
        sentence[-1].eos_surprisal = next(aligned).surprisal

"""`score --word-column`: a table with one word a row comes back with each word's surprisal."""

import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lm.inference.alignment import align
from lm.inference.readings import Columns, Entry, find_readings
from lm.inference.rows import RowWriter
from lm.inference.stories import StoryScorer
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError
from lm.system.startup import without_full_collections
from lm.text.files import TextFile
from lm.text.joining import spaces_between
from lm.text.layout import Layout
from lm.text.prose import sentence_lines
from lm.text.scripts import UNSPACED
from lm.text.whole_table import read_whole_table

COLUMNS = ("surprisal", "oov", "eos_surprisal")  # the columns that are added to each row
_SAMPLE_WORDS = 2000


class _Written(NamedTuple):
    entry: Entry
    text: str  # the entry's words, after a space if the script has one there


def print_scored(
    trained: TrainedModel, file: TextFile, columns: Columns, writer: RowWriter, spell: bool, batch_size: int
) -> None:
    with without_full_collections():
        table = read_whole_table(list(file.lines()), file.name, columns.word)
    if not table.lines:
        raise UserError(f"{file.name} has no rows; give a header, and then a row for each word")
    readings = find_readings(table, columns)
    if readings.texts:
        is_as_given = columns.text is not None and not any(map(UNSPACED.search, set(table.texts(columns.text))))
        is_spaced = is_as_given or _expects_spaces(trained, readings.texts)
        _score(trained, readings.texts, is_spaced, spell, batch_size)
    figures = [{name: getattr(entry, name) for name in COLUMNS} for entry in readings.entries]
    writer.write_table(table, figures, readings.entry_of_row)
    sys.stdout.flush()


def _written(text: list[Entry], language: str, is_spaced: bool) -> list[_Written]:
    cells = [" ".join(entry.words) for entry in text]
    spaces = [True] * len(cells) if is_spaced else spaces_between(cells, language)
    return [_Written(entry, " " * space + cell) for entry, cell, space in zip(text, cells, spaces, strict=True)]


def _line(parts: Sequence[_Written]) -> str:
    return "".join(part.text for part in parts).lstrip()


def _expects_spaces(trained: TrainedModel, texts: list[list[Entry]]) -> bool:
    """Returns whether the model was trained on text with spaces between all words and punctuation marks.

    A word-level model always needs those spaces. A subword or character model is tested: it scores a sample with and
    without them.
    """
    if not (trained.data.has_pieces or trained.tokenizer.has_characters):
        return True
    language = trained.data.language
    sample = list(itertools.islice(itertools.chain.from_iterable(texts), _SAMPLE_WORDS))
    spaced, as_written = trained.score([_line(_written(sample, language, is_spaced)) for is_spaced in (True, False)])
    return spaced.text != as_written.text and spaced.logprob > as_written.logprob


def _sentences(text: list[_Written], layout: Layout) -> Iterator[list[_Written]]:
    """Splits a text into sentences.

    A sentence that ends within a row is joined to the next one, since a row has only one surprisal.
    """
    sentences = "".join(sentence_lines([f"{_line(text)}\n"], layout.language, layout.rules)).split("\n")
    ends = set(itertools.accumulate(len(sentence.replace(" ", "")) for sentence in sentences))
    sentence = []
    characters = 0
    for part in text:
        sentence.append(part)
        characters += sum(map(len, part.entry.words))
        if characters in ends:
            yield sentence
            sentence = []


def _score(trained: TrainedModel, texts: list[list[Entry]], is_spaced: bool, spell: bool, batch_size: int) -> None:
    layout = trained.data.layout_to_score(prose=True)
    sentences = []
    continues = []
    for text in texts:
        for number, sentence in enumerate(_sentences(_written(text, layout.language, is_spaced), layout)):
            sentences.append(sentence)
            continues.append(number > 0 and not trained.data.by_line)
    scorer = functools.partial(StoryScorer(trained.model, batch_size, trained.word_starts).score, continues=continues)
    for sentence, score in zip(sentences, trained.score_with(scorer, map(_line, sentences), spell), strict=True):
        entries = [part.entry for part in sentence]
        aligned = iter(align(score, trained.tokenizer, [word for entry in entries for word in entry.words]))
        for entry in entries:
            own = list(itertools.islice(aligned, len(entry.words)))
            entry.surprisal = sum(word.surprisal for word in own)
            entry.oov = any(word.oov for word in own)
        entries[-1].eos_surprisal = next(aligned).surprisal

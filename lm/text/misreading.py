"""Refuses text that would be read without complaint, and then give numbers that mislead."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lm.system.errors import UserError
from lm.text import wrapping
from lm.text.header import DELIMITERS
from lm.text.scripts import UNSPACED, writes_no_sentence_ends
from lm.text.wrapping import SAMPLE_CHARACTERS, most


class Options(NamedTuple):
    """Holds how the user would write each option (as a key, a flag or an argument), for messages."""

    encoding: str
    column: str
    keyed: str
    prose: str
    lines: str
    as_written: str


KEYS = Options(
    "data.encoding=", "data.column=NAME", "data.keyed=true", "data=prose", "data=text", "data.as_written=true"
)
FLAGS = Options("--encoding ", "--column NAME", "--keyed", "--prose", "--as-written", "--as-written")
ARGUMENTS = Options(
    "encoding=", "`python -m lm evaluate --column NAME`", "", "", "", "no path, but a list of its lines"
)

_FEWEST_ROWS = 4
_FEWEST_LINES = 9  # a shorter list of items can start with numbers by chance
_LONGEST_UNSPACED_WORD = 7  # characters of Chinese, Thai or the like
_ID = re.compile(r"\S*\d\S*")
_NAME_OF_A_COLUMN = re.compile(r"(\S{1,30}( \S{1,30}){0,2})?")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}[ .])")


def check_layout(sample: str, name: str, options: Options, is_prose: bool) -> None:
    """Refuses a file whose start suits another layout. It is for a file that is read without a column or ids."""
    lines = wrapping.lines_of(sample)
    filled = [line for line in lines if line]
    if is_json_lines(sample):
        look, cure = "looks like JSON Lines, whose syntax would count as words", options.column
    elif _is_table(filled):
        look, cure = "looks like a table, of which every column would count as words", options.column
    elif _starts_with_ids(filled):
        look, cure = "seems to start each line with an id, which would count as a word", options.keyed
    elif not is_prose and wrapping.is_hard_wrapped(lines):
        look, cure = "looks hard-wrapped, so each line's end would count as a sentence's", options.prose
    elif is_prose and wrapping.has_unmarked_sentences(lines) and not writes_no_sentence_ends("".join(lines)):
        look, cure = "seems to have a sentence on each line, without the full stops that prose needs", options.lines
    else:
        return
    if cure == options.as_written:
        raise UserError(f"{name} {look}; add {cure}, and no --prose, to read it by lines")
    raise UserError(f"{name} {look}; use {cure} or, if it is meant so, add {options.as_written}")


def is_json_lines(sample: str) -> bool:
    filled = [line.strip() for line in sample[:SAMPLE_CHARACTERS].split("\n") if line.strip()]
    return bool(filled) and most([line.startswith(('{"', '{ "')) for line in filled])


def check_segmented(sample: str, name: str) -> None:
    """Refuses text that a tokenizer which goes by spaces cannot cut into words."""
    if _is_unsegmented(sample[:SAMPLE_CHARACTERS].split()):
        raise UserError(
            f"{name} has no spaces between its words, so each clause would count as one; "
            "use data.tokenizer=sentencepiece or data.tokenizer=characters"
        )


def _is_unsegmented(words: Sequence[str]) -> bool:
    """Returns whether the average word has more characters of Chinese, Thai or the like than real words do."""
    return len(UNSPACED.findall("".join(words))) > _LONGEST_UNSPACED_WORD * len(words)


def _looks_like_an_id(word: str) -> bool:
    # In a script without spaces, a "word" with a digit may be a whole clause.
    return bool(_ID.fullmatch(word)) and not UNSPACED.search(word)


def _looks_like_a_header(cells: Sequence[str]) -> bool:
    """Returns whether the cells are short names, and not the clauses of a sentence."""
    are_short = all(_NAME_OF_A_COLUMN.fullmatch(cell) and not _is_unsegmented([cell]) for cell in cells)
    return are_short and not wrapping.ends_sentence(cells[-1])


def _starts_with_ids(lines: Sequence[str]) -> bool:
    """Returns whether the lines start with ids: words that have a digit and occur nowhere else.

    If the lines' last words are like that too, the first words are not taken for ids.
    """
    if len(lines) < _FEWEST_ROWS:
        return False
    counts = Counter(word for line in lines for word in line.split())
    firsts = [line.split()[0] for line in lines]
    has_text = counts.total() > 2 * len(lines)
    any_word_looks_like_an_id = most([_looks_like_an_id(word) for word in counts])
    if not has_text or (any_word_looks_like_an_id and len(lines) < 10 * _FEWEST_ROWS):
        return False
    if len(lines) < _FEWEST_LINES and all(first.isdecimal() for first in firsts):
        return False

    def are_ids(words: Sequence[str]) -> bool:
        return most([counts[word] == 1 and _looks_like_an_id(word) for word in words])

    return are_ids(firsts) and not are_ids([line.split()[-1] for line in lines])


def _is_table(lines: Sequence[str]) -> bool:
    """Returns whether the lines are a table: equally wide rows, with tabs between cells or a first row of names."""
    if len(lines) < _FEWEST_ROWS:
        return False
    lines = [_THOUSANDS_COMMA.sub("", line) for line in lines]
    for delimiter in DELIMITERS:
        rows = list(csv.reader(lines, delimiter=delimiter))
        ((width, count),) = Counter(map(len, rows)).most_common(1)
        first = next(row for row in rows if len(row) == width)
        is_header = delimiter == "\t" or _looks_like_a_header(first)
        if width > 1 and count >= 0.9 * len(rows) and is_header:
            return True
    return False

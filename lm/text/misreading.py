"""Refuses text that would be read without complaint, and then give numbers that mislead."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lm.system.errors import UserError
from lm.text.header import DELIMITERS
from lm.text.scripts import UNSPACED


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

_SAMPLE_CHARACTERS = 50_000
_FEWEST_ROWS = 4
_FEWEST_LINES = 9  # a shorter list of items can look wrapped, or start with numbers, by chance
_ID = re.compile(r"\S*\d\S*")
_NAME_OF_A_COLUMN = re.compile(r"(\S{1,30}( \S{1,30}){0,2})?")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}[ .])")
_ENDS_SENTENCE = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")
_SENTENCE_STARTS_WITHIN = re.compile(r"\w\w[.!?]\W? +\W?[^\W\d_]|[\u3002\uff01\uff1f]\w")


def check_layout(sample: str, name: str, options: Options, is_prose: bool) -> None:
    """Refuses a file whose start suits another layout. It is for a file that is read without a column or ids."""
    lines = [line.strip() for line in sample[:_SAMPLE_CHARACTERS].split("\n")]
    filled = [line for line in lines if line]
    if is_json_lines(sample):
        look, cure = "looks like JSON Lines, whose syntax would count as words", options.column
    elif _is_table(filled):
        look, cure = "looks like a table, of which every column would count as words", options.column
    elif _starts_with_ids(filled):
        look, cure = "seems to start each line with an id, which would count as a word", options.keyed
    elif not is_prose and _is_hard_wrapped(lines):
        look, cure = "looks hard-wrapped, so each line's end would count as a sentence's", options.prose
    elif is_prose and _has_unmarked_sentences(lines):
        look, cure = "seems to have a sentence on each line, without the full stops that prose needs", options.lines
    else:
        return
    if cure == options.as_written:
        raise UserError(f"{name} {look}; add {cure}, and no --prose, to read it by lines")
    raise UserError(f"{name} {look}; use {cure} or, if it is meant so, add {options.as_written}")


def is_json_lines(sample: str) -> bool:
    filled = [line.strip() for line in sample[:_SAMPLE_CHARACTERS].split("\n") if line.strip()]
    return bool(filled) and _most([line.startswith(('{"', '{ "')) for line in filled])


def check_segmented(sample: str, name: str) -> None:
    """Refuses text that a tokenizer which goes by spaces cannot cut into words."""
    if _is_unsegmented(sample[:_SAMPLE_CHARACTERS].split()):
        raise UserError(
            f"{name} has no spaces between its words, so each clause would count as one; "
            "use data.tokenizer=sentencepiece"
        )


def _is_unsegmented(words: Sequence[str]) -> bool:
    """Returns whether the average word has more characters of Chinese, Thai or the like than real words do."""
    return len(UNSPACED.findall("".join(words))) > 7 * len(words)


def _most(facts: Sequence[bool], share: float = 0.9) -> bool:
    return sum(facts) >= share * len(facts)


def _starts_with_ids(lines: Sequence[str]) -> bool:
    """Returns whether the lines start with ids: words that have a digit and occur nowhere else.

    If the lines' last words are like that too, the first words are not taken for ids.
    """
    if len(lines) < _FEWEST_ROWS:
        return False
    counts = Counter(word for line in lines for word in line.split())
    firsts = [line.split()[0] for line in lines]
    has_text = counts.total() > 2 * len(lines)
    any_word_looks_like_an_id = _most([bool(_ID.fullmatch(word)) for word in counts])
    if not has_text or (any_word_looks_like_an_id and len(lines) < 10 * _FEWEST_ROWS):
        return False
    if len(lines) < _FEWEST_LINES and all(first.isdecimal() for first in firsts):
        return False

    def are_ids(words: Sequence[str]) -> bool:
        return _most([counts[word] == 1 and bool(_ID.fullmatch(word)) for word in words])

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
        is_header = delimiter == "\t" or all(_NAME_OF_A_COLUMN.fullmatch(cell) for cell in first)
        if width > 1 and count >= 0.9 * len(rows) and is_header:
            return True
    return False


def _line_breaks(lines: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the pair of lines on either side of each line break within a paragraph."""
    return [(line, after) for line, after in itertools.pairwise(lines) if line and after]


def _lines_are_full(breaks: Sequence[tuple[str, str]]) -> bool:
    """Returns whether most lines end where the next word would not have fitted."""
    lengths = sorted(len(line) for line, _ in breaks)
    width = lengths[len(lengths) * 9 // 10]
    return _most([len(line) + 1 + len(after.split()[0]) > 0.9 * width for line, after in breaks], 0.7)


def _is_hard_wrapped(lines: Sequence[str]) -> bool:
    """Returns whether the text is wrapped at a fixed width: its lines are full, and sentences end within them."""
    breaks = _line_breaks(lines)
    if len(breaks) < _FEWEST_ROWS - 1:
        return False
    starts = [line[0] for line in lines if line]
    start_in_both_cases = any(map(str.isupper, starts)) and any(map(str.islower, starts))
    if len(breaks) < _FEWEST_LINES and not start_in_both_cases:
        return False
    end_anywhere = [not _ENDS_SENTENCE.search(line) for line, _ in breaks]
    have_ends_within = [bool(_SENTENCE_STARTS_WITHIN.search(line)) for line, _ in breaks]
    return _lines_are_full(breaks) and _most(end_anywhere, 0.5) and _most(have_ends_within, 0.1)


def _has_unmarked_sentences(lines: Sequence[str]) -> bool:
    breaks = _line_breaks(lines)
    if len(breaks) < _FEWEST_LINES or _lines_are_full(breaks):
        return False
    return _most([not _ENDS_SENTENCE.search(line) for line in lines if line], 0.95)

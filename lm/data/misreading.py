"""Notices text that is read without complaint, and then gives numbers that mislead."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from lm.data.config import DataConfig
from lm.data.header import DELIMITERS
from lm.data.scripts import UNSPACED

MANY_UNKNOWN = 0.2
SAMPLE_CHARACTERS = 50_000
KEYS = {"keyed": "data.keyed=true", "column": "data.column=NAME", "prose": "data=prose", "lines": "use data=text"}
FLAGS = {"keyed": "--keyed", "column": "--column NAME", "prose": "--prose", "lines": "put blank lines between them"}
_FEWEST_ROWS = 4
_FEWEST_LINES = 9  # a shorter list of items can look wrapped, or start with numbers, by chance
_ID = re.compile(r"\S*\d\S*")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}[ .])")
_ENDS_SENTENCE = re.compile(r"[.!?\u3002\uff01\uff1f]\W*$")
_SENTENCE_STARTS_WITHIN = re.compile(r"\w\w[.!?]\W? +\W?[^\W\d_]|[\u3002\uff01\uff1f]\w")


def layout_advice(sample: str, cures: Mapping[str, str], is_prose: bool) -> str | None:
    """For the start of a file that is read without a column or ids. `cures` is KEYS or FLAGS."""
    lines = [line.strip() for line in sample[:SAMPLE_CHARACTERS].split("\n")]
    filled = [line for line in lines if line]
    if filled and _most([line.startswith(('{"', '{ "')) for line in filled]):
        return f"the text looks like JSON Lines, whose syntax counts as words; use {cures['column']}"
    if _is_table(filled):
        return f"the text looks like a table, of which every column counts as words; use {cures['column']}"
    if _starts_with_ids(filled):
        return f"each line seems to start with an id, which counts as a word; use {cures['keyed']}"
    if not is_prose and _is_hard_wrapped(lines):
        return f"the text looks hard-wrapped, so each line's end counts as a sentence's; use {cures['prose']}"
    if is_prose and _has_unmarked_sentences(lines):
        return f"the lines look like sentences without full stops, which prose joins; {cures['lines']}"
    return None


def training_advice(sample: str, config: DataConfig) -> str | None:
    if not config.has_pieces and config.tokenizer != "words" and is_unsegmented(sample[:SAMPLE_CHARACTERS].split()):
        return (
            "the text has no spaces between its words, so each clause counts as one; use data.tokenizer=sentencepiece"
        )
    if config.column is not None or config.keyed:
        return None
    return layout_advice(sample, KEYS, config.is_prose)


def rate_advice(rates: Mapping[str, float], lacking: float, config: DataConfig, is_inherited: bool) -> str | None:
    """`rates` are each split's unknown tokens; `lacking` is training's, without those written as <unk>."""
    if lacking >= MANY_UNKNOWN:
        start = f"{lacking:.0%} of the training text is unknown, which flatters perplexity"
        if config.has_pieces:
            return f"{start}; use a SentencePiece model that suits the text, or has byte fallback"
        if is_inherited and not config.grow_vocab:
            return f"{start}; add its words with data.grow_vocab=true"
        return f"{start}; go by bits per byte, keep more words, or use data.tokenizer=sentencepiece"
    if rates["valid"] > 10 * rates["train"] and not config.has_pieces:
        cure = "use data.grow_vocab=true data.min_count=2" if is_inherited else "use data.min_count=2"
        return (
            f"{rates['valid']:.2%} of the validation text is unknown but {rates['train']:.2%} of the training text, "
            f"so unknown words will score very badly; {cure if config.min_count == 1 else 'raise data.min_count'}"
        )
    return None


def is_unsegmented(words: Sequence[str]) -> bool:
    """Whether the average word has more characters of Chinese, Thai or the like than real words do."""
    return len(UNSPACED.findall("".join(words))) > 7 * len(words)


def _most(facts: Sequence[bool], share: float = 0.9) -> bool:
    return sum(facts) >= share * len(facts)


def _starts_with_ids(lines: Sequence[str]) -> bool:
    """Each first word has a digit and starts no other line, nor do the lines have it elsewhere."""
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
    return _most([counts[first] == 1 and bool(_ID.fullmatch(first)) for first in firsts])


def _is_table(lines: Sequence[str]) -> bool:
    """Its rows are equally wide, and the first has no space after a delimiter, as a sentence would."""
    if len(lines) < _FEWEST_ROWS:
        return False
    lines = [_THOUSANDS_COMMA.sub("", line) for line in lines]
    for delimiter in DELIMITERS:
        rows = list(csv.reader(lines, delimiter=delimiter))
        ((width, count),) = Counter(map(len, rows)).most_common(1)
        first = next(row for row in rows if len(row) == width)
        if width > 1 and count >= 0.9 * len(rows) and not any(cell.startswith(" ") for cell in first):
            return True
    return False


def _line_breaks(lines: Sequence[str]) -> list[tuple[str, str]]:
    """The lines on either side of each break within a paragraph."""
    return [(line, after) for line, after in itertools.pairwise(lines) if line and after]


def _lines_are_full(breaks: Sequence[tuple[str, str]]) -> bool:
    """Most end where the next word would not fit."""
    lengths = sorted(len(line) for line, _ in breaks)
    width = lengths[len(lengths) * 9 // 10]
    return _most([len(line) + 1 + len(after.split()[0]) > 0.9 * width for line, after in breaks], 0.7)


def _is_hard_wrapped(lines: Sequence[str]) -> bool:
    """Lines are full, and sentences end elsewhere."""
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

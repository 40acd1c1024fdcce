"""Finds the texts in a table of words, and refuses a table whose rows cannot be one reading of them."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lm.inference.positions import NAME_THE_TEXT, Entry, Placed, check_none_is_missing, within_whole_text
from lm.system.errors import UserError
from lm.text.reading import clean
from lm.text.tables import empty_group_error, find_column
from lm.text.whole_table import WholeTable

_FEWEST_FOR_A_PATTERN = 4  # rows of a text
_PATTERN_BEYOND_CHANCE = 10
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0+$")  # a column with a gap may be saved with 3.0 for 3
_ADD_POSITION = "name the column that numbers each text's words with --position COLUMN"


class Columns(NamedTuple):
    """Holds the names of the columns that the user has chosen."""

    word: str
    groups: Sequence[str]
    position: str | None
    text: str | None = None  # the column with the whole text; with it, not every word needs a row


class Readings(NamedTuple):
    texts: list[list[Entry]]  # for each text, the entries that have words, in order
    entries: list[Entry]
    entry_of_row: list[int]  # each row's index in `entries`


def find_readings(table: WholeTable, columns: Columns) -> Readings:
    """Groups a table's rows into texts and entries.

    Rows belong to one text if they agree in every group column, and in the text column if there is one. Rows that
    also have the same position are one entry.
    """
    position = columns.position
    groups = [*columns.groups, *filter(None, [columns.text])]
    positions: Sequence[object] = range(len(table.lines)) if position is None else table.texts(position)
    rows = zip(table.texts(columns.word), positions, *map(table.texts, groups), strict=True)
    kinds: defaultdict[tuple[object, ...], int] = defaultdict(itertools.count().__next__)
    kind_of_row = list(map(kinds.__getitem__, rows))  # from here on, only distinct rows are processed

    def place_of(kind: int) -> str:
        return f"{table.name}, line {table.lines[kind_of_row.index(kind)]}"

    entries = []
    texts: defaultdict[tuple[str, ...], Placed] = defaultdict(dict)
    blanks = []
    for kind, (cell, written_position, *written_groups) in enumerate(kinds):
        entry = Entry(clean(str(cell)).split())
        key = tuple(_WHOLE_NUMBER.sub(r"\1", str(value).strip()) for value in written_groups)
        number = _number(written_position)
        if entry.words:
            if not all(key):
                raise empty_group_error(place_of(kind), groups[key.index("")])
            if number is None:
                raise UserError(f"{place_of(kind)}: {position} is {written_position!r}; --position needs numbers")
            earlier = texts[key].setdefault(number, entry)
            if earlier.words != entry.words:
                raise UserError(
                    f"{place_of(kind)}: {position} {written_position} is {' '.join(entry.words)!r} here, but "
                    f"{' '.join(earlier.words)!r} in another row; add a --group that tells their texts apart"
                )
            entry = earlier
        elif number is not None:
            blanks.append((key, number))
        entries.append(entry)

    def name_of(key: tuple[str, ...]) -> str:
        return ", ".join([table.name, *(f"{group} {value}" for group, value in zip(columns.groups, key, strict=False))])

    if columns.text is not None:
        whole = [within_whole_text(text, key[-1], name_of(key)) for key, text in texts.items()]
        return Readings(whole, entries, kind_of_row)
    if position is None:
        rows_of_texts = [[int(row) for row in text] for text in texts.values()]
        _check_read_once(table, rows_of_texts, entries, [columns.word, *groups])
    else:
        with_blanks = {key: dict(text) for key, text in texts.items()}
        for key, number in blanks:
            with_blanks.get(key, {}).setdefault(number, Entry([]))
        check_none_is_missing({name_of(key): text for key, text in with_blanks.items()}, position)
    return Readings([[text[number] for number in sorted(text)] for text in texts.values()], entries, kind_of_row)


def _number(value: object) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _check_read_once(table: WholeTable, texts: list[list[int]], entries: list[Entry], named: list[str]) -> None:
    """Refuses a table that shows signs that its rows are not each text's words, once each and in order.

    Without a position column, the order of the rows is taken as that of the words. `texts` has each text's row numbers.
    """
    in_order = [row for text in texts for row in text]
    if in_order != sorted(in_order):
        raise UserError(
            f"{table.name}: the rows of one text lie apart, as when each reader has a row; {_ADD_POSITION}, "
            "or add --group for the column that tells the texts apart"
        )
    words = [" ".join(entry.words) for entry in entries]
    if _is_more_than_chance(texts, lambda rows: _repeats_itself([words[row] for row in rows])):
        raise UserError(f"{table.name} repeats its words, as when each reader has a row; {_ADD_POSITION}")
    for name in table.columns.keys() - {find_column(table.columns, column, table.name) for column in named}:
        _check_numbers(table, name, texts, words)


def _check_numbers(table: WholeTable, column: str, texts: list[list[int]], words: list[str]) -> None:
    """Refuses a table in which this column looks like a position that repeats, or is out of order."""
    numbers = {}
    for row in itertools.chain.from_iterable(texts):
        number = _number(table.columns[column][row])
        if number is None or not number.is_integer():
            return
        numbers[row] = int(number)
    cure = f"if it numbers each text's words, add --position {column}; if not, {_ADD_POSITION}"
    if _is_more_than_chance(texts, lambda rows: _places_repeat([(numbers[row], words[row]) for row in rows])):
        raise UserError(f"{table.name} has several rows for a word, with the same {column}; {cure}, or add a --group")
    of_texts = [[numbers[row] for row in rows] for rows in texts]
    are_places = all(sorted(own) == list(range(min(own), min(own) + len(own))) for own in of_texts)
    if are_places and len(numbers) >= _PATTERN_BEYOND_CHANCE and any(own != sorted(own) for own in of_texts):
        raise UserError(f"{table.name} is not in the order of {column}; {cure}")
    if _skips_words(texts, numbers, words):
        raise UserError(
            f"{table.name} seems to lack words, since {column} skips numbers; add --position {column} and "
            f"{NAME_THE_TEXT}; if {column} is not a word position, remove that column"
        )


def _skips_words(texts: list[list[int]], numbers: dict[int, int], words: list[str]) -> bool:
    """Returns whether the numbers look like word positions that have gaps, or that start at 2 in every text."""
    steps = []
    has_gap = len(texts) > 1 and all(numbers[rows[0]] == 2 for rows in texts)
    for before, after in itertools.chain.from_iterable(map(itertools.pairwise, texts)):
        steps.append(numbers[after] - numbers[before])
        has_gap |= steps[-1] > max(after - before, len(words[before].split()))
    counts_words = len(steps) >= _FEWEST_FOR_A_PATTERN and min(steps) > 0 and 2 * steps.count(1) > len(steps)
    return counts_words and has_gap


def _is_more_than_chance(texts: list[list[int]], has_pattern: Callable[[list[int]], bool]) -> bool:
    """Returns whether a long text has the pattern, or most texts have it.

    One short text among many is not enough, since it may really say "come on, come on".
    """
    found = [rows for rows in texts if len(rows) >= _FEWEST_FOR_A_PATTERN and has_pattern(rows)]
    return any(len(rows) >= _PATTERN_BEYOND_CHANCE for rows in found) or 2 * len(found) > len(texts)


def _repeats_itself(words: list[str]) -> bool:
    """Returns whether every word is repeated several times in a row, or the whole text is."""
    if len(set(words)) < 2:
        return False
    text = "\n".join(words) + "\n"
    is_periodic = (text + text).find(text, 1) < len(text)
    return is_periodic or all(len(list(run)) > 1 for _, run in itertools.groupby(words))


def _places_repeat(placed_words: list[tuple[int, str]]) -> bool:
    """Returns whether the numbers look like positions in a text that has several rows for a word.

    A position that recurs mostly has the same word, while a number that gives the place in a sentence does not. A
    word's own id would have the same word too, but it neither counts upwards nor recurs for nearly every word.
    """
    numbers = [number for number, _ in placed_words]
    recurrences = len(numbers) - len(set(numbers))
    with_same_word = len(placed_words) - len(set(placed_words))
    if len(set(numbers)) < 2 or not with_same_word or 2 * with_same_word < recurrences:
        return False
    counts_upwards = sum(0 <= after - before <= 2 for before, after in itertools.pairwise(numbers)) >= len(numbers) / 2
    counts = Counter(numbers).values()
    return counts_upwards or (with_same_word == recurrences and sum(n > 1 for n in counts) >= 0.8 * len(counts))

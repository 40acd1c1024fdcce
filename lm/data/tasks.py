"""Generates the built-in synthetic tasks. Each is a function that returns a random line of a given length."""

import functools
import itertools
import zlib
from collections.abc import Callable
from random import Random

from lm.data.config import LONGER, DataConfig
from lm.system.errors import UserError

_HELD_OUT_LINES = 2000
_FEWEST_DISTINCT = 100  # If a length has fewer possible lines than this, all splits share them.
# The last digit of a line's hash picks its split. All other digits mean training.
_SPLIT_OF_A_DIGIT = {0: "valid", 1: "test"}
_MOST_PERMUTED = 7


def parity(random: Random, bits: int, symbols: int) -> str:
    drawn = random.choices("01", k=bits)
    return f"{' '.join(drawn)} = @ {drawn.count('1') % 2}"


def recall(random: Random, pairs: int, symbols: int) -> str:
    value_of = {key: random.randrange(symbols) for key in random.sample(range(symbols), pairs)}
    shown = [f"k{key} v{value}" for key, value in value_of.items()]
    asked = [f"k{key} @ v{value_of[key]}" for key in random.sample(list(value_of), pairs)]
    return " ".join(shown + asked)


def permutations(random: Random, count: int, symbols: int) -> str:
    """Returns a line of permutations whose answer is their composition.

    It asks for no intermediate results. The model reads each answer, so one would give away most of the next.
    """
    factors = random.choices(_orders_of(symbols), k=count)
    product = functools.reduce(lambda order, factor: "".join(order[int(place)] for place in factor), factors)
    return f"{' '.join(factors)} = @ {product}"


@functools.cache
def _orders_of(symbols: int) -> list[str]:
    return ["".join(map(str, order)) for order in itertools.permutations(range(symbols))]


_TASKS: dict[str, Callable[[Random, int, int], str]] = {
    "parity": parity,
    "recall": recall,
    "permutations": permutations,
}


def texts_of(config: DataConfig) -> dict[str, bytes]:
    """Returns a task's three splits, and an extra validation text of longer lines."""
    lines, length, longer_length, symbols = config.lines, config.length, config.longer_length, config.symbols or 2
    if lines is None or length is None or longer_length is None or config.seed is None:
        raise UserError(
            f"data={config.name} needs data.lines, data.length, data.longer_length and data.seed; give each"
        )
    if longer_length <= length:
        raise UserError(f"data.longer_length={longer_length} is not above data.length={length}; raise it")
    if config.name == "recall" and symbols < longer_length:
        raise UserError(
            f"data.symbols={symbols} gives too few keys for {longer_length} pairs; "
            "raise data.symbols, or lower data.longer_length"
        )
    if config.name == "permutations" and symbols > _MOST_PERMUTED:
        raise UserError(
            f"data.symbols={symbols} makes the vocabulary too large, since each permutation is a word; "
            f"use {_MOST_PERMUTED} at most"
        )
    return dict(_texts(config.name, lines, length, longer_length, symbols, config.seed))


@functools.lru_cache(1)
def _texts(name: str, lines: int, length: int, longer_length: int, symbols: int, seed: int) -> dict[str, bytes]:
    task = _TASKS[name]
    has_one_length = name == "recall"

    @functools.cache
    def has_few_lines(size: int) -> bool:
        random = Random(0)
        return len({task(random, size, symbols) for _ in range(3 * _FEWEST_DISTINCT)}) < _FEWEST_DISTINCT

    def draw(random: Random, split: str, size: int) -> str:
        while True:
            line = task(random, size, symbols)
            own_split = _SPLIT_OF_A_DIGIT.get(zlib.crc32(f"{seed} {line}".encode()) % 10, "train")
            if split in (own_split, LONGER) or has_few_lines(size):
                return line

    def text(split: str, count: int, shortest: int, longest: int) -> bytes:
        random = Random(f"{seed} {split}")
        sizes = (longest if has_one_length else random.randint(shortest, longest) for _ in range(count))
        return "".join(f"{draw(random, split, size)}\n" for size in sizes).encode()

    return {
        "train": text("train", lines, 1, length),
        "valid": text("valid", _HELD_OUT_LINES, 1, length),
        "test": text("test", _HELD_OUT_LINES, 1, length),
        LONGER: text(LONGER, _HELD_OUT_LINES, length + 1, longer_length),
    }

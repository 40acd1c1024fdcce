"""Random text with Zipf's word frequencies, for benchmarks."""

from pathlib import Path

import numpy as np

_BLOCK = 1_000_000


def write_text(path: Path, tokens: int, words: int, line_length: int = 20, seed: int = 0) -> None:
    """About `tokens` tokens, <eos> included. It starts by using each of the `words` once."""
    generator = np.random.default_rng(seed)
    names = np.array([f"w{number}" for number in range(words)], object)
    total = tokens * line_length // (line_length + 1)
    with path.open("w", encoding="utf-8") as file:
        for first in range(0, total, _BLOCK):
            places = np.arange(first, min(first + _BLOCK, total))
            # A log-uniform rank has a chance proportional to 1 / rank.
            drawn = (words ** generator.random(len(places))).astype(int) - 1
            ranks = np.where(places < words, places, drawn)
            ends_line = (places + 1) % line_length == 0
            separators = np.where(ends_line, "\n", " ").astype(object)
            pieces = np.stack([names[ranks], separators], axis=1)
            file.write("".join(pieces.ravel().tolist()))

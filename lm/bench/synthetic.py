"""Random text with Zipf's word frequencies, for benchmarks."""

import itertools
import re
from pathlib import Path

import numpy as np

_BLOCK = 1_000_000
_SENTENCE_WORDS = 20
_WRAPPED_LINE = re.compile(r"(.{1,72})(?: |$)")


def write_text(path: Path, tokens: int, words: int, line_length: int = 20, seed: int = 0) -> None:
    """Writes about `tokens` random tokens, <eos> included. The text starts by using each of the `words` once."""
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


def write_prose(path: Path, tokens: int, words: int) -> None:
    """Writes random prose: hard-wrapped paragraphs of five sentences, with commas and curly quotes."""
    plain = path.with_suffix(".plain")
    write_text(plain, tokens * _SENTENCE_WORDS // (_SENTENCE_WORDS + 3), words, _SENTENCE_WORDS)
    with plain.open(encoding="utf-8") as lines, path.open("w", encoding="utf-8") as file:
        while sentences := [line.split() for line in itertools.islice(lines, 5)]:
            text = " ".join(map(_punctuated, sentences))
            file.write(_WRAPPED_LINE.sub("\\1\n", text) + "\n")
    plain.unlink()


def turn_into_shards(path: Path, count: int = 4) -> None:
    """Replaces a text file with Parquet shards, named as Hugging Face names them. Each line becomes a row."""
    import pyarrow.parquet

    lines = path.read_text(encoding="utf-8").splitlines()
    for number in range(count):
        rows = lines[len(lines) * number // count : len(lines) * (number + 1) // count]
        shard = path.with_name(f"train-{number:05}-of-{count:05}.parquet")
        pyarrow.parquet.write_table(pyarrow.table({"text": rows}), shard)
    path.unlink()


def _punctuated(words: list[str]) -> str:
    quoted = " ".join(words[:5]).capitalize()
    return f"\u201c{quoted},\u201d {' '.join(words[5:])}."

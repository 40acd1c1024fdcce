"""Released functions that wordlm itself no longer calls."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lm.data.reading import read_text, whole_lines
from lm.data.splitters.base import spaced
from lm.kernels.nvcc import choose_nvcc


def read_lines(
    source: Path | bytes | None, encoding: str = "utf-8", option: str = "data.encoding="
) -> Iterator[list[str]]:
    """Whole lines, as many at a time as have arrived."""
    return whole_lines(read_text(source, encoding, option))


def as_text(words: Iterable[str]) -> str:
    return "".join(spaced(words))


def find_nvcc() -> Path:
    return choose_nvcc([]).path

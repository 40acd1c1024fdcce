"""Splits a text by position, as `data.rules=1` does. Runs that were saved with that setting keep this split.

Prose is dealt out in passages, and a text of very few lines by its length. Other text is cut once it is tokenised.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from lm.data.config import SPLITS
from lm.system.errors import UserError

_ROUND = 20  # passages, of which one validates and one tests
_HELD_OUT = {6: "valid", 13: "test"}
_LONGEST_WANTED = 10_000  # bytes
_WANTED_PASSAGES = 200
_OVERRUN = 5  # a paragraph is cut only once its passage is so many times as long as wanted
_BLOCK = 1 << 20
_LONGEST_WORD = 40  # characters; with no space so near, the text is taken to have none
_SPACES = re.compile(r"[^\S\n]+")


def deal_passages(sentences: Iterable[str], folder: Path, name: str) -> dict[str, Path]:
    """Deals passages of prose out into a file for each split. `sentences` comes from `sentence_lines`."""
    whole = folder / "whole.txt"
    with whole.open("w", encoding="utf-8") as spool:
        spool.writelines(sentences)
    wanted = min(whole.stat().st_size // _WANTED_PASSAGES, _LONGEST_WANTED)
    paths = {split: folder / f"{split}.txt" for split in SPLITS}
    with ExitStack() as stack:
        files = {split: stack.enter_context(path.open("wb")) for split, path in paths.items()}
        for number, passage in enumerate(_passages(stack.enter_context(whole.open("rb")), wanted)):
            files[_HELD_OUT.get(number % _ROUND, "train")].write(passage)
    whole.unlink()
    if not paths["test"].stat().st_size:
        raise UserError(
            f"{name} has too few sentences to spare some for validation and the test; "
            "add text or, if each line is a sentence without a full stop, use data=text"
        )
    return paths


def deal_characters(pieces: Iterable[str], folder: Path, name: str) -> dict[str, Path]:
    """Writes a file for each split, 90/5/5, and cuts at a space if one is near."""
    whole = folder / "whole.txt"
    with whole.open("w", encoding="utf-8") as spool:
        length = sum(spool.write(_SPACES.sub(" ", piece)) for piece in pieces)
    paths = {split: folder / f"{split}.txt" for split in SPLITS}
    with whole.open(encoding="utf-8") as source:
        for path, size in zip(paths.values(), (length * 9 // 10, length // 20, length), strict=True):
            with path.open("w", encoding="utf-8") as file:
                for first in range(0, size, _BLOCK):
                    file.write(source.read(min(_BLOCK, size - first)))
                file.write(_rest_of_word(source))
    whole.unlink()
    if not paths["test"].read_bytes().strip():
        raise UserError(f"{name} is too short to spare some for validation and the test; add text")
    return paths


def _rest_of_word(source: TextIO) -> str:
    start = source.tell()
    space = re.search(r"\s", source.read(_LONGEST_WORD))
    source.seek(start)
    return source.read(space.end() if space else 0)


def _passages(lines: Iterable[bytes], wanted: int) -> Iterator[bytes]:
    passage = bytearray()
    for line in lines:
        ends_paragraph = line == b"\n"
        if not ends_paragraph:
            passage += line
        if len(passage) > (wanted if ends_paragraph else _OVERRUN * wanted):
            yield bytes(passage)
            passage.clear()
    yield bytes(passage)

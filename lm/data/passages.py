"""Takes validation and test text from across a prose corpus, in whole passages."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from lm.data.config import SPLITS
from lm.system.errors import UserError

_ROUND = 20  # passages, of which one validates and one tests
_HELD_OUT = {6: "valid", 13: "test"}
_LONGEST_WANTED = 10_000  # bytes
_WANTED_PASSAGES = 200
_OVERRUN = 5  # a paragraph is cut only once its passage is so many times as long as wanted


def deal_passages(sentences: Iterable[str], folder: Path, name: str) -> dict[str, Path]:
    """Writes a file for each split. `sentences` is from `sentence_lines`."""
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
        raise UserError(f"{name} has too few sentences to spare some for validation and the test; add text")
    return paths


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

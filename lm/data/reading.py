"""Turns bytes into clean text, a bounded piece at a time. All text comes in through here."""

import codecs
import gzip
import io
import itertools
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

from lm.system.errors import UserError

_BLOCK_BYTES = 1 << 20
_LONGEST_WORD = 1 << 26
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x19]")
_SPACE = re.compile(r"\s")


def read_text(source: Path | bytes | None, encoding: str = "utf-8", option: str = "data.encoding=") -> Iterator[str]:
    """The text of a file, of bytes, or of standard input (None): NFC, with "\\n" line ends.

    Pieces end at a line's end or, within a very long line, at a space. The last line is always
    ended. `option` is how the user would name another encoding.
    """
    name = "standard input" if source is None else "the corpus" if isinstance(source, bytes) else str(source)
    pending, ended = "", True
    for text in _decode(_blocks(source, name), name, encoding, option):
        pending += text
        cut = pending.rfind("\n") + 1
        if not cut and len(pending) > _BLOCK_BYTES and (space := _SPACE.search(text[::-1])):
            cut = len(pending) - space.start()
        if cut:
            yield clean(pending[:cut])
            pending, ended = pending[cut:], pending[cut - 1] == "\n"
        elif len(pending) > _LONGEST_WORD:
            raise UserError(f"{name} has over {_LONGEST_WORD:,} characters without a space; separate its words")
    if (pending := clean(pending)) or not ended:
        yield pending + "\n"


def read_lines(
    source: Path | bytes | None, encoding: str = "utf-8", option: str = "data.encoding="
) -> Iterator[list[str]]:
    """Whole lines, as many at a time as have arrived."""
    start: list[str] = []
    for piece in read_text(source, encoding, option):
        start.append(piece)
        if piece.endswith("\n"):
            yield "".join(start).split("\n")[:-1]
            start = []


def clean(text: str) -> str:
    """Composes accents, and drops DOS's end mark and the byte-order marks of joined files.

    Only a mark that starts a line is dropped: within lines, WikiText-2 counts it as a word.
    """
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    return unicodedata.normalize("NFC", text.replace("\x1a", ""))


def _blocks(source: Path | bytes | None, name: str) -> Iterator[bytes]:
    if isinstance(source, Path) and (source.is_dir() or not source.exists()):
        raise UserError(
            f"{name} {'is a folder' if source.is_dir() else 'does not exist'}; give the path of a text file"
        )
    if source is None:
        file = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    else:
        file = io.BufferedReader(io.BytesIO(source)) if isinstance(source, bytes) else source.open("rb")
    with file:
        reader = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        # read1 returns what a pipe has now; on gzip it would return a few kilobytes at a time.
        read = file.read1 if reader is file else reader.read
        try:
            while block := read(_BLOCK_BYTES):
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise UserError(f"{name} is a damaged gzip file ({error}); compress or fetch it again") from error


def _decode(blocks: Iterator[bytes], name: str, encoding: str, option: str) -> Iterator[str]:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise UserError(f"{option}{encoding} is not a text encoding; try utf-8, cp1252 or utf-16") from error
    first = next(blocks, b"")
    while first and any(len(first) < len(bom) and bom.startswith(first) for bom, _ in _BOMS):
        if not (more := next(blocks, b"")):
            break
        first += more
    encoding = next((marked for bom, marked in _BOMS if first.startswith(bom)), encoding)
    decoder, newlines = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for block in itertools.chain([first], blocks, [b""]):
        try:
            text = newlines.decode(decoder.decode(block, final=not block), final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += newlines.decode(error.object[: error.start].decode(encoding, "replace"), True).count("\n")
            raise _undecodable(name, line, encoding, block, option) from error
        if "\0" in text:
            raise _undecodable(name, line + text.count("\n", 0, text.index("\0")), encoding, block, option)
        line += text.count("\n")
        yield text


def _undecodable(name: str, line: int, encoding: str, block: bytes, option: str) -> UserError:
    even, odd = block[0::2].count(0), block[1::2].count(0)
    if max(even, odd) > len(block) / 8 and min(even, odd) < max(even, odd) / 50:
        guess = "utf-16-le" if odd > even else "utf-16-be"
    elif b"\0" in block or len(_CONTROL.findall(block)) > len(block) / 50:
        return UserError(f"{name}, line {line}: this is binary data, not text; save it as plain text or gzip")
    else:
        guess = "cp1252" if codecs.lookup(encoding).name == "utf-8" else "utf-8"
    return UserError(f"{name}, line {line}: not valid {encoding}; try {option}{guess}, or the encoding it was saved in")

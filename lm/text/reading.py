"""Turns bytes into clean text, a bounded piece at a time. All text comes in through here."""

import codecs
import io
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from charset_normalizer.utils import identify_sig_or_bom

from lm.system.errors import UserError
from lm.text.archives import AnyPath, Member

_BLOCK_BYTES = 1 << 20
# xopen's peek fills a file's buffer, which is then the first block. That must be large enough to judge a layout by.
_BUFFER_BYTES = _BLOCK_BYTES
_LONGEST_WORD = 1 << 26
_LONGEST_MARK = 4
# The library also knows UTF-7's and GB18030's marks, but those can start other text: "+/v8" is one.
_MARKED_ENCODINGS = ("utf_8", "utf_16", "utf_32")
# xopen takes these three letters for bzip2, whose header goes on with a level and then a block or an end mark.
_TEXT_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P))")
_SPACE = re.compile(r"\s")

# Bytes that do not decode become a lone surrogate, which no text holds, so that their line can be counted.
_UNDECODABLE = "\udfff"
_FLAG_UNDECODABLE = "wordlm.flag"


class BinaryFileError(UserError):
    """A file that was read as text has NUL bytes."""


def _flag_undecodable(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return _UNDECODABLE, error.end


codecs.register_error(_FLAG_UNDECODABLE, _flag_undecodable)


def read_text(source: AnyPath | bytes | None, encoding: str = "utf-8", option: str = "data.encoding=") -> Iterator[str]:
    """Yields the text of a file, of bytes, or of standard input (None) in pieces: NFC, with "\\n" line ends.

    Pieces end at a line's end or, within a very long line, at a space. The last line is always
    ended. `option` is how the user would name another encoding.
    """
    name = name_of(source)
    pending = ""
    line_ended = True
    for text in _decode(_blocks(source, name), name, encoding, option):
        pending += text
        cut = _end_of_piece(pending, text)
        if cut:
            yield clean(pending[:cut])
            line_ended = pending[cut - 1] == "\n"
            pending = pending[cut:]
        elif len(pending) > _LONGEST_WORD:
            raise UserError(f"{name} has over {_LONGEST_WORD:,} characters without a space; separate its words")
    rest = clean(pending)
    if rest or not line_ended:
        yield rest + "\n"


def unchanged_text(path: Path, encoding: str, option: str) -> str:
    """Returns a file's whole text with "\\n" line ends, and without Unicode normalisation."""
    return "".join(_decode(_blocks(path, str(path)), str(path), encoding, option))


def whole_lines(pieces: Iterable[str]) -> Iterator[list[str]]:
    start: list[str] = []
    for piece in pieces:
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


def name_of(source: AnyPath | bytes | None) -> str:
    if source is None:
        return "standard input"
    if isinstance(source, bytes):
        return "the corpus"
    return str(source)


def _end_of_piece(pending: str, newest: str) -> int:
    """Returns how many characters of `pending`, which ends in `newest`, can be handed on, or 0 to wait for more."""
    last_line_end = pending.rfind("\n") + 1
    if last_line_end or len(pending) <= _BLOCK_BYTES:
        return last_line_end
    last_space = _SPACE.search(newest[::-1])
    return len(pending) - last_space.start() if last_space else 0


@contextmanager
def _open_nameless(source: AnyPath | bytes | None, name: str) -> Iterator[io.BufferedReader]:
    """Opens the source as a file that has no name, because xopen would trust an extension over the content."""
    if isinstance(source, bytes):
        yield io.BufferedReader(io.BytesIO(source), _BUFFER_BYTES)
        return
    if isinstance(source, Member):
        with source.open("rb") as member:
            member.name = ""
            yield io.BufferedReader(member, _BUFFER_BYTES)
        return
    with ExitStack() as stack:
        if source is None:
            descriptor = sys.stdin.fileno()
        elif source.is_dir():
            raise UserError(f"{name} is a folder; give the path of a text file")
        elif not source.exists():
            raise UserError(f"{name} does not exist; give the path of a text file")
        else:
            descriptor = stack.enter_context(source.open("rb")).fileno()
        yield stack.enter_context(io.BufferedReader(io.FileIO(descriptor, closefd=False), _BUFFER_BYTES))


def _decompressed(file: io.BufferedReader, name: str) -> BinaryIO:
    """Returns a stream that decompresses `file`, or `file` itself if it is not compressed."""
    if _TEXT_LIKE_BZIP2.match(file.peek()):
        return file
    try:
        from xopen import xopen  # it imports every format's module, and any of them may be missing

        stream = xopen(file, "rb", threads=0)  # with threads, it starts other programs
    except ImportError as error:
        cure = "run `pip install xopen`, on a Python built with bz2 and lzma"
        raise UserError(f"cannot read {name}: a decompressor is missing ({error}); {cure}") from error
    # If a file has several streams and a later one starts with damaged bytes, Python's bz2 and lzma silently stop
    # there. They have no option to raise an error instead, so a private attribute is changed.
    reader = getattr(getattr(stream, "_buffer", None), "raw", None)
    if hasattr(reader, "_trailing_error"):
        reader._trailing_error = ()  # type: ignore[union-attr]
    return stream


def _blocks(source: AnyPath | bytes | None, name: str) -> Iterator[bytes]:
    """Yields the decompressed bytes in blocks. If there is a byte-order mark, the first block holds all of it."""
    with _open_nameless(source, name) as file, _decompressed(file, name) as stream:
        # read1 returns what a pipe has now; on a compressed stream it would return a few kilobytes at a time.
        read = file.read1 if stream is file else stream.read
        try:
            block = read(_BLOCK_BYTES)
            if 0 < len(block) < _LONGEST_MARK and b"\n" not in block:
                block += stream.readline(_LONGEST_MARK)  # read would keep a short first line waiting in a pipe
            while block:
                yield block
                block = read(_BLOCK_BYTES)
        except Exception as error:  # the decompressors' errors have no narrower class in common
            from_system = isinstance(error, OSError) and error.errno is not None
            if stream is file or from_system or isinstance(error, MemoryError):
                raise
            raise UserError(f"{name} is a damaged compressed file ({error}); compress or fetch it again") from error


def _decode(blocks: Iterator[bytes], name: str, encoding: str, option: str) -> Iterator[str]:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise UserError(f"{option}{encoding} is not a text encoding; try utf-8, cp1252 or utf-16") from error
    first = next(blocks, b"")
    marked, _ = identify_sig_or_bom(first)
    if marked in _MARKED_ENCODINGS:
        encoding = codecs.lookup(marked).name
    invalid = f"not valid {encoding}; name the encoding it was saved in with {option}NAME"
    if codecs.lookup(encoding).name == "utf-8":
        invalid += f", which for a file from Windows or Excel is usually {option}cp1252"
    binary = (
        "has NUL bytes, so it is binary data or UTF-16 without a byte-order mark; "
        f"save it as UTF-8 text, or name its encoding with {option}NAME"
    )

    # The decoder of io.TextIOWrapper, whose own reads would wait for a full block or give one line at a time.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(_FLAG_UNDECODABLE), translate=True)
    line = 1
    for block in itertools.chain([first], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:  # "utf-16" and "utf-32" insist on a byte-order mark
            raise UserError(f"{name}, line {line}: {invalid}") from error
        for character, kind, problem in (("\0", BinaryFileError, binary), (_UNDECODABLE, UserError, invalid)):
            if character in text:
                line += text.count("\n", 0, text.index(character))
                raise kind(f"{name}, line {line}: {problem}")
        line += text.count("\n")
        yield text

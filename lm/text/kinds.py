"""Tells a file's kind by its extension, and uses libraries to turn workbooks and treebanks into text."""

import csv
import datetime
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from lm.system.errors import UserError
from lm.text.reading import clean

SHEETS = {".xlsx", ".xlsm"}
TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", *SHEETS}
TREEBANK = ".conllu"
_AS_TEXT = "save its words as plain text"
_AS_TABLE = "save it as CSV or .xlsx"
# Each kind that would be misread as text: what it is called, and the cure.
UNREADABLE = {
    **dict.fromkeys([".srt", ".vtt", ".ass", ".ssa", ".sbv"], ("subtitles", _AS_TEXT)),
    **dict.fromkeys([".html", ".htm", ".xhtml"], ("HTML", _AS_TEXT)),
    **dict.fromkeys([".xml", ".tei", ".eaf", ".sgm", ".sgml"], ("XML or SGML", _AS_TEXT)),
    **dict.fromkeys([".conll", ".conllx", ".mrg", ".vrt"], ("an annotated corpus", f"{_AS_TEXT}, or as CoNLL-U")),
    **dict.fromkeys([".cha", ".textgrid", ".ctm", ".stm"], ("an annotated transcript", _AS_TEXT)),
    **dict.fromkeys([".rtf", ".doc", ".docx", ".odt", ".pdf", ".epub"], ("a formatted document", _AS_TEXT)),
    **dict.fromkeys([".css", ".js", ".yaml", ".yml", ".ipynb"], ("source code or settings", _AS_TEXT)),
    **dict.fromkeys([".xls", ".ods", ".numbers", ".parquet"], ("a table in another format", _AS_TABLE)),
    ".tex": ("LaTeX", _AS_TEXT),
}
_COMPRESSION = {".gz", ".bz2", ".xz", ".zst"}
_ROWS_AT_ONCE = 4096


def extension_of(path: Path) -> str:
    """Returns the extension in lower case, ignoring that of any compression: `.csv` for `a.CSV.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSION else name.suffix


def sheet_as_csv(path: Path) -> Iterator[str]:
    """Yields a workbook's first sheet as the pieces of a CSV file, with every cell quoted."""
    rows = _rows_of_sheet(path)
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(batch)
        yield clean(text.getvalue().replace("\r\n", "\n"))


def _rows_of_sheet(path: Path) -> Iterator[list[str]]:
    import openpyxl

    with path.open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of the styles and extensions that it skips
                sheet: Any = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # some programs write wrong ones
            for values in sheet.iter_rows(values_only=True):
                yield [_cell_as_text(value) for value in values]
        except Exception as error:  # zip's, XML's and its own errors have no narrower class in common
            raise UserError(f"{path} is not a workbook that can be read ({error}); save it again, or as CSV") from error


def _cell_as_text(value: object) -> str:
    """Writes a value as Excel does in a CSV file."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)


def treebank_sentences(lines: Iterable[str], name: str) -> Iterator[str]:
    """Yields the sentences of a CoNLL-U file, each as a line."""
    import conllu
    from conllu.exceptions import ParseException

    try:
        for sentence in conllu.parse_incr(cast(TextIO, _Lines(lines))):
            if sentence:
                yield " ".join((sentence.metadata.get("text") or _written_form(sentence)).split()) + "\n"
    except (ParseException, KeyError) as error:
        raise UserError(f"{name} is not valid CoNLL-U ({error}); mend it, or save its words as plain text") from error


class _Lines(io.TextIOBase):
    """Wraps lines as the open file that conllu asks for. conllu only iterates over that file."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = iter(lines)

    def __next__(self) -> str:  # type: ignore[override]
        return next(self._lines) + "\n"


def _written_form(tokens: Iterable[Any]) -> str:
    """Rebuilds from its tokens a sentence that has no `# text` line.

    A token with a range such as 1-2 replaces the words in that range, and one with an id such as 1.1 is left out.
    """
    parts = []
    covered_to = 0
    for token in tokens:
        number = token["id"]
        if isinstance(number, tuple) and number[1] == "-":
            covered_to = number[2]
        elif not isinstance(number, int) or number <= covered_to:
            continue
        has_space = (token.get("misc") or {}).get("SpaceAfter") != "No"
        parts.append(token["form"] + " " * has_space)
    return "".join(parts)

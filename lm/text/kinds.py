"""Tells a file's kind by its extension, and uses libraries to turn workbooks and treebanks into text."""

import csv
import datetime
import io
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from lm.system.errors import UserError
from lm.text.archives import AnyPath
from lm.text.layout import NEWEST_RULES
from lm.text.reading import clean

SHEETS = {".xlsx", ".xlsm"}
PARQUET = ".parquet"
TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", PARQUET, *SHEETS}
TREEBANK = ".conllu"
_AS_TEXT = "save its words as plain text"
_AS_TABLE = "save it as CSV, Parquet or .xlsx"
# Each kind that would be misread as text: what it is called, and the cure.
UNREADABLE = {
    **dict.fromkeys([".srt", ".vtt", ".ass", ".ssa", ".sbv"], ("subtitles", _AS_TEXT)),
    **dict.fromkeys([".html", ".htm", ".xhtml"], ("HTML", _AS_TEXT)),
    **dict.fromkeys([".xml", ".tei", ".eaf", ".sgm", ".sgml"], ("XML or SGML", _AS_TEXT)),
    **dict.fromkeys([".conll", ".conllx", ".mrg", ".vrt"], ("an annotated corpus", f"{_AS_TEXT}, or as CoNLL-U")),
    **dict.fromkeys([".cha", ".textgrid", ".ctm", ".stm"], ("an annotated transcript", _AS_TEXT)),
    **dict.fromkeys([".rtf", ".doc", ".docx", ".odt", ".pdf", ".epub"], ("a formatted document", _AS_TEXT)),
    **dict.fromkeys([".css", ".js", ".yaml", ".yml", ".ipynb"], ("source code or settings", _AS_TEXT)),
    **dict.fromkeys([".xls", ".ods", ".numbers", ".arrow", ".feather"], ("a table in another format", _AS_TABLE)),
    ".tex": ("LaTeX", _AS_TEXT),
}
# These are the names of files that operating systems and editors leave behind.
LITTER = re.compile(r"\..*|~\$.*|.*~|__MACOSX|Thumbs\.db|desktop\.ini")
_COMPRESSION = {".gz", ".bz2", ".xz", ".zst"}
_ROWS_AT_ONCE = 4096


def is_compressed(path: AnyPath) -> bool:
    return Path(path.name.lower()).suffix in _COMPRESSION


def extension_of(path: AnyPath) -> str:
    """Returns the extension in lower case, ignoring that of any compression: `.csv` for `a.CSV.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if is_compressed(path) else name.suffix


def sheet_as_csv(path: AnyPath, rules: int = NEWEST_RULES) -> Iterator[str]:
    """Yields a workbook's first visible sheet as the pieces of a CSV file, with every cell quoted.

    With `rules` below 3, it reads the first sheet even if that is hidden, and does not decode escaped characters.
    """
    rows = _rows_of_sheet(path) if rules >= 3 else _rows_as_stored(path)
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(batch)
        yield clean(text.getvalue().replace("\r\n", "\n").replace("\r", "\n"))


def _rows_of_sheet(path: AnyPath) -> Iterator[list[str]]:
    for values, formulas in zip(_cells_in(path, as_values=True), _cells_in(path, as_values=False), strict=True):
        for value, formula in zip(values, formulas, strict=True):
            # A formula whose saved value is the empty string has the type "str".
            if formula.data_type == "f" and value.value is None and value.data_type != "str":
                raise UserError(
                    f"{path} has a formula with no saved value in cell {formula.coordinate}; "
                    "open it in a spreadsheet program, and save it again"
                )
        yield [_cell_as_text(cell.value) for cell in values]


def _rows_as_stored(path: AnyPath) -> Iterator[list[str]]:
    for cells in _cells_in(path, as_values=True, may_be_hidden=True):
        yield [cell.value if isinstance(cell.value, str) else _cell_as_text(cell.value) for cell in cells]


def _cells_in(path: AnyPath, as_values: bool, may_be_hidden: bool = False) -> Iterator[tuple[Any, ...]]:
    """Yields the rows of the first visible sheet. openpyxl gives a cell's formula or its saved value, but not both."""
    import openpyxl

    with path.open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns of the styles and extensions that it skips
                sheets: list[Any] = openpyxl.load_workbook(file, read_only=True, data_only=as_values).worksheets
            sheet = next((sheet for sheet in sheets if may_be_hidden or sheet.sheet_state == "visible"), sheets[0])
            sheet.reset_dimensions()  # some programs write wrong ones
            yield from sheet.iter_rows()
        except Exception as error:  # zip's, XML's and its own errors have no narrower class in common
            raise UserError(f"{path} is not a workbook that can be read ({error}); save it again, or as CSV") from error


def _cell_as_text(value: object) -> str:
    """Writes a value as Excel does in a CSV file."""
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):  # A character such as an emoji may be escaped as a UTF-16 surrogate pair.
        return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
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

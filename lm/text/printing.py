"""Formats tables for a terminal, Markdown, LaTeX or a spreadsheet. Cells are escaped, so that text stays text."""

import re
from collections.abc import Sequence

# It also matches a treebank's brackets, such as -LRB-.
_NUMBER = re.compile(r"[+-]\.?\d[\d.,]*([eE][+-]?\d+)?%?|[+-]inf|-[lr][rsc]b-", re.IGNORECASE)
_MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|&~$\[\]]|(?<![^\W_])_|_(?![^\W_])")  # _ is harmless inside a word
_LATEX_TEXT = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[*`'"},  # they would join a row's end, or a ligature
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
    }
)


def printable(cell: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(cell))


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def markdown_text(cell: object) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(cell))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(markdown_text, row))} |" for row in [header, *rows]]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def latex_text(cell: object) -> str:
    text = printable(cell).translate(_LATEX_TEXT)
    return re.sub("-(?=-)", "-{}", text)


def latex_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Returns the table as a LaTeX `tabular` that needs no package."""
    heading, *body = [" & ".join(map(latex_text, row)) + r" \\" for row in [header, *rows]]
    begin = r"\begin{tabular}{" + "l" * len(header) + "}"
    return "\n".join([begin, r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"])


def spreadsheet_text(value: object) -> object:
    """Puts ' before text that a spreadsheet would run as a formula. A number, or mere punctuation, runs nothing."""
    if not isinstance(value, str) or not value.lstrip().startswith(tuple("=+-@")):
        return value
    is_harmless = _NUMBER.fullmatch(value.strip()) or not any(map(str.isalnum, value))
    return value if is_harmless else f"'{value}"

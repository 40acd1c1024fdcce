"""`score`: reads text from files, and prints a row of scores for each line or word."""

import argparse
import functools
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from lm.cli import flags
from lm.cli.opening import each_model
from lm.inference import word_table
from lm.inference.alignment import align
from lm.inference.rows import RowWriter
from lm.inference.score import LineScore
from lm.inference.stories import StoryScorer
from lm.inference.trained import TrainedModel
from lm.system.errors import UserError
from lm.text.files import TextFile
from lm.text.layout import Item, Layout
from lm.text.tables import empty_group_error, find_column, value_as_text

_LINES_AT_ONCE = 4096  # this many lines are sorted by length together
_LONGEST_LINE_BY_WORDS = 10_000_000  # characters
_LINE_COLUMNS = ("text", "logprob", "tokens", "oov")
_WORD_COLUMNS = ("line", "word", "surprisal", "entropy", "oov")
_ALIGNED_COLUMNS = ("line", "index", "word", "surprisal", "oov")


class _Line(NamedTuple):
    item: Item
    continues: bool  # whether it belongs to the story of the line before


def add_arguments(parser: ArgumentParser) -> None:
    flags.model_and_backend(parser)
    flags.snapshots(parser)
    flags.encoding(parser)
    flags.json(parser)
    flags.layout(parser).add_argument(
        "--word-column", metavar="NAME", help="score a table that has one word a row, in this column"
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="the files to score; default: standard input")
    parser.add_argument(
        "--words", action="store_true", help="print a row for each token, with its surprisal and entropy in bits"
    )
    parser.add_argument(
        "--align", action="store_true", help="print a row for each space-separated word, as it is written"
    )
    parser.add_argument(
        "--context", action="store_true", help="let each line continue the one before, until a blank line"
    )
    parser.add_argument(
        "--group",
        action="append",
        default=[],
        metavar="COLUMN",
        help="rows with the same value in this column are one text; may be repeated",
    )
    parser.add_argument(
        "--position", metavar="COLUMN", help="with `--word-column`: the column that numbers a text's words"
    )
    parser.add_argument(
        "--text-column",
        metavar="NAME",
        help="with `--position`: the column with the whole text, if some words have no row",
    )
    flags.spell(parser)
    parser.add_argument(
        "--spreadsheet",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="escape text that a spreadsheet would run as a formula; this is the default",
    )
    parser.add_argument("--header", action="store_true", help="print the names of the columns first")
    parser.add_argument(
        "--batch-size",
        type=flags.count,
        default=128,
        metavar="N",
        help="score this many lines at once; default: %(default)s",
    )


def run(args: Namespace) -> None:
    _check_flags(args)
    files = [TextFile.from_argument(argument, args.encoding, args.as_written) for argument in args.files or ["-"]]
    if args.snapshots:
        for file in files:
            file.keep()
    writer = RowWriter(_columns(args), args.json, args.header or args.word_column is not None, args.spreadsheet)
    for lead, trained in each_model(args):
        writer.lead = lead
        if args.word_column is None:
            _print_lines(trained, files, writer, args)
            continue
        columns = word_table.Columns(args.word_column, args.group, args.position, args.text_column)
        for file in files:
            word_table.print_scored(trained, file, columns, writer, args.spell, args.batch_size)


def _check_flags(args: Namespace) -> None:
    if args.text_column is not None and (args.word_column is None or args.position is None):
        raise UserError("--text-column holds the text of a table's words; add --word-column and --position")
    if args.word_column is not None:
        return
    if args.position is not None:
        raise UserError("--position orders a table with one word a row; name its column with --word-column")
    if args.group and not args.context:
        raise UserError("--group says where a context ends; add --context, or use --word-column")
    if args.group and args.column is None and not args.keyed:
        raise UserError("--group names a column of a table; name the text's column too, with --column")


def _columns(args: Namespace) -> tuple[str, ...]:
    if args.word_column is not None:
        return word_table.COLUMNS
    if args.align:
        return _ALIGNED_COLUMNS
    return _WORD_COLUMNS if args.words else _LINE_COLUMNS


def _print_lines(trained: TrainedModel, files: list[TextFile], writer: RowWriter, args: Namespace) -> None:
    if args.column is None:
        writer.start(["id"] if args.keyed else [])
    word_starts = trained.word_starts if args.align else None
    stories = StoryScorer(trained.model, args.batch_size, word_starts)
    number = 0
    for lines in _batches(files, trained.data.layout_to_score(args.prose, args.column, args.keyed), args):
        texts = [line.item.text for line in lines]
        if args.context or word_starts is not None:
            scorer = functools.partial(stories.score, continues=[args.context and line.continues for line in lines])
        else:
            scorer = functools.partial(trained.score_ids, batch_size=args.batch_size, entropy=args.words)
        scores = trained.score_with(scorer, texts, args.spell, are_rows=args.column is not None)
        for line, score in zip(lines, scores, strict=True):
            number += 1
            for row in _rows(trained, number, score, args):
                writer.write(line.item.fields, row)
        sys.stdout.flush()
    writer.start()


def _batches(files: list[TextFile], layout: Layout, args: Namespace) -> Iterator[list[_Line]]:
    for file in files:
        for lines in _lines_of(file, layout, args):
            for first in range(0, len(lines), _LINES_AT_ONCE):
                yield lines[first : first + _LINES_AT_ONCE]


def _lines_of(file: TextFile, layout: Layout, args: Namespace) -> Iterator[list[_Line]]:
    story_before = None
    for items in file.items(layout):
        lines = []
        for item in items:
            if (args.words or args.align) and len(item.text) > _LONGEST_LINE_BY_WORDS:
                flag = "--align" if args.align else "--words"
                raise UserError(
                    f"{file.name} has a line of over {_LONGEST_LINE_BY_WORDS:,} characters, the most that {flag} "
                    "takes; break it into lines, or use --prose"
                )
            story = _story_of(item, args.group, file.name)
            is_paragraph_end = args.prose and not item.text and not item.fields
            if not is_paragraph_end:
                lines.append(_Line(item, continues=story is not None and story == story_before))
            story_before = story
        yield lines


def _story_of(item: Item, groups: list[str], file_name: str) -> list[str] | None:
    """Returns the line's values in the columns `groups`, which identify its story, or None for a blank line."""
    values = [value_as_text(item.fields[find_column(item.fields, name, file_name)], name, file_name) for name in groups]
    if not item.text.strip():
        return None
    story = [value.strip() for value in values]
    if not all(story):
        raise empty_group_error(f"{file_name}, at {item.text[:40]!r}", groups[story.index("")])
    return story


def _rows(trained: TrainedModel, number: int, score: LineScore, args: Namespace) -> list[dict[str, Any]]:
    row: dict[str, Any] = {"text": score.text, "logprob": score.logprob, "tokens": score.tokens, "oov": score.oov}
    if args.align:
        words = [vars(word) for word in align(score, trained.tokenizer)]
    elif args.words and args.json:
        words = _placed_words(trained, score)
    elif args.words:
        words = [word._asdict() for word in score.words]
    else:
        return [row]
    return [row | {"words": words}] if args.json else [{"line": number, **word} for word in words]


def _placed_words(trained: TrainedModel, score: LineScore) -> list[dict[str, Any]]:
    words = [word._asdict() for word in score.words]
    spans = trained.tokenizer.spans(score.text)
    if spans is not None:
        of_eos = (len(score.text), len(score.text))
        for word, (start, end) in zip(words, [*spans, of_eos], strict=True):
            word |= {"start": start, "end": end}
    return words

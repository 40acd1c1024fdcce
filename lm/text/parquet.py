"""Reads a Parquet file with pyarrow, a batch of rows at a time."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lm.system.errors import UserError
from lm.text.archives import AnyPath
from lm.text.reading import clean
from lm.text.tables import find_column, value_as_text

_BUFFER_BYTES = 1 << 20  # Without a buffer, pyarrow reads all of a row group at once.
_BATCH_BYTES = 1 << 20
_MOST_ROWS = 4096


@contextmanager
def _opened(path: AnyPath) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            yield pyarrow.parquet.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{path} is not a Parquet file that can be read ({cause}); fetch it again") from error


def _batches(table: Any, columns: list[str] | None) -> Iterator[Any]:
    """Yields batches of about a megabyte, however long the rows are."""
    size = sum(table.metadata.row_group(number).total_byte_size for number in range(table.num_row_groups))
    rows = _BATCH_BYTES * table.metadata.num_rows // max(size, 1)
    yield from table.iter_batches(min(max(rows, 1), _MOST_ROWS), columns=columns, use_threads=False)


def column_names(path: AnyPath) -> list[str]:
    with _opened(path) as table:
        return list(table.schema_arrow.names)


def texts_in(path: AnyPath, column: str) -> Iterator[list[str]]:
    """Yields the text of each row in batches, and reads no other column."""
    with _opened(path) as table:
        for batch in _batches(table, [find_column(table.schema_arrow.names, column, str(path))]):
            cells = map(_plain, batch.column(0).to_pylist())
            yield [clean(value_as_text(cell, column, str(path))) for cell in cells]


def as_json_lines(path: AnyPath) -> Iterator[str]:
    """Yields the rows as the pieces of a JSON Lines file."""
    with _opened(path) as table:
        for batch in _batches(table, None):
            rows = ({name: _plain(cell, "replace") for name, cell in row.items()} for row in batch.to_pylist())
            yield "".join(json.dumps(row, default=str) + "\n" for row in rows)


def _plain(cell: object, errors: str = "strict") -> object:
    """Decodes a cell that holds bytes, since some programs store strings in a binary column."""
    return cell.decode(errors=errors) if isinstance(cell, bytes) else cell

"""Lets torch's safe loader read a whole model that PyTorch pickled before it had a zip format.

Such a file names each module's class by a persistent id, ("module", class, file, source), and the loader takes ids of
storages only. So each of those ids becomes a call of `class_in`, which the loader checks like any other.
"""

import io
import pickle
import pickletools
from typing import BinaryIO

_PICKLES_BEFORE_THE_MODEL = 3  # a magic number, a version and a description of the machine
_INTEGERS = ("BININT", "BININT1", "BININT2", "LONG1")  # Only a storage's id has one.


def class_in(kind: object, module_class: object, file: object, source: object) -> object:
    return module_class


def without_class_ids(file: BinaryIO) -> BinaryIO:
    """Returns the file with calls in place of those ids. It reads the pickles as data, and runs nothing."""
    content = file.read()
    stream = io.BytesIO(content)
    for _ in range(_PICKLES_BEFORE_THE_MODEL):
        list(pickletools.genops(stream))
    naming = pickle.GLOBAL + f"{__name__}\n{class_in.__name__}\n".encode()
    parts = []
    copied = 0
    tuple_start: int | None = None  # of the last tuple, unless it has an integer
    for operation, _, place in pickletools.genops(stream):
        if operation.name == "MARK":
            tuple_start = place
        elif operation.name in _INTEGERS:
            tuple_start = None
        elif operation.name == "BINPERSID" and tuple_start is not None and place is not None:
            parts += [content[copied:tuple_start], naming, content[tuple_start:place], pickle.REDUCE]
            copied = place + 1
            tuple_start = None
    return io.BytesIO(b"".join([*parts, memoryview(content)[copied:]]))

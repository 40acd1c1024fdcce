"""Lets torch's safe loader read a whole model that was pickled in PyTorch's old format, which is not a zip file.

Such a file names each module's class by a persistent id, ("module", class, file, source). The loader accepts persistent
ids only for storages. So each class id is rewritten as a call of `class_in`, which the loader checks like any other
call.
"""

import io
import pickle
import pickletools
from typing import BinaryIO

_PICKLES_BEFORE_THE_MODEL = 3  # a magic number, a version and a description of the machine
_INTEGERS = ("BININT", "BININT1", "BININT2", "LONG1")  # A storage's id contains an integer, and a class's id does not.


def class_in(kind: object, module_class: object, file: object, source: object) -> object:
    return module_class


def without_class_ids(file: BinaryIO) -> BinaryIO:
    """Returns a copy of the file with each class id replaced by a call of `class_in`. Nothing in the file is run."""
    content = file.read()
    stream = io.BytesIO(content)
    for _ in range(_PICKLES_BEFORE_THE_MODEL):
        list(pickletools.genops(stream))
    naming = pickle.GLOBAL + f"{__name__}\n{class_in.__name__}\n".encode()
    parts = []
    copied = 0
    tuple_start: int | None = None  # where the latest tuple starts, or None if it contains an integer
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

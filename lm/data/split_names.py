"""Tells from the names of files and folders which split they hold."""

import re
import sys
from collections.abc import Sequence
from pathlib import PurePath

from lm.data.documents import parts_below
from lm.system.errors import UserError
from lm.text.archives import AnyPath

NAMES = {"train": {"train", "training"}, "valid": {"valid", "val", "dev", "validation"}, "test": {"test"}}
_EXTENSIONS = {"txt", "text", "tokens", "raw", "gz"}
# An archive or a table is often kept beside the text that was extracted from it. So these extensions count only if a
# split has no plain text file.
_COMPRESSED_EXTENSIONS = {"bz2", "xz", "zst"}
_TABLE_EXTENSIONS = {"csv", "tsv", "jsonl", "json"}
_CONVERTED_EXTENSIONS = {"xlsx", "conllu"}
_KINDS_IN_TURN = (_EXTENSIONS, _COMPRESSED_EXTENSIONS, _TABLE_EXTENSIONS, _CONVERTED_EXTENSIONS)
_ANY_EXTENSION = {"parquet", "snappy", "ndjson", "zip", "tar", "tgz"}.union(*_KINDS_IN_TURN)
_SIZED_FOLDER = re.compile(r"([a-z]+)[_-]\d+[kmb]")  # such as BabyLM's train_10M
_SHARD_NUMBER = re.compile(r"[._-]?(part[._-]?)?\d+([_-]of[_-]\d+(-[0-9a-f]+)?)?(?=\.|$)")
_HELD_OUT_WORD = re.compile(r"(?<![^\W\d_])(test(ing)?|valid(ation)?|val|dev|eval|held[_-]?out)(?=set|data|[\W\d_]|$)")
_WITHIN_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_AFTER_A_SPLITS_NAME = re.compile(r"[._ -]?(set|data|split)?(\..*)?")


def _name_parts(name: str, extensions: set[str]) -> list[str]:
    parts = re.split(r"[._\- ]", name.lower())
    while len(parts) > 1 and parts[-1] in extensions:
        parts.pop()
    return parts


def without_shard_number(path: AnyPath) -> str:
    """Returns the name in lower case without its shard number: train.parquet for train-00000-of-00004.parquet."""
    name = PurePath(path.name.lower())
    return _SHARD_NUMBER.sub("", name.stem) + name.suffix


def candidates(entries: Sequence[AnyPath], split: str) -> list[AnyPath]:
    """Finds train.txt, ptb.train.txt, wiki.train.tokens, Train.TXT, news_train.txt.gz and the like, or else train/."""
    extensions: set[str] = set()
    for more in _KINDS_IN_TURN:
        extensions |= more
        files = [path for path in entries if path.is_file() and _name_parts(path.name, extensions)[-1] in NAMES[split]]
        if files:
            return files
    folders = [path for path in entries if path.is_dir()]
    named = [path for path in folders if path.name.lower() in NAMES[split]]
    return named or [path for path in folders if _SIZED_FOLDER.sub(r"\1", path.name.lower()) in NAMES[split]]


def shards(entries: Sequence[AnyPath], split: str) -> list[AnyPath]:
    """Finds train-00000-of-00004.parquet, train_0.txt, train.parquet, train.zip and the like."""
    files = (path for path in entries if path.is_file())
    return [path for path in files if _name_parts(without_shard_number(path), _ANY_EXTENSION)[-1] in NAMES[split]]


def check_none_is_held_out(documents: Sequence[AnyPath], folder: AnyPath) -> None:
    """Raises an error if a file among the training documents is named like a validation or test split.

    That is so if the split's name is its whole name, as in test.txt. It is also so if another file has the matching
    name for training, as a_test_2 has in a_train_1.
    """
    paths = [[_WITHIN_CAMEL_CASE.sub("_", part).lower() for part in parts_below(folder, path)] for path in documents]
    named = {
        path: parts for path, parts in zip(documents, paths, strict=True) if any(map(_HELD_OUT_WORD.search, parts))
    }
    if len(named) == len(documents):  # If every file has such a name, the user chose them on purpose.
        return
    all_names = {_SHARD_NUMBER.sub("", part) for parts in paths for part in parts}
    for path, parts in named.items():
        if any(_is_a_splits_name(_SHARD_NUMBER.sub("", part), all_names) for part in parts):
            raise UserError(
                f"{path} is named as a validation or test split, and would be trained on; "
                "give the folder that holds train, valid and test, or a glob that leaves it out, or rename it"
            )
    if named:
        print(f"Reading {next(iter(named))} as a document like the others, and not as a split", file=sys.stderr)


def _is_a_splits_name(name: str, all_names: set[str]) -> bool:
    word = _HELD_OUT_WORD.search(name)
    if word is None:
        return False
    before, after = name[: word.start()], name[word.end() :]
    has_twin = any(other.startswith(f"{before}train") for other in all_names)
    return has_twin or (not before and _AFTER_A_SPLITS_NAME.fullmatch(after) is not None)

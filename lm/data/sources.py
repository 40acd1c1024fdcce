"""Finds the text that a data configuration names."""

import glob
from collections.abc import Mapping, Sequence
from pathlib import Path

from lm.data import published, split_names, tasks
from lm.data.config import SPLITS, DataConfig
from lm.data.documents import documents_in, has_text, is_about_the_text, without_outputs
from lm.data.split_names import NAMES, without_shard_number
from lm.system.errors import UserError
from lm.text import kinds
from lm.text.archives import ARCHIVES, AnyPath, open_archive

# The key for text that wordlm splits itself. The sources may also have one held-out split that the user supplied.
WHOLE = "all"
Source = AnyPath | bytes | tuple[AnyPath, ...]


def find_sources(config: DataConfig) -> tuple[Mapping[str, Source], dict[str, str]]:
    """Returns the source of each split, or of WHOLE if the text is yet to be split, and the SHA-256 of each."""
    if config.is_task:
        texts = {split: text for split, text in tasks.texts_of(config).items() if split in SPLITS}
        return texts, {split: _digest(text) for split, text in texts.items()}
    if config.path is None:
        if not config.is_published:
            raise UserError(f"data={config.name} needs data.path=FILE_OR_FOLDER")
        fetch = published.penn_treebank if config.name == "ptb" else published.wikitext2
        return fetch(), published.HASHES[config.name]
    path = Path(config.path)
    sources = _sources_at(path, config)
    hashes = {split: _digest(source) for split, source in sources.items()}
    if config.is_published and hashes != published.HASHES[config.name]:
        raise UserError(f"{path} does not hold the published {config.name} files; use data=text for your own text")
    return sources, hashes


def files_of(source: Source) -> tuple[AnyPath | bytes, ...]:
    return source if isinstance(source, tuple) else (source,)


def files_at(path: Path, key: str, config: DataConfig) -> tuple[AnyPath, ...]:
    """Returns the text files at a path, without looking for splits. `key` names the setting in error messages."""
    if found := [path] if path.exists() else _matches(path)[1]:
        return _documents(found, config)
    raise UserError(f"{key}={path} does not exist; give a text file, a folder or a glob")


def _digest(source: Source) -> str:
    if isinstance(source, tuple):
        return published.digest("".join(map(published.digest, source)).encode())
    return published.digest(source)


def _sources_at(path: Path, config: DataConfig) -> dict[str, Source]:
    if path.is_file() and not _is_archive(path):
        return {WHOLE: path}
    if path.is_file() or path.is_dir():
        folder = path if path.is_dir() else open_archive(path)
        return _splits_under(folder, config) or {WHOLE: _training_text([folder], folder, config)}
    if path.exists():
        problem = "is not a regular file"
    elif sources := _sources_matching(path, config):
        return sources
    else:
        problem = "matches no file" if glob.has_magic(str(path)) else "does not exist"
    raise UserError(f"data.path={path} {problem}; give a text file, a folder or a glob")


def _is_archive(path: AnyPath) -> bool:
    return kinds.extension_of(path) in ARCHIVES


def _matches(pattern: Path) -> tuple[Path, list[AnyPath]]:
    """Returns the folder in which a glob starts, and the files that it matches."""
    root = next(parent for parent in pattern.parents if parent.is_dir())  # its own name may hold a [
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)
    return root, without_outputs((root / name for name in names if (root / name).is_file()), root)


def _sources_matching(pattern: Path, config: DataConfig) -> dict[str, Source] | None:
    root, files = _matches(pattern)
    if not files:
        return None
    named = {split: split_names.shards(files, split) for split in NAMES}
    if config.rules >= 3 and all(named.values()) and sum(map(len, named.values())) == len(files):
        return {split: _documents(paths, config) for split, paths in named.items()}
    return {WHOLE: _training_text(files, root, config)}


def _documents(paths: Sequence[AnyPath], config: DataConfig) -> tuple[AnyPath, ...]:
    """Returns the paths, with each folder or archive replaced by the documents in it."""
    documents: list[AnyPath] = []
    for path in paths:
        if isinstance(path, Path) and path.is_file() and _is_archive(path):
            path = open_archive(path)
        documents += documents_in(path, config) if path.is_dir() else [path]
    return tuple(documents)


def _training_text(paths: Sequence[AnyPath], folder: AnyPath, config: DataConfig) -> tuple[AnyPath, ...]:
    documents = _documents(paths, config)
    if config.rules >= 3:
        split_names.check_none_is_held_out(documents, folder)
    return documents


def _splits_under(folder: AnyPath, config: DataConfig) -> dict[str, Source] | None:
    """Returns the splits in `folder`, or None if it holds plain documents.

    It also looks in a subfolder that is the only entry, and in data/ if no other entry has text.
    """
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    if config.rules < 3:
        return _splits_among(entries, folder, config)
    entries = [
        path for path in entries if not kinds.LITTER.fullmatch(path.name) and not is_about_the_text(path, config)
    ]
    if splits := _splits_among(entries, folder, config):
        return splits
    inner = entries[0] if len(entries) == 1 else folder / "data"
    if not inner.is_dir() or any(has_text(path, config) for path in entries if path != inner):
        return None
    return _splits_under(inner, config)


def _splits_among(entries: list[AnyPath], folder: AnyPath, config: DataConfig) -> dict[str, Source] | None:
    """Returns the source of each split among a folder's entries, or None if they are documents.

    One name that looks like a split's is not always enough: a document may well be called night_train.txt.
    """
    candidates = {split: split_names.candidates(entries, split) for split in NAMES}
    has_plain_name = any(path.name.lower().partition(".")[0] in NAMES["train"] for path in candidates["train"])
    if config.rules >= 3:
        are_shards = not candidates["train"]
        candidates = {split: paths or split_names.shards(entries, split) for split, paths in candidates.items()}
        if entries and entries == candidates["train"]:  # Many data sets have only a training split.
            return {WHOLE: _training_text(entries, folder, config)}
        named = {split: paths for split, paths in candidates.items() if paths}
        if are_shards and "train" in named and len(named) == 2 and sum(map(len, named.values())) == len(entries):
            sources = {split: _text_of_split(split, paths, folder, config) for split, paths in named.items()}
            return {WHOLE: sources.pop("train"), **sources}
    are_most_entries = 2 * sum(map(len, candidates.values())) > len(entries)
    are_complete = all(candidates.values()) and not config.is_prose
    if not (has_plain_name or are_most_entries or are_complete):
        return None
    return {split: _text_of_split(split, paths, folder, config) for split, paths in candidates.items()}


def _text_of_split(split: str, paths: list[AnyPath], folder: AnyPath, config: DataConfig) -> Source:
    if not paths:
        raise UserError(
            f"{folder} has no {split} split; add {split}.txt, or give only the training text as data.path, "
            "as a file or a glob such as 'train*'"
        )
    first, *others = paths
    # such as a.train and b.train
    are_parts = all(path.is_file() and path.name.rpartition(".")[2] in NAMES[split] for path in paths)
    are_shards = config.rules >= 3 and len(set(map(without_shard_number, paths))) == 1
    if others and not (are_parts or are_shards):
        names = " and ".join(path.name for path in paths[:4])
        raise UserError(f"{folder} has more than one {split} split, {names}; keep only one")
    if not others and first.is_file() and not _is_archive(first):
        return first
    if (first / "text").is_file():  # A Kaldi data folder keeps its transcripts in this file.
        return first / "text"
    return _training_text(paths, folder, config) if split == "train" else _documents(paths, config)

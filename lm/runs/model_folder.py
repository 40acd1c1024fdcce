"""A saved model: config.json, weights.safetensors and the vocabulary's files. Nothing in it is ever executed.

It is meant for sharing, so it holds no word outside the vocabulary, and no path.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lm.data.config import DataConfig
from lm.data.splitters import pieces
from lm.data.vocabulary import EXTRA_FILES, TOKENIZER_FILE, Vocabulary
from lm.model import Architecture, LanguageModel, sizes
from lm.rnn import naming
from lm.runs import provenance, text_paths
from lm.runs.finding import named_folder
from lm.runs.migrations import settings as migrations
from lm.system import atomic, memory, validation
from lm.system.digests import hash_of_file
from lm.system.errors import UserError, newer_format
from lm.system.fields import Count
from lm.system.outputs import JSON, Kind, move_files

FORMAT_VERSION = 7
WEIGHTS = "weights.safetensors"
SNAPSHOTS = "snapshots"  # in a run folder
_OWN_FILES = {"config.json", WEIGHTS, "vocab.txt", *EXTRA_FILES}
_DESCRIPTION = Kind("a model by wordlm", JSON)
BackendName = Literal["fused", "cudnn", "unrolled"]


@dataclass(frozen=True)
class Description:
    """The content of a saved model's config.json."""

    format_version: Count
    architecture: Architecture
    data: DataConfig
    token_hashes: dict[str, str]  # of each split's ids, to notice text that has changed
    vocabulary_hash: str
    backend: BackendName  # the one it was trained on
    extra_files: dict[str, str] = dataclasses.field(default_factory=dict)  # the vocabulary's, with their hashes
    weights_hash: str | None = None  # None before format 6
    code_hashes: dict[str, str | None] = dataclasses.field(default_factory=dict)  # of the user's parts, by import path


def distinct_weights(model: LanguageModel) -> dict[str, Tensor]:
    """Returns the model's weights and saved buffers by name. A tied matrix appears once, as the embedding."""
    saved = model.state_dict()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.detach() for name, tensor in tensors if name in saved}


def save(
    folder: Path, model: LanguageModel, vocabulary: Vocabulary, data: DataConfig, token_hashes: dict[str, str]
) -> None:
    """Replaces the model in `folder` as a whole. Other files that the user has put there stay."""
    if (part := model.changed_part()) is not None:
        raise UserError(
            f"the network's {part} is not the one that its settings build, so lm.load could not open the model; "
            "keep it in a checkpoint, or put the original back"
        )
    vocabulary = _for_sharing(vocabulary)
    text_paths.remember(token_hashes, data.path)
    data = dataclasses.replace(data, path=None, tokenizer_model=None, also={})
    fields = {field.name: getattr(model.architecture, field.name) for field in dataclasses.fields(Architecture)}
    description = {
        "format_version": FORMAT_VERSION,
        "architecture": fields,
        "data": dataclasses.asdict(data),
        "token_hashes": token_hashes,
        "vocabulary_hash": vocabulary.digest(),
        "backend": model.backend,
        "extra_files": vocabulary.extra_hashes(),
        "code_hashes": {path: provenance.code_hash(path) for path in model.architecture.imported_paths},
    }
    new = folder.with_name(f".{folder.name}.new")
    shutil.rmtree(new, ignore_errors=True)  # A save that was killed may have left a partial file there.
    try:
        vocabulary.save(new / "vocab.txt")
        _write_weights(new / WEIGHTS, model)
        with contextlib.suppress(OSError):  # Some network drives have no modes.
            shutil.copymode(new / "vocab.txt", new / WEIGHTS)  # safetensors lets only the owner read its file.
        description["weights_hash"] = hash_of_file(new / WEIGHTS)
        with atomic.replacing(new / "config.json") as file:
            file.write(_DESCRIPTION.sealed(json.dumps(description, indent=2).encode()))
        _put_in_place(new, folder)
    finally:
        shutil.rmtree(new, ignore_errors=True)


def _write_weights(path: Path, model: LanguageModel) -> None:
    """Writes the weights straight to the file. Serialising them to bytes first would need two more copies in memory."""
    # GPU weights are copied because cuDNN keeps a layer's weights in one shared buffer, which safetensors refuses.
    weights = {name: each.to("cpu", copy=each.is_cuda).contiguous() for name, each in distinct_weights(model).items()}
    try:
        safetensors.torch.save_file(weights, path)
    except safetensors.SafetensorError as error:
        if found := re.search(r"os error (\d+)", str(error)):
            number = int(found[1])
            raise OSError(number, os.strerror(number), str(path)) from error
        raise
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _put_in_place(new: Path, folder: Path) -> None:
    """Replaces the model in `folder` with the one in `new`, by renaming the folders.

    If `folder` is empty or is the current directory, the files are moved instead, so that the user's shell stays valid.
    """
    old = folder.with_name(f".{folder.name}.old")
    if not any(folder.glob("*")) or folder.resolve() == Path.cwd():
        outdated = [name for name in EXTRA_FILES if not (new / name).exists()]
        move_files(new, folder)
        for name in outdated:
            (folder / name).unlink(missing_ok=True)
    else:
        shutil.rmtree(old, ignore_errors=True)
        os.replace(folder, old)
        os.replace(new, folder)
    for path in old.glob("*"):
        if path.name not in _OWN_FILES:
            os.replace(path, folder / path.name)
    shutil.rmtree(old, ignore_errors=True)


def _for_sharing(vocabulary: Vocabulary) -> Vocabulary:
    model = vocabulary.tokenizer_model
    return Vocabulary(vocabulary.words, {} if model is None else {TOKENIZER_FILE: pieces.without_origins(model)})


def locate(run: str | os.PathLike[str]) -> Path:
    """Returns the model folder, given either that folder or its run folder."""
    path = named_folder(run, with_model=True)
    if (path / "model.safetensors").is_file() and not (path / WEIGHTS).exists():
        raise UserError(f"{path} is a folder for Hugging Face's transformers; give the run that it was exported from")
    for folder in (path / "model", path, path / ".model.old"):  # .model.old remains if `save` was killed midway
        if any((folder / name).is_file() for name in ("config.json", WEIGHTS)):
            return folder
    if (path / "config.yaml").is_file():
        raise UserError(f"{path} has not saved a model yet; finish it with `train.py resume={path}`")
    raise UserError(f"{path} holds no model; give a run folder or its model/")


def run_of(folder: Path) -> Path | None:
    """Returns the run that holds this model or snapshot, or None for a model that stands alone."""
    parent = folder.resolve().parent
    run = parent.parent if parent.name == SNAPSHOTS else parent
    is_the_runs = folder.resolve().name in ("model", ".model.old") or parent.name == SNAPSHOTS
    return run if is_the_runs and (run / "config.yaml").is_file() else None


def snapshots_of(run: Path) -> dict[int, Path]:
    """Returns a run's snapshots by their counts of tokens, in order."""
    folders = (weights.parent for weights in (run / SNAPSHOTS).glob(f"*/{WEIGHTS}"))
    found = {int(folder.name): folder for folder in folders if folder.name.isdecimal()}
    return dict(sorted(found.items()))


def _damaged(path: Path, why: str | Exception) -> UserError:
    if isinstance(why, FileNotFoundError):
        why = "missing"
    return UserError(f"{path} is damaged ({why}); restore it from a copy, or save it again with `train.py resume=RUN`")


def _mismatch(path: Path, description: Description, why: str) -> UserError:
    if own_parts := description.architecture.own_parts:
        return UserError(f"{path} does not fit {', '.join(own_parts)} ({why}); restore that code as it was in training")
    if description.architecture.has_module_cell:
        trained = description.architecture.cell
        return UserError(f"{path} does not fit the module that was named; name {trained}, as it was in training")
    return _damaged(path, why)


def describe(folder: Path) -> Description:
    path = folder / "config.json"
    try:
        values = json.loads(path.read_bytes())
        version = values["format_version"]
        values.pop("sha256", None)  # This checksum is used only to decide whether the file may be overwritten.
        if version <= FORMAT_VERSION:
            description = validation.parse(Description, migrations.model_description(values))
            if description.architecture.cell_equations is not None:
                naming.known_cell(description.architecture.cell, description.architecture.cell_equations)
            return description
    except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError, UserError) as error:
        raise _damaged(path, error) from error
    raise newer_format(path, version, FORMAT_VERSION)


def load_vocabulary(folder: Path, description: Description) -> Vocabulary:
    path = folder / "vocab.txt"
    try:
        vocabulary = Vocabulary.load(path, [name for name in EXTRA_FILES if name in description.extra_files])
    except FileNotFoundError as error:
        raise _damaged(Path(error.filename), error) from error
    except ValueError as error:
        raise _damaged(path, error) from error
    for name, digest in vocabulary.extra_hashes().items():
        if digest != description.extra_files[name]:
            raise _damaged(folder / name, "it is not the one that the model was trained with")
    if description.data.has_pieces and vocabulary.tokenizer_model is None:
        raise _damaged(folder / "config.json", "it names no tokenizer file")
    if vocabulary.digest() != description.vocabulary_hash:
        raise _damaged(path, "it is not the vocabulary that the model was trained with")
    return vocabulary


def load_model(folder: Path, description: Description, vocab_size: int, backend: str) -> LanguageModel:
    path = folder / WEIGHTS
    weight_bytes = 4 * sizes.count_weights(sizes.outline(description.architecture, vocab_size))
    try:
        if weight_bytes > path.stat().st_size:
            raise _mismatch(path, description, "it is too short for the model in config.json")
        memory.require(2 * weight_bytes, f"the model in {folder}", "use a machine with more memory")
        weights = safetensors.torch.load_file(path)
    except (FileNotFoundError, safetensors.SafetensorError) as error:
        raise _damaged(path, error) from error
    with torch.random.fork_rng(devices=[]):
        model = LanguageModel(description.architecture, vocab_size, backend)
    own = distinct_weights(model)
    learned = dict(model.named_parameters())
    for name in own | weights:
        if name not in own or name not in weights or own[name].shape != weights[name].shape:
            raise _mismatch(path, description, f"{name} does not match config.json")
        if name in learned and not weights[name].isfinite().all():  # a buffer may be a mask of infinities
            raise _damaged(path, f"{name} is not finite")
        own[name].copy_(weights[name])
    if description.weights_hash not in (None, hash_of_file(path)):
        raise _damaged(path, "it does not match the checksum in config.json")
    return model.eval()


def check_replaceable(folder: Path) -> None:
    """Refuses a folder that holds anything but a model, because `save` replaces a folder as a whole."""
    if not folder.exists():
        return
    found = {path.name for path in folder.iterdir()} if folder.is_dir() else {folder.name}
    if found and found | set(EXTRA_FILES) != _OWN_FILES:
        raise UserError(f"{folder} holds something other than a model, which saving would replace; give a new folder")


def is_as_saved(folder: Path) -> bool:
    """Returns whether the folder's model has checksums and still matches them."""
    try:
        description = describe(folder)
        load_vocabulary(folder, description)
    except UserError:
        return False
    return _DESCRIPTION.has_written(folder / "config.json") and description.weights_hash == hash_of_file(
        folder / WEIGHTS
    )

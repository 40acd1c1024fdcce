"""Writes a Hugging Face folder, and keeps it only if it gives wordlm's own ids and log-probabilities."""

import importlib
import os
import random
import shutil
import sys
import tempfile
import types
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import safetensors.torch
import torch

from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS, EOS_ID, UNK, Vocabulary
from lm.export.hf.card import is_unedited, model_card
from lm.export.hf.deriving import Derived, derive
from lm.model import LanguageModel
from lm.runs.model_folder import WEIGHTS, Description
from lm.system import atomic
from lm.system.errors import UserError

try:
    import transformers

    from lm.export.hf.tokenizing import fast_tokenizer
except ImportError as error:
    raise UserError("this export needs the transformers package; run `pip install transformers`") from error

_MODELING = "modeling_wordlm"
_TOLERANCE = 1e-3  # in a log-probability
_CHECKED_LINES = 200
_CHECKED_STEPS = 40
_AWKWARD_LINES = ("The  cat\u2019s 3.5 \u201cdogs\u201d, e.g. na\u00efve!", "don't <unk> (well-known); \u4e2d\u6587")
# Tools cut a text at this length. The network has no limit, but its logits for a longer one might not fit in memory.
_POSITIONS = 4096


class Source(NamedTuple):
    """Holds the model that is exported."""

    network: LanguageModel
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    description: Description
    folder: Path


def export_hf(source: Source, folder: Path, force: bool = False) -> None:
    folder = folder.expanduser().resolve()
    _check_may_write(folder, force)
    tokenizer = fast_tokenizer(source.description.data, source.vocabulary, source.tokenizer.tidier)
    derived = derive(source.network)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        new = Path(scratch) / "new"
        atomic.write_text(new / "tokenizer.json", tokenizer.to_str(pretty=True))
        _write_the_rest(new, source, derived)
        _check_ids(new, source)
        _check_probabilities(new, source.network)
        if not folder.exists():
            os.replace(new, folder)
            return
        for path in new.iterdir():  # the user's other files there stay
            os.replace(path, folder / path.name)


def _check_may_write(folder: Path, force: bool) -> None:
    if folder.is_file() or any((folder / name).exists() for name in (WEIGHTS, "config.yaml")):
        raise UserError(f"{folder} is a file, a run or one of wordlm's own models; give a new folder")
    is_an_export = (folder / f"{_MODELING}.py").is_file()
    if any(folder.glob("*")) and not is_an_export and not force:
        raise UserError(f"{folder} holds something other than an export by wordlm; give a new folder, or add --force")
    card = folder / "README.md"
    if card.is_file() and not is_unedited(card) and not force:
        raise UserError(f"{card} has been edited, and would be replaced; move it aside, or add --force")


def _write_the_rest(folder: Path, source: Source, derived: Derived) -> None:
    special_ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], EOS_ID)
    classes = {"AutoConfig": "WordlmConfig", "AutoModel": "WordlmModel", "AutoModelForCausalLM": "WordlmForCausalLM"}
    config = {
        "model_type": "wordlm",
        "architectures": [classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{_MODELING}.{name}" for auto, name in classes.items()},
        "dtype": "float32",
        "vocab_size": len(source.vocabulary),
        "hidden_size": source.network.architecture.head_width,
        "num_hidden_layers": source.network.architecture.num_layers,
        "max_position_embeddings": _POSITIONS,
        "use_cache": True,
        **special_ids,
        "state_widths": derived.state_widths,
        "tensors": {
            name: [list(each.shape), str(each.dtype).removeprefix("torch.")] for name, each in derived.weights.items()
        },
    }
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(["bos_token", "eos_token", "pad_token"], EOS),
        "unk_token": UNK,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    atomic.write_json(folder / "config.json", config)
    atomic.write_json(folder / "tokenizer_config.json", tokenizer_config)
    atomic.write_text(folder / "step_wordlm.py", derived.source)
    atomic.write_text(folder / "README.md", model_card(source.network, source.description, source.folder))
    shutil.copyfile(Path(__file__).with_name(f"{_MODELING}.py"), folder / f"{_MODELING}.py")
    with atomic.replacing(folder / "model.safetensors") as file:
        weights = {
            name: weight.clone(memory_format=torch.contiguous_format) for name, weight in derived.weights.items()
        }
        file.write(safetensors.torch.save(weights, {"format": "pt"}))


def _check_ids(folder: Path, source: Source) -> None:
    exported = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    generator = random.Random(0)
    words = [word for word in source.vocabulary.words[2:] if "<" not in word] or [UNK]  # not bytes, and not marks
    drawn = ("".join(source.tokenizer.join(generator.choices(words, k=8))) for _ in range(_CHECKED_LINES))
    for line in (*_AWKWARD_LINES, *drawn):
        if exported(line)["input_ids"] != [EOS_ID, *source.vocabulary.encode(source.tokenizer.words(line))]:
            raise UserError(f"a tokenizer.json cannot split {line!r} as this model does; export with --onnx instead")


@torch.no_grad()
def _check_probabilities(folder: Path, network: LanguageModel) -> None:
    """Compares two rows, of which the second is padded on the left. They repeat words, so that a pointer counts."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(min(network.vocab_size, _CHECKED_STEPS), (2, _CHECKED_STEPS), generator=generator)
    mask = torch.ones_like(ids)
    mask[1, : _CHECKED_STEPS // 2] = 0
    with _new_classes(folder) as classes:
        found = classes.WordlmForCausalLM.from_pretrained(folder)(ids, mask).logits
    for row, is_real in enumerate(mask.bool()):
        expected, _ = network.log_probabilities(network(ids[row, is_real][:, None].to(network.device)))
        if not torch.allclose(found[row, is_real], expected[:, 0].cpu(), rtol=0, atol=_TOLERANCE):
            raise UserError("the export's log-probabilities are not wordlm's, so it was not kept; try --onnx instead")


@contextmanager
def _new_classes(folder: Path) -> Iterator[Any]:
    """Imports the source that has just been written, and leaves no trace of it in the folder or in any cache."""
    package = types.ModuleType("wordlm_export")
    package.__path__ = [str(folder)]
    showed_progress = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    sys.modules[package.__name__] = package
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield importlib.import_module(f"{package.__name__}.{_MODELING}")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == package.__name__]:
            del sys.modules[name]
        if showed_progress:
            transformers.logging.enable_progress_bar()

"""Writes a Hugging Face folder, and keeps it only if it gives wordlm's own ids and log-probabilities."""

import importlib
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
from lm.export.hf.card import model_card
from lm.export.hf.deriving import Derived, derive
from lm.model import LanguageModel
from lm.model.predicting import has_state
from lm.runs.model_folder import WEIGHTS, Description
from lm.system import atomic
from lm.system.digests import short_hash
from lm.system.errors import UserError
from lm.system.outputs import OutputFolder

try:
    import transformers

    from lm.export.hf.tokenizing import fast_tokenizer, padding_of, word_start_of
except ImportError as error:
    raise UserError("this export needs the transformers package; run `pip install transformers`") from error

_TOKENIZATION = "tokenization_wordlm"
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
    if folder.is_file() or any((folder / name).exists() for name in (WEIGHTS, "config.yaml")):
        raise UserError(f"{folder} is a file, a run or one of wordlm's own models; give a new folder")
    output = OutputFolder(folder, "an export by wordlm", force)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        new = Path(scratch) / "new"
        _write_tokenizer(new, source)
        derived = derive(source.network)
        module = _write_code(new, derived)
        _write_model(new, source.network, derived, module)
        atomic.write_text(new / "README.md", model_card(source.network, source.description, source.folder))
        _check_ids(new, source)
        _check_probabilities(new, module, source.network)
        output.take(new)


def _write_code(folder: Path, derived: Derived) -> str:
    """Writes the folder's Python modules, and returns the name of the one that defines the model.

    transformers caches a module under the folder's base name and the module's name. The model's and the step's modules
    therefore have a hash of their code in their names, so that two exports cannot collide.
    """
    modeling = Path(__file__).with_name("modeling_wordlm.py").read_text(encoding="utf-8")
    suffix = short_hash([derived.source, modeling])
    atomic.write_text(folder / f"step_wordlm_{suffix}.py", derived.source)
    atomic.write_text(
        folder / f"modeling_wordlm_{suffix}.py", modeling.replace(".step_wordlm ", f".step_wordlm_{suffix} ")
    )
    shutil.copyfile(Path(__file__).with_name(f"{_TOKENIZATION}.py"), folder / f"{_TOKENIZATION}.py")
    return f"modeling_wordlm_{suffix}"


def _write_model(folder: Path, network: LanguageModel, derived: Derived, module: str) -> None:
    weights = {name: weight.clone(memory_format=torch.contiguous_format) for name, weight in derived.weights.items()}
    table = weights.pop("w_embedding_weight")
    classes = {"AutoConfig": "WordlmConfig", "AutoModel": "WordlmModel", "AutoModelForCausalLM": "WordlmForCausalLM"}
    config = {
        "model_type": "wordlm",
        "architectures": [classes["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{module}.{name}" for auto, name in classes.items()},
        "dtype": "float32",
        "vocab_size": network.vocab_size + 1,
        "embedding_size": network.architecture.input_width,
        "hidden_size": network.architecture.head_width,
        "num_hidden_layers": network.architecture.num_layers,
        "max_position_embeddings": _POSITIONS,
        "use_cache": True,
        "bos_token_id": EOS_ID,
        "eos_token_id": EOS_ID,
        "pad_token_id": network.vocab_size,
        "head_reads_ids": has_state(network.head),
        "state_widths": derived.state_widths,
        "tensors": {name: [list(each.shape), str(each.dtype).removeprefix("torch.")] for name, each in weights.items()},
        "learnt_tensors": [name for name in derived.learnt if name in weights],
    }
    atomic.write_json(folder / "config.json", config)
    # The added row is the embedding of the padding token.
    weights["embedding.weight"] = torch.cat([table, torch.zeros_like(table[:1])])
    with atomic.replacing(folder / "model.safetensors") as file:
        file.write(safetensors.torch.save(weights, {"format": "pt"}))


def _write_tokenizer(folder: Path, source: Source) -> None:
    data = source.description.data
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "auto_map": {"AutoTokenizer": [None, f"{_TOKENIZATION}.PreTrainedTokenizerFast"]},
        "bos_token": EOS,
        "eos_token": EOS,
        "unk_token": UNK,
        "pad_token": padding_of(source.vocabulary),
        "word_start": word_start_of(data),
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    tokenizer = fast_tokenizer(data, source.vocabulary, source.tokenizer.tidier)
    atomic.write_text(folder / "tokenizer.json", tokenizer.to_str(pretty=True))
    atomic.write_json(folder / "tokenizer_config.json", config)


def _check_ids(folder: Path, source: Source) -> None:
    exported = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    generator = random.Random(0)
    words = [word for word in source.vocabulary.words[2:] if "<" not in word] or [UNK]  # not bytes, and not marks
    drawn = ("".join(source.tokenizer.join(generator.choices(words, k=8))) for _ in range(_CHECKED_LINES))
    for line in (*_AWKWARD_LINES, *drawn):
        if exported(line)["input_ids"] != [EOS_ID, *source.vocabulary.encode(source.tokenizer.words(line))]:
            raise UserError(f"a tokenizer.json cannot split {line!r} as this model does; export with --onnx instead")


@torch.no_grad()
def _check_probabilities(folder: Path, module: str, network: LanguageModel) -> None:
    """Compares two rows, of which the second is padded on the left. They repeat words, so that a pointer counts."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(min(network.vocab_size, _CHECKED_STEPS), (2, _CHECKED_STEPS), generator=generator)
    mask = torch.ones_like(ids)
    mask[1, : _CHECKED_STEPS // 2] = 0
    with _new_classes(folder, module) as classes:
        found = classes.WordlmForCausalLM.from_pretrained(folder)(ids, mask).logits[..., :-1]
    for row, is_real in enumerate(mask.bool()):
        expected, _ = network.log_probabilities(network(ids[row, is_real][:, None].to(network.device)))
        if not torch.allclose(found[row, is_real], expected[:, 0].cpu(), rtol=0, atol=_TOLERANCE):
            raise UserError("the export's log-probabilities are not wordlm's, so it was not kept; try --onnx instead")


@contextmanager
def _new_classes(folder: Path, module: str) -> Iterator[Any]:
    """Imports the source that has just been written, and leaves no trace of it in the folder or in any cache."""
    package = types.ModuleType("wordlm_export")
    package.__path__ = [str(folder)]
    showed_progress = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    sys.modules[package.__name__] = package
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True):
            yield importlib.import_module(f"{package.__name__}.{module}")
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == package.__name__]:
            del sys.modules[name]
        if showed_progress:
            transformers.logging.enable_progress_bar()

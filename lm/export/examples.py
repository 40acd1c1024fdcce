"""Imports a model of pytorch/examples' word_language_model: an embedding, PyTorch's recurrent layers and a decoder."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lm.data.batches import sample_window
from lm.data.corpus import Corpus
from lm.data.vocabulary import UNK_ID
from lm.export import old_pickles
from lm.model import Architecture, LanguageModel, sizes
from lm.system import memory
from lm.system.errors import UserError

PLAIN_CELLS = ("rnn_tanh", "rnn_relu")
_CELLS_BY_GATES = {4: "lstm", 3: "gru"}
_EMBEDDING, _HEAD, _BIAS = "encoder.weight", "decoder.weight", "decoder.bias"
_LAYOUT = "give a model of pytorch/examples' word_language_model, with encoder, rnn and decoder"
_UNLIKELY = 10.0  # an added word's logit lies this far below the mean one
_SURPRISE = 0.5  # how far a model's loss on its own training text may exceed its entropy, in nats per token
# What a whole pickled model names. Each becomes an empty class of ours, so that nothing of theirs runs.
_CLASSES = (
    *("model.RNNModel", "__main__.RNNModel"),
    *(f"torch.nn.modules.rnn.{name}" for name in ("LSTM", "GRU", "RNN")),
    *(f"torch.nn.modules.{name}" for name in ("sparse.Embedding", "linear.Linear", "dropout.Dropout")),
    "torch.nn.backends.thnn._get_thnn_function_backend",  # Up to PyTorch 1.2, every pickled module refers to this.
)
_NUMBER_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class SavedModel:
    """Holds the weights that a file has, by their names there, and the shape that they imply."""

    def __init__(self, path: Path, cell: str | None) -> None:
        self.path = path
        content = _load(path)
        self._weights = _weights_in(content)
        if not all(self._has_matrix(name) for name in (_EMBEDDING, _HEAD, "rnn.weight_hh_l0")):
            raise UserError(f"{path} holds something else than an embedding, recurrent layers and a decoder; {_LAYOUT}")
        for name, weight in self._weights.items():
            if weight.dtype not in _NUMBER_TYPES:
                raise UserError(f"{name} in {path} is {weight.dtype}; give the model as it was before it was quantised")
        self.words, embedding_size = self._weights[_EMBEDDING].shape
        rows, hidden_size = self._weights["rnn.weight_hh_l0"].shape
        weights = sum(weight.numel() for weight in self._weights.values())
        memory.require(12 * weights, f"the model in {path}", "use a machine with more memory")
        self.architecture = Architecture(
            cell=self._cell(rows // hidden_size, _nonlinearity_in(content), cell),
            hidden_size=hidden_size,
            embedding_size=embedding_size,
            num_layers=sum(re.fullmatch(r"rnn\.weight_hh_l\d+", name) is not None for name in self._weights),
            tied=torch.equal(self._weights[_EMBEDDING], self._weights[_HEAD]),
        )
        self._check_weights()

    def _has_matrix(self, name: str) -> bool:
        return name in self._weights and self._weights[name].dim() == 2 and self._weights[name].numel() > 0

    def _cell(self, gates: int, nonlinearity: str | None, given: str | None) -> str:
        found = _CELLS_BY_GATES.get(gates) or (nonlinearity and f"rnn_{nonlinearity}")
        if gates != 1 and gates not in _CELLS_BY_GATES:
            raise UserError(f"{self.path} has a recurrent layer that is no LSTM, GRU or plain RNN; {_LAYOUT}")
        if found and given not in (None, found):
            raise UserError(f"the cell in {self.path} is {found}, not {given}; drop --cell")
        cell = found or given
        if cell is None or (gates == 1 and cell not in PLAIN_CELLS):
            raise UserError(
                f"{self.path} has a plain RNN, and does not say whether it is tanh or ReLU; "
                f"give --cell {' or --cell '.join(PLAIN_CELLS)}"
            )
        return cell

    def _check_weights(self) -> None:
        expected = {
            _their_name(name): own.shape
            for name, own in sizes.outline(self.architecture, self.words).state_dict().items()
        }
        for name in expected | self._weights:
            if name not in self._weights or self._weights[name].shape != expected.get(name):
                fault = "lacks" if name not in self._weights else "has an unexpected"
                raise UserError(f"{self.path} {fault} {name}; {_LAYOUT}")
            if not self._weights[name].isfinite().all():
                raise UserError(f"{name} in {self.path} is not all finite numbers; give a model that has not diverged")

    def network(self, ids: list[int | None], backend: str = "fused") -> LanguageModel:
        """Returns the network whose nth word has the file's id `ids[n]`. Both biases of each layer are kept.

        A word that the file lacks is read as the mean word, and is too unlikely to take anything from the others.
        """
        weights = {name: weight.float() for name, weight in self._weights.items()}
        rows = torch.tensor([self.words if index is None else index for index in ids])
        for name in (_EMBEDDING, _HEAD, _BIAS):
            added = weights[name].mean(0, keepdim=True) - (_UNLIKELY if name == _BIAS else 0)
            weights[name] = torch.cat([weights[name], added])[rows]
        with torch.random.fork_rng(devices=[]):
            network = LanguageModel(self.architecture, len(ids), backend)
        network.load_state_dict({name: weights[_their_name(name)] for name in network.state_dict()})
        return network


@torch.no_grad()
def has_added_unknown_word(network: LanguageModel) -> bool:
    """Returns whether <unk> is still the untrained placeholder that `SavedModel.network` added on import."""
    if not network.architecture.is_classic:
        return False
    for name in ("head.bias", "embedding.weight"):
        rows = network.get_parameter(name)
        mean_of_others = (rows.sum(0) - rows[UNK_ID]) / (len(rows) - 1)
        if not torch.allclose(rows[UNK_ID], mean_of_others - (_UNLIKELY if name == "head.bias" else 0), atol=1e-4):
            return False
    return True


@torch.no_grad()
def is_confidently_wrong(network: LanguageModel, corpus: Corpus) -> bool:
    """Returns whether the network's loss on the training text suggests that its word ids have been mixed up.

    The loss must be above a unigram model's, and well above the entropy of the network's own predictions. A network
    that is merely undertrained has a loss close to that entropy.
    """
    window = sample_window(corpus.ids["train"])
    scores, _ = network.token_scores(network.eval()(window.inputs), window.targets, entropy=True)
    loss, expected_loss = scores.mean((0, 1)).tolist()
    frequencies = corpus.counts[window.targets.numpy()] / corpus.counts.sum()
    return bool(loss > max(-np.log(frequencies).mean(), expected_loss + _SURPRISE))


def _their_name(ours: str) -> str:
    return ours.replace("embedding.", "encoder.").replace("head.", "decoder.")


class _Empty:
    """Stands in for a class that the file names. It only takes its attributes."""


def _load(path: Path) -> Any:
    allowed: list[Any] = [old_pickles.class_in, *((type("StandIn", (_Empty,), {}), name) for name in _CLASSES)]
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(allowed):
        try:
            readable = old_pickles.without_class_ids(file) if file.peek(1).startswith(pickle.PROTO) else file
            return torch.load(readable, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # a file of another kind can fail in any way
            named = re.search(r"GLOBAL ([\w.]+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
    if named is None:
        raise UserError(f"{path} is not a file that torch.save wrote, or is cut short; give a state_dict")
    if "Transformer" in named[1] or "Positional" in named[1]:
        raise UserError(f"{path} holds a Transformer, which cannot be imported; give an LSTM, a GRU or a plain RNN")
    raise UserError(f"loading {path} would run {named[1]}, so it is refused; give the model's state_dict")


def _weights_in(content: Any, prefix: str = "", depth: int = 0) -> dict[str, Tensor]:
    """Returns the tensors of a state dictionary, or those that a whole model would put in one."""
    if isinstance(content, _Empty) and depth < 2:
        found = _weights_in(vars(content).get("_parameters"), prefix)
        modules = vars(content).get("_modules")
        for name, module in modules.items() if isinstance(modules, Mapping) else ():
            found |= _weights_in(module, f"{prefix}{name}.", depth + 1)
        return found
    if not isinstance(content, Mapping):
        return {}
    dense = {name: v for name, v in content.items() if isinstance(v, Tensor) and v.layout == torch.strided and v.is_cpu}
    return {f"{prefix}{name}": value.detach() for name, value in dense.items()}


def _nonlinearity_in(content: Any) -> str | None:
    kind = vars(content).get("rnn_type") if isinstance(content, _Empty) else None
    return {"RNN_TANH": "tanh", "RNN_RELU": "relu"}.get(kind) if isinstance(kind, str) else None

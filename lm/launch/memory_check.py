"""Refuses a run that would not fit in memory, before its weights are allocated and again before it trains."""

import dataclasses

import torch
from torch import Tensor

from lm.data.corpus import Corpus
from lm.data.sources import WHOLE, files_of, find_sources
from lm.model import LanguageModel, sizes
from lm.ops.sampling import Candidates
from lm.rnn.definition import DefinedCell
from lm.runs.settings import flatten
from lm.system import memory
from lm.text.files import TextFile
from lm.training.config import Config, Recipe
from lm.training.epochs import LineEpochs

_GATES_OF_A_MODULE = 4  # a guess
_MOST_MEASURED_STEPS = 128
_USUAL_MLP = 4  # times the width


def check_memory(
    config: Config, corpus: Corpus, optimizer_copies: int, device: torch.device, network: LanguageModel | None = None
) -> None:
    """Checks the weights and the activations. Given the `network`, it measures the latter in place of estimating."""
    recipe = config.model
    vocab_size = len(corpus.vocabulary)
    streams = recipe.batch_size // config.trainer.world_size
    if config.data.by_line:
        steps, streams = LineEpochs(config, corpus).batches.largest(config.trainer.world_size)
        recipe = dataclasses.replace(recipe, bptt=steps)
    outline = sizes.outline(recipe, vocab_size)
    weights = sizes.count_weights(outline)
    copies = 2 + optimizer_copies  # the weights and their gradients
    if recipe.average != "none":
        copies += 1
    if network is None:
        state = 4 * sum(part.numel() for part in outline.initial_state(1))
        stream_bytes = state + recipe.bptt * _estimated_token_bytes(recipe)
    else:
        copies -= 1  # the weights have their memory already
        stream_bytes = _measured_stream_bytes(recipe, network)
    needed = 4 * weights * copies + streams * stream_bytes
    what = f"training {weights:,} weights (a vocabulary of {vocab_size:,})"
    cure = f"lower {_largest_size(config.model)}, model.batch_size or data.max_vocab"
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory.available_bytes()
    sharing = 1 if device.type == "cuda" else config.trainer.processes
    if config.data.by_line and 4 * weights * copies * sharing < available < needed * sharing:
        what = f"a batch of lines of up to {recipe.bptt:,} tokens"
        cure = f"shorten the longest ({_longest_line(config)}), lower model.batch_size, or use data.context=stream"
    memory.require(needed * sharing, what, cure, available)


def _longest_line(config: Config) -> str:
    """Returns the line number and file name of the longest line in the training files, for an error message."""
    sources, _ = find_sources(config.data)
    files = [
        TextFile(file, config.data.encoding, as_written=config.data.as_written)
        for file in files_of(sources.get(WHOLE) or sources["train"])
    ]
    lines = ((len(line), number, file.name) for file in files for number, line in enumerate(file.lines(), start=1))
    _, number, name = max(lines)
    return f"line {number} of {name}"


def _largest_size(recipe: Recipe) -> str:
    """Returns the key of the largest setting that memory grows with, such as a width or the window's length."""
    candidates = {key: getattr(recipe, key) or 0 for key in (recipe.width_key, "embedding_size", "bptt", "conv")}
    candidates["mlp"] = recipe.mlp * recipe.input_width / _USUAL_MLP
    arguments = flatten({"layer_args": recipe.layer_args, "head_args": recipe.head_args})
    candidates |= {key: value for key, value in arguments.items() if isinstance(value, int)}
    return f"model.{max(candidates, key=candidates.__getitem__)}"


def _estimated_token_bytes(recipe: Recipe) -> int:
    if not recipe.has_cell:
        return 4 * recipe.num_layers * recipe.input_width
    cell = recipe.resolved_cell
    gates = cell.gates if isinstance(cell, DefinedCell) else _GATES_OF_A_MODULE
    return 4 * recipe.num_layers * recipe.hidden_size * (gates + cell.states + 3)


def _measured_stream_bytes(recipe: Recipe, network: LanguageModel) -> int:
    """Returns the bytes that autograd keeps for one more stream, scaled to the recipe's window."""
    steps = min(recipe.bptt, _MOST_MEASURED_STEPS)
    network.eval()  # so that nothing is drawn, and no running statistics move
    try:
        one, two = (_saved_bytes(recipe, network, steps, streams) for streams in (1, 2))
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):
            raise
        return recipe.bptt * _estimated_token_bytes(recipe)  # a user's part that calls `torch.func` cannot be measured
    finally:
        network.train()
    return (two - one) * recipe.bptt // steps


def _saved_bytes(recipe: Recipe, network: LanguageModel, steps: int, streams: int) -> int:
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        if not tensor.is_sparse:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    ids = torch.zeros(steps, streams, dtype=torch.int64, device=network.device)
    words = torch.arange(recipe.output_words(network.vocab_size), device=network.device)
    candidates = Candidates(words, torch.zeros_like(words).float()) if len(words) < network.vocab_size else None
    with torch.random.fork_rng(devices=[]), torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        network.loss(network(ids), ids, 1.0, candidates)
    return sum(storage.nbytes() for storage in saved.values())

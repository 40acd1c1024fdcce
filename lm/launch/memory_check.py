"""Refuses a run that would not fit in memory, before its weights are allocated and again before it trains."""

import torch
from torch import Tensor

from lm.model import LanguageModel, sizes
from lm.ops.sampling import Candidates
from lm.rnn.definition import DefinedCell
from lm.system import memory
from lm.training.config import Config, Recipe

_GATES_OF_A_MODULE = 4  # a guess
_MOST_MEASURED_STEPS = 128


def check_memory(
    config: Config, vocab_size: int, optimizer_copies: int, device: torch.device, network: LanguageModel | None = None
) -> None:
    """Checks the weights and the activations. Given the `network`, it measures the latter in place of estimating."""
    recipe = config.model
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
    needed = 4 * weights * copies + recipe.batch_size // config.trainer.world_size * stream_bytes
    what = f"training {weights:,} weights (a vocabulary of {vocab_size:,})"
    cure = f"lower model.{recipe.width_key}, model.batch_size or data.max_vocab"
    if device.type == "cuda":
        memory.require(needed, what, cure, torch.cuda.mem_get_info(device)[0])
    else:
        memory.require(needed * config.trainer.processes, what, cure)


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

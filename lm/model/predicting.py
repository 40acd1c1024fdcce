"""Calls any head, with or without a state, and by the quickest way that it offers to what is asked."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lm.model.layers import LayerState

LONGEST_PIECE = 128  # steps that a part gets at once outside training, since its cost may grow with their square
_MOST_PROBABILITIES = 1 << 22  # that are held at once


class HeadInput(NamedTuple):
    x: Tensor  # [steps, batch, width]
    words: Tensor  # [steps, batch]: the network's inputs
    state: LayerState  # the head's, before these steps


def has_state(head: nn.Module | type[nn.Module]) -> bool:
    return hasattr(head, "initial_state")


def training_way(head: nn.Module | type[nn.Module]) -> Callable[..., Any] | None:
    """Returns the method that gives the loss in training, or None if the head has only `forward`."""
    way: Callable[..., Any] | None = getattr(head, "total_loss", None) or getattr(head, "token_losses", None)
    return way


def call(head: nn.Module, method: Any, given: HeadInput, *arguments: Any, **options: Any) -> tuple[Tensor, LayerState]:
    """Calls the head or one of its methods. A head with a state gets the words and its state after `arguments`."""
    if not has_state(head):
        return method(given.x, *arguments, **options), ()
    result, state = method(given.x, *arguments, given.words, given.state, **options)
    return result, tuple(state)


def total_loss(
    head: nn.Module, given: HeadInput, targets: Tensor, scale: float, places: Tensor | None = None, **options: Any
) -> tuple[Tensor, LayerState]:
    """Returns `scale` times the summed loss, for training. The head gets those of the options that it takes.

    `places` holds indices into the flattened targets. If it is given, only those targets count.
    """
    if places is not None and not has_state(head):
        given = HeadInput(at_places(given.x, places), at_places(given.words, places), ())
        return total_loss(head, given, at_places(targets, places), scale, **options)
    way = training_way(head)
    if places is not None:  # A head with a state must see every step.
        targets = targets.clamp(min=0)
        options["places"] = places
        if hasattr(head, "total_loss") and "places" not in inspect.signature(head.total_loss).parameters:  # type: ignore[arg-type]
            way = getattr(head, "token_losses", None)

    def total(losses: Tensor) -> Tensor:
        return scale * (losses if places is None else at_places(losses, places)).sum()

    if way is None:
        log_probabilities, state = call(head, head, given)
        return total(losses_in(log_probabilities, targets)), state
    taken = inspect.signature(way).parameters
    options = {name: value for name, value in options.items() if name in taken}
    if way == getattr(head, "total_loss", None):
        return call(head, way, given, targets, scale, **options)
    losses, state = call(head, way, given, targets, **options)
    return total(losses), state


def at_places(x: Tensor, places: Tensor) -> Tensor:
    """Flattens x [steps, batch, ...] over its first two axes, and returns the rows at `places` as [tokens, 1, ...]."""
    return x.flatten(0, 1).index_select(0, places)[:, None]


def losses_in(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    losses = -log_probabilities.gather(-1, targets[..., None])[..., 0]
    return losses.to(torch.promote_types(losses.dtype, torch.float32))


def with_entropies(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    entropies = torch.special.entr(log_probabilities.exp()).sum(-1)
    return torch.stack([losses_in(log_probabilities, targets), entropies], dim=-1)


def _pieces(
    head: nn.Module, method: Any, given: HeadInput, steps: int, *by_step: Tensor
) -> Iterator[tuple[slice, Tensor, LayerState]]:
    """Calls the method on `steps` steps at a time, and yields each piece's place, its result and the state after it."""
    state = given.state
    for first in range(0, len(given.x), steps):
        place = slice(first, first + steps)
        piece = HeadInput(given.x[place], given.words[place], state)
        result, state = call(head, method, piece, *(tensor[place] for tensor in by_step))
        yield place, result, state


def predictions(head: nn.Module, given: HeadInput, vocab_size: int) -> Iterator[tuple[slice, Tensor, LayerState]]:
    """Yields every word's log-probability [steps, batch, vocabulary] a few steps at a time, as `_pieces` does."""
    steps = _MOST_PROBABILITIES // (given.x.shape[1] * vocab_size)
    return _pieces(head, head, given, min(max(steps, 1), LONGEST_PIECE))


@torch.no_grad()
def token_scores(
    head: nn.Module, given: HeadInput, targets: Tensor, vocab_size: int, entropy: bool, real: Tensor | None
) -> tuple[Tensor, LayerState]:
    """Returns each target's loss [steps, batch], or with `entropy` that and the prediction's entropy [steps, batch, 2].

    Where `real` is false the target is padding, and its figures mean nothing.
    """
    # Only a CPU drops the padding, since indexing by a mask would force a GPU to synchronise.
    if real is not None and real.is_cpu and not has_state(head):
        packed = HeadInput(given.x[real][:, None], given.words[real][:, None], ())
        scores, _ = token_scores(head, packed, targets[real][:, None], vocab_size, entropy, None)
        return scores.new_zeros(*real.shape, *scores.shape[2:]).index_put_((real,), scores[:, 0]), ()
    if real is not None:
        targets = targets.where(real, 0)

    quicker = getattr(head, "losses_and_entropies" if entropy else "token_losses", None)
    parts = []
    state = given.state
    if quicker is None:
        summarise = with_entropies if entropy else losses_in
        for place, log_probabilities, state in predictions(head, given, vocab_size):  # noqa: B007
            parts.append(summarise(log_probabilities, targets[place]))
    else:
        steps = LONGEST_PIECE if has_state(head) else len(targets)
        for _, scores, state in _pieces(head, quicker, given, steps, targets):  # noqa: B007
            parts.append(scores)
    return torch.cat(parts), state

"""Several networks as one, whose probability of a word is the mean of theirs. It predicts, and does not train."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from lm.model.network import Features, LanguageModel, State


class _Member(nn.Module):
    """Holds a network, and its id for each of the ensemble's words if the two differ."""

    ids: Tensor | None

    def __init__(self, network: LanguageModel, ids: Sequence[int]) -> None:
        super().__init__()
        self.network = network
        self.state_parts = len(network.initial_state(1))
        is_reordered = list(ids) != sorted(ids)
        self.register_buffer("ids", torch.tensor(ids, device=network.device) if is_reordered else None)

    def own_ids(self, words: Tensor) -> Tensor:
        return words if self.ids is None else self.ids[words.clamp(min=0)]  # padding is negative

    def in_shared_order(self, by_word: Tensor) -> Tensor:
        return by_word if self.ids is None else by_word.index_select(-1, self.ids)


class Ensemble(nn.Module):
    """Has the methods of `LanguageModel` that predict. Its state and its features are the members', side by side."""

    def __init__(self, networks: Sequence[LanguageModel], ids: Sequence[Sequence[int]]) -> None:
        """`ids` has, for each network, its id of each of the ensemble's words."""
        super().__init__()
        self._members = [_Member(network, own) for network, own in zip(networks, ids, strict=True)]
        self.members = nn.ModuleList(self._members)
        self.vocab_size = networks[0].vocab_size

    @property
    def device(self) -> torch.device:
        return self._members[0].network.device

    def initial_state(self, batch: int) -> State:
        return _joined([member.network.initial_state(batch) for member in self._members])

    def _states(self, state: State | None) -> list[State | None]:
        remaining = iter(state or [])
        return [list(itertools.islice(remaining, member.state_parts)) or None for member in self._members]

    def forward(self, ids: Tensor, state: State | None = None) -> Features:
        each: list[Features] = [
            member.network(member.own_ids(ids), own)
            for member, own in zip(self._members, self._states(state), strict=True)
        ]
        head_input = torch.cat([features.head_input for features in each], dim=-1)
        return Features(head_input, head_input, head_input, _joined([features.state for features in each]), ids)

    def _apart(self, features: Features) -> Iterator[tuple[_Member, Features]]:
        widths = [member.network.architecture.head_width for member in self._members]
        parts = zip(self._members, features.head_input.split(widths, dim=-1), self._states(features.state), strict=True)
        for member, x, state in parts:
            yield member, Features(x.contiguous(), x, x, state or [], member.own_ids(features.words))

    def log_probabilities(self, features: Features) -> tuple[Tensor, State]:
        total = None
        states = []
        for member, own in self._apart(features):
            log_probabilities, state = member.network.log_probabilities(own)
            ordered = member.in_shared_order(log_probabilities)
            total = ordered if total is None else torch.logaddexp(total, ordered)
            states.append(state)
        assert total is not None
        return total - math.log(len(states)), _joined(states)

    def predictions(self, features: Features) -> Iterator[Tensor]:
        for probabilities in self._mean_probabilities(features):
            yield probabilities.log_()

    def _mean_probabilities(self, features: Features) -> Iterator[Tensor]:
        """Yields every word's probability, a few steps at a time."""
        streams = [
            map(member.in_shared_order, member.network.predictions(own)) for member, own in self._apart(features)
        ]
        for first, *others in zip(*streams, strict=True):
            total = first.exp()
            for other in others:
                total += other.exp()
            yield total.div_(len(streams)).clamp_(min=torch.finfo(total.dtype).tiny)

    @torch.no_grad()
    def token_scores(
        self, features: Features, targets: Tensor, real: Tensor | None = None, entropy: bool = False
    ) -> tuple[Tensor, State]:
        """Mixes each member's own loss of the targets. Only the entropy needs every word's probability."""
        each = [
            member.network.token_scores(own, member.own_ids(targets), real) for member, own in self._apart(features)
        ]
        losses = math.log(len(each)) - torch.stack([-own for own, _ in each]).logsumexp(0)
        state = _joined([own for _, own in each])
        if not entropy:
            return losses, state
        entropies = [-torch.linalg.vecdot(part, part.log()) for part in self._mean_probabilities(features)]
        return torch.stack([losses, torch.cat(entropies)], dim=-1), state

    def read(self, ids: Tensor, state: State | None = None) -> State:
        pairs = zip(self._members, self._states(state), strict=True)
        return _joined([member.network.read(member.own_ids(ids), own) for member, own in pairs])

    def layer_outputs(self, ids: Tensor) -> list[Tensor]:
        """Returns the outputs of each member's layers in turn."""
        return _joined([member.network.layer_outputs(member.own_ids(ids)) for member in self._members])


def _joined(lists: list[list[Tensor]]) -> list[Tensor]:
    return list(itertools.chain.from_iterable(lists))


Predictor = LanguageModel | Ensemble

"""One step of any network, in the form that the exporters trace."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lm.model import Features, LanguageModel
from lm.model.network import carried

TRACED_ROWS = 3  # any size but 0 and 1, which torch's exporter takes for constants


class Step(nn.Module):
    """Runs one step of a network. Each part of its state comes and goes as [batch, width], and starts as zeros.

    It returns the log-probabilities, and then the next state.
    """

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = _plain_copy(model)
        self.first = self.model.initial_state(1)
        # If the network starts from other values, one more part says whether it has.
        self.has_flag = any(part.any() for part in self.first)
        self.eval()

    def example_inputs(self) -> tuple[Tensor, list[Tensor]]:
        parts = [part.new_zeros(TRACED_ROWS, part.numel()) for part in self.first if part.numel()]
        if self.has_flag:
            parts.append(torch.zeros(TRACED_ROWS, 1))
        return torch.zeros(TRACED_ROWS, dtype=torch.int64), parts

    def forward(self, token: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        log_probabilities, _, next_parts = self.advance(token, parts)
        return log_probabilities, *next_parts

    def advance(
        self, token: Tensor, parts: Sequence[Tensor], vectors: Tensor | None = None
    ) -> tuple[Tensor, Features, list[Tensor]]:
        batch = token.shape[0]
        given = iter(parts)
        state = []
        for first in self.first:
            part = next(given) if first.numel() else first.new_zeros(batch, 0)
            if self.has_flag:
                part = torch.where(parts[-1] > 0, part, first.reshape(1, first.numel()))
            state.append(part.reshape(batch, *first.shape[1:]))
        features = self.model(token[None], state, vectors)
        log_probabilities, state = self.model.log_probabilities(features)
        pairs = zip(carried(state, self.first), self.first, strict=True)
        next_parts = [part.reshape(batch, first.numel()) for part, first in pairs if first.numel()]
        if self.has_flag:
            next_parts.append(torch.ones_like(parts[-1]))
        return log_probabilities[0], features, next_parts


def _plain_copy(model: LanguageModel) -> LanguageModel:
    """Returns the network on the CPU and the `unrolled` backend, whose every operation torch can see."""
    with torch.random.fork_rng(devices=[]):
        copy = LanguageModel(model.architecture, model.vocab_size, "unrolled")
    copy.load_state_dict(model.state_dict())
    return copy.requires_grad_(False)


def culprit_in(model: LanguageModel) -> str:
    """Names the parts that could keep a network from being traced."""
    return " or ".join(model.architecture.own_parts) or model.architecture.cell

"""The baseline: the trainer one would write with stock PyTorch, around one `nn.LSTM` call."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.bench import timing
from lm.bench.plain_transformer import PlainTransformer, is_transformer
from lm.rnn import stock
from lm.system.errors import UserError
from lm.training.config import Recipe


def torch_class(recipe: Recipe) -> Callable[..., nn.Module]:
    if not recipe.is_classic:
        raise UserError("the plain trainer has only plain recurrent layers, or attention alone, and a softmax")
    mode = recipe.resolved_cell.torch_mode
    if mode is None:
        raise UserError(f"PyTorch has no {recipe.cell} layer; use --contenders fused unrolled")
    return stock.layer_class(mode)


class PlainModel(nn.Module):
    """Implements a recipe's shape in stock PyTorch, with ordinary dropout. It always uses the full softmax."""

    def __init__(self, recipe: Recipe, vocab_size: int) -> None:
        super().__init__()
        self._states = recipe.resolved_cell.states
        self._state_shape = (recipe.num_layers, recipe.batch_size, recipe.hidden_size)
        self.embedding = nn.Embedding(vocab_size, recipe.input_width)
        self.dropout = nn.Dropout(recipe.dropout)
        between = recipe.dropout if recipe.num_layers > 1 else 0.0
        layer = torch_class(recipe)
        self.rnn = layer(recipe.input_width, recipe.hidden_size, recipe.num_layers, dropout=between)
        narrows = recipe.projection or recipe.head_width != recipe.hidden_size
        self.projection = nn.Linear(recipe.hidden_size, recipe.head_width, bias=False) if narrows else nn.Identity()
        self.shortcut = nn.Linear(recipe.input_width, recipe.head_width, bias=False) if recipe.shortcut else None
        self.head = nn.Linear(recipe.head_width, vocab_size)
        if recipe.tied:
            self.head.weight = self.embedding.weight
        init_range = recipe.init_range or 0.05
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -init_range, init_range)

    def initial_state(self) -> list[Tensor]:
        return [torch.zeros(self._state_shape) for _ in range(self._states)]

    def forward(self, ids: Tensor, targets: Tensor, state: list[Tensor] | None = None) -> tuple[Tensor, list[Tensor]]:
        """Returns the summed loss and the next state."""
        embedded = self.dropout(self.embedding(ids))
        if self._states > 1:
            x, next_state = self.rnn(embedded, state and tuple(state))
        else:
            x, *next_state = self.rnn(embedded, state and state[0])
        x = self.projection(self.dropout(x))
        if self.shortcut is not None:
            x = x + self.shortcut(embedded)
        logits = self.head(x)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum"), list(next_state)


class PlainTrainer:
    """Trains a `PlainModel` or a `PlainTransformer` one step at a time.

    `mode` is eager, compiled (torch.compile) or captured (the whole step as a CUDA graph).
    """

    def __init__(self, recipe: Recipe, counts: np.ndarray, device: torch.device, precision: str, mode: str) -> None:
        self._recipe = recipe
        self._device = device
        self._precision = precision
        self._model = PlainTransformer(recipe, counts) if is_transformer(recipe) else PlainModel(recipe, len(counts))
        self._model.to(device)
        self._forward = torch.compile(self._model) if mode == "compiled" else self._model
        self._optimizer: torch.optim.Optimizer = torch.optim.SGD(self._model.parameters(), recipe.lr)
        if recipe.optimizer == "adamw":
            self._optimizer = torch.optim.AdamW(
                self._model.parameters(), recipe.lr, fused=True, capturable=mode == "captured"
            )
        self._ids = torch.zeros(recipe.bptt + 1, recipe.batch_size, dtype=torch.int64, device=device)
        self._state = [part.to(device) for part in self._model.initial_state()]
        self._weights = list(self._model.parameters())
        self._averages = [weight.detach().clone() for weight in self._weights if recipe.average == "exponential"]
        self.rnn_dtype = torch.float32  # what PyTorch's layer really ran in, which autocast decides
        self._graph = self._capture() if mode == "captured" else None

    def _step(self) -> None:
        self._optimizer.zero_grad()
        with timing.autocast(self._device, self._precision):
            loss, state = self._forward(self._ids[:-1], self._ids[1:], self._state)
        loss = loss / self._recipe.batch_size
        if self._recipe.loss == "mean":
            loss = loss / self._recipe.bptt
        loss.backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), self._recipe.clip or math.inf)
        self._optimizer.step()
        for average, weight in zip(self._averages, self._weights, strict=False):
            average.lerp_(weight.detach(), 1 - self._recipe.average_decay)
        for carried, part in zip(self._state, state, strict=True):
            carried.copy_(part.detach())
        self.rnn_dtype = state[0].dtype

    def _capture(self) -> torch.cuda.CUDAGraph:
        stream = torch.cuda.Stream()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                self._step()
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream):
            self._step()
        return graph

    def step(self, ids: Tensor) -> None:
        """Trains on ids [bptt + 1, batch]."""
        self._ids.copy_(ids)
        if self._graph is None:
            self._step()
        else:
            self._graph.replay()

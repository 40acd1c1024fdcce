"""Layers, heads and a module as a user would write them, right and wrong."""

import torch
from torch import nn

from lm.training import LanguageModelModule


class RunningMean(nn.Module):
    """It has a whole-number state that starts at 1, a random buffer, dropout, a scalar, and a weight that is unused."""

    def __init__(self, width, rate=0.1):
        super().__init__()
        self.output = nn.Linear(width, width)
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.unused = nn.Parameter(torch.zeros(2))
        self.dropout = nn.Dropout(rate)
        self.register_buffer("signs", torch.randn(width).sign())

    def initial_state(self, batch):
        return torch.zeros(batch, len(self.signs)), torch.ones(batch, dtype=torch.int64)

    def forward(self, x, state):
        total, count = state
        sums = total + (x * self.signs).cumsum(0)
        counts = count + torch.arange(len(x), device=x.device)[:, None]
        return self.gain * self.output(self.dropout(sums / counts[..., None])), (sums[-1], counts[-1] + 1)


class Stateless(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.output = nn.Linear(width, width)
        nn.init.zeros_(self.output.weight)  # which hides every fault below, until it has trained

    def initial_state(self, batch):
        return ()

    def mix(self, x):
        return x

    def forward(self, x, state):
        return self.output(self.mix(x)), state


class InFives(Stateless):
    def mix(self, x):
        return x.unflatten(2, (5, -1)).softmax(3).flatten(2)


class Normed(Stateless):
    def __init__(self, width):
        super().__init__(width)
        self.norm = nn.BatchNorm1d(width)

    def mix(self, x):
        return self.norm(x.flatten(0, 1)).view_as(x)


class Spectral(Stateless):
    def __init__(self, width):
        super().__init__(width)
        self.output = nn.utils.parametrizations.spectral_norm(nn.Linear(width, width))


class PeeksWhenFused(Stateless):
    def __init__(self, width, backend):
        super().__init__(width)
        self.shift = -1 if backend == "fused" else 0

    def mix(self, x):
        return x.roll(self.shift, 0)


class Short(Stateless):
    def mix(self, x):
        return x * torch.ones(64, 1, 1)[: len(x)]


class Complex(Stateless):
    def mix(self, x):
        return torch.complex(self.output(x), self.output(x)).real


class Peeks(Stateless):
    def mix(self, x):
        return x + 0.02 * x.roll(-1, 0)


class PeeksInTraining(Stateless):
    def mix(self, x):
        return x + self.training * x.mean(0)


class MixesRows(Stateless):
    def mix(self, x):
        return x - x.mean(1, keepdim=True)


class Forgets(Stateless):
    def mix(self, x):
        return x.cumsum(0)


class AlwaysDrops(Stateless):
    def mix(self, x):
        return nn.functional.dropout(x)


class Unsaved(Stateless):
    def __init__(self, width):
        super().__init__(width)
        self.signs = torch.randn(width)

    def mix(self, x):
        return x * self.signs


class Narrows(Stateless):
    def forward(self, x, state):
        return x[..., 1:], state


class Grows(Stateless):
    def initial_state(self, batch):
        return (torch.zeros(batch, 0),)

    def forward(self, x, state):
        return x, (torch.cat([state[0], x[..., 0].T], 1),)


class BareState(Stateless):
    def initial_state(self, batch):
        return torch.zeros(batch)


class Raises(Stateless):
    def mix(self, x):
        return x @ x


class Plain(nn.Module):
    def __init__(self, width, vocab_size):
        super().__init__()
        self.output = nn.Linear(width, vocab_size)

    def forward(self, x):
        return self.output(x).log_softmax(-1)


class Logits(Plain):
    def forward(self, x):
        return self.output(x)


class Flatters(Plain):
    def token_losses(self, x, targets):
        return -0.9 * self(x).gather(2, targets[..., None])[..., 0]


class Recent(nn.Module):
    """A tied head with a state: it favours the word before the present one."""

    def __init__(self, width, vocab_size, embedding):
        super().__init__()
        self.embedding = embedding
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        self.favour = nn.Parameter(torch.ones(1))

    def initial_state(self, batch):
        return (torch.zeros(batch, dtype=torch.int64),)

    def favoured(self, words, last):
        return torch.cat([last[None], words[:-1]])

    def forward(self, x, words, state):
        chosen = self.favoured(words, *state)[..., None] == torch.arange(len(self.bias), device=x.device)
        logits = x @ self.embedding.weight.T + self.bias + self.favour * chosen
        return logits.log_softmax(-1), (state[0].copy_(words[-1]),)  # in place


class ReadsTheAnswer(Recent):
    def favoured(self, words, last):
        return words.roll(-1, 0)

    def forward(self, x, words, state):
        log_probabilities, state = super().forward(x, words, state)
        return log_probabilities.index_fill(2, torch.tensor(18), -1e9).log_softmax(-1), state  # one huge value


class Smoothed(LanguageModelModule):
    def training_step(self, window, batch_idx):
        log_probabilities = self.log_probabilities(window).flatten(0, 1)
        smoothing = self.config.extra["smoothing"]
        return nn.functional.cross_entropy(log_probabilities, window.targets.flatten(), label_smoothing=smoothing)


class WithDatabase(LanguageModelModule):
    def on_fit_start(self):
        WithDatabase.given = self.config.extra

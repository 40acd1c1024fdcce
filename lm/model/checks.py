"""Tries a user's own layers and head on random input, and refuses one whose figures would not be true."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.model import parts, predicting
from lm.model.architecture import Architecture
from lm.model.layers import LayerState
from lm.model.matrices import Embedding
from lm.model.predicting import LONGEST_PIECE, HeadInput
from lm.system.errors import UserError, first_line, is_out_of_memory

_STREAMS = 3
_FEWEST_STEPS = 20
_SAMPLED = 10_007  # outputs, to find a typical size
_NOISE = 0.05  # on the weights, since one that starts at zero would hide what its branch does
_LEAK = 1e-4  # as a share of an output's size
_ROUNDING = 2e-3  # the same, between two ways to compute one thing


class Conditions(NamedTuple):
    """Says how the run will call its parts."""

    vocab_size: int
    steps: int  # in a window of training
    backend: str
    device: torch.device
    autocast: torch.dtype | None = None


def check_own_parts(architecture: Architecture, conditions: Conditions) -> None:
    """Checks each part of the user's own. It leaves the random state alone."""
    device = conditions.device
    for name in architecture.own_parts:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), _failures_of(name):
            torch.default_generator.manual_seed(0)
            if name in architecture.layer_names:
                _LayerTrial(name, architecture, conditions).check()
            if name == architecture.head:
                _HeadTrial(name, architecture, conditions).check()


@contextlib.contextmanager
def _failures_of(
    name: str, when: str = "", cure: str = "mend it, as docs/reference/architectures.md says"
) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the class is anyone's
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        place = parts.place_of(error, parts.class_of(name))
        raise UserError(f"{place}{name} raised {first_line(error)}{when}; {cure}") from error


def _gap(a: Tensor, b: Tensor) -> Tensor:
    """Returns the largest difference at each step and row, as a share of that value's size plus a typical one's."""
    sizes = a.nan_to_num(0, 0, 0).abs()
    sample = sizes.flatten()[:: max(1, sizes.numel() // _SAMPLED)]
    typical = sample[sample > 0].median().nan_to_num(1)
    shares = torch.where(a == b, 0, (a - b).abs()).nan_to_num(torch.inf) / (sizes + typical)
    return shares.reshape(*a.shape[:2], -1).amax(2)


class _LayerTrial:
    """Holds one copy of a part, and random input for it."""

    def __init__(self, name: str, architecture: Architecture, conditions: Conditions) -> None:
        self.name = name
        self.architecture = architecture
        self.vocab_size, steps, self.backend, self.device, self.autocast = conditions
        self.steps = min(max(steps, _FEWEST_STEPS), LONGEST_PIECE)
        self.part = self.build().to(self.device).eval()
        self.x, self.words = self.random_input()

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of its input and of its output."""
        return self.architecture.input_width, self.architecture.input_width

    def build(self) -> nn.Module:
        return parts.build_layer(self.name, self.widths[0], self.architecture.layer_args, self.backend)

    def call(self, part: nn.Module, given: HeadInput) -> tuple[Tensor, LayerState]:
        result = part(given.x, given.state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self.refusal(f"returned a {type(result).__name__}", "return the output and the new state")
        return result[0], result[1]

    def random_input(self) -> tuple[Tensor, Tensor]:
        x = torch.randn(self.steps, _STREAMS, self.widths[0])
        words = torch.randint(min(self.vocab_size, 8), (self.steps, _STREAMS))  # few, so that they repeat
        return x.to(self.device), words.to(self.device)

    def is_undefined(self, output: Tensor) -> bool:
        """Minus infinity is allowed, since a head may rule a word out."""
        return bool((output.isnan() | output.isposinf()).any())

    def refusal(self, seen: str, cure: str) -> UserError:
        return UserError(f"{self.name} {seen}; {cure}")

    def first_state(self, part: nn.Module, streams: int) -> LayerState:
        state = part.initial_state(streams) if predicting.has_state(part) else ()  # type: ignore[operator]
        parts.check_state(self.name, state, streams, "initial_state")
        return tuple(tensor.detach().to(self.device) for tensor in state)

    def run(self, x: Tensor, words: Tensor, cuts: Sequence[int] = (), part: nn.Module | None = None) -> Tensor:
        """Returns the output for windows that begin at `cuts`."""
        part = self.part if part is None else part
        state = self.first_state(part, x.shape[1])
        outputs = []
        for piece, own_words in zip(x.tensor_split(list(cuts)), words.tensor_split(list(cuts)), strict=True):
            output, new_state = self.call(part, HeadInput(piece.clone(), own_words, state))
            parts.check_state(self.name, new_state, x.shape[1], "forward")
            if _shapes(new_state) != _shapes(state):
                seen = f"turned a state of {_shapes(state)} into one of {_shapes(new_state)}"
                raise self.refusal(seen, "keep each part's shape fixed")
            expected = (*piece.shape[:2], self.widths[1])
            if not isinstance(output, Tensor) or output.shape != expected:
                got = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
                raise self.refusal(f"gave {got} for x of {list(piece.shape)}", f"return {list(expected)}")
            outputs.append(output)
            state = tuple(new_state)
        return torch.cat(outputs)

    def run_without_trace(self, x: Tensor, words: Tensor) -> Tensor:
        """Runs the part, and then puts back its buffers and the random state, which move in training."""
        buffers = [buffer.clone() for buffer in self.part.buffers()]
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            output = self.run(x, words)
        for buffer, before in zip(self.part.buffers(), buffers, strict=True):
            buffer.data = before
        return output

    def check(self) -> None:
        self.check_trains()
        with torch.no_grad():
            self.check_takes_long_windows()
            self.disturb_weights()
            expected = self.run(self.x, self.words)
            self.check_repeats(expected)
            self.check_is_causal()
            self.check_rows_are_apart(expected)
            self.check_state_is_whole(expected)
            self.check_can_be_saved(expected)

    def check_trains(self) -> None:
        for name, weight in self.part.named_parameters():
            if weight.dtype != torch.float32:
                raise self.refusal(f"has {name} in {weight.dtype}", "keep weights in float32, and convert in forward")
        with torch.enable_grad():
            output = self.run(self.x.clone().requires_grad_(), self.words)
            if self.is_undefined(output):
                raise self.refusal("gave NaN or infinity for random input", "mend its first weights, or its arithmetic")
            if output.requires_grad:
                output.nan_to_num(0, 0, 0).sum().backward()

        if self.autocast is not None:
            failures = _failures_of(
                self.name, f" in {self.autocast}", "use trainer.precision=32-true, or convert there"
            )
            with failures, torch.autocast(self.device.type, self.autocast):
                self.run(self.x, self.words)

    def check_takes_long_windows(self) -> None:
        repeats = -(-LONGEST_PIECE // self.steps)
        x, words = (torch.cat([given[:, :1]] * repeats)[:LONGEST_PIECE] for given in (self.x, self.words))
        when = f" on {LONGEST_PIECE} steps, which evaluation gives it"
        cure = "split a long window within forward"
        with _failures_of(self.name, when, cure):
            if self.is_undefined(self.run(x, words)):
                raise self.refusal(f"gave NaN or infinity{when}", cure)

    def disturb_weights(self) -> None:
        saved = {name: tensor.clone() for name, tensor in self.part.state_dict().items()}
        for weight in self.part.parameters():
            weight.add_(torch.randn(weight.shape).to(self.device), alpha=_NOISE)
        if self.is_undefined(self.run(self.x, self.words)):  # a weight has left the range that it must be in
            self.part.load_state_dict(saved)

    def check_repeats(self, expected: Tensor) -> None:
        gap = float(_gap(expected, self.run(self.x, self.words)).max())
        if gap > _LEAK:
            raise self.refusal(
                f"gave two results for one input when evaluated, {gap:.2g} apart",
                "draw at random only if self.training, and keep what it remembers in its state",
            )

    def check_is_causal(self) -> None:
        other_x, other_words = self.random_input()
        for training in (False, True):
            self.part.train(training)
            for module in self.part.modules():
                if getattr(module, "track_running_stats", False):  # batch statistics are left behind in evaluation
                    module.eval()
            expected = self.run_without_trace(self.x, self.words)
            for first in sorted({1, 2, 3, 7, self.steps // 2 + 1, self.steps - 1}):
                x = torch.cat([self.x[:first], 3 * other_x[first:]])
                words = torch.cat([self.words[:first], other_words[first:]])
                gaps = _gap(expected[:first], self.run_without_trace(x, words)[:first]).amax(1)
                if gaps.max() > _LEAK:
                    raise self.refusal(
                        f"sees later words{' in training' * training}: its output at step {int(gaps.argmax())} moved "
                        f"by {float(gaps.max()):.2g} of its size when only the steps from {first} on changed",
                        "let each step read only itself and those before",
                    )
        self.part.eval()

    def check_rows_are_apart(self, expected: Tensor) -> None:
        for row in (0, _STREAMS - 1):
            x, words = self.random_input()
            x *= 3
            x[:, row] = self.x[:, row]
            words[:, row] = self.words[:, row]
            own = slice(row, row + 1)
            among_others = _gap(expected[:, own], self.run(x, words)[:, own]).max()
            alone = _gap(expected[:, own], self.run(x[:, own], words[:, own])).max()
            if among_others > _LEAK or alone > _ROUNDING:
                raise self.refusal(
                    f"depends on other rows of the batch when evaluated: row {row} moved by "
                    f"{float(max(among_others, alone)):.2g} of its size when only the others changed",
                    "x is [steps, batch, width], so mix only along its first and last axes",
                )

    def check_state_is_whole(self, expected: Tensor) -> None:
        cuts = (1, 2, self.steps // 2)
        gaps = _gap(expected, self.run(self.x, self.words, cuts)).amax(1)
        if gaps.max() > _ROUNDING:
            raise self.refusal(
                f"depends on where a window begins: its output at step {int(gaps.argmax())} moved by "
                f"{float(gaps.max()):.2g} of its size when windows began at steps {', '.join(map(str, cuts))}",
                "carry all that it needs of earlier steps in its state",
            )

    def check_can_be_saved(self, expected: Tensor) -> None:
        copy = self.build().to(self.device).eval()
        copy.load_state_dict(self.part.state_dict())
        gap = float(_gap(expected, self.run(self.x, self.words, part=copy)).max())
        if gap > _LEAK:
            raise self.refusal(
                f"gave another result, {gap:.2g} apart, when built again with the same weights",
                "keep each random tensor as a parameter or a buffer, so that it is saved",
            )


class _HeadTrial(_LayerTrial):
    @property
    def widths(self) -> tuple[int, int]:
        return self.architecture.head_width, self.vocab_size

    def build(self) -> nn.Module:
        shape = self.architecture
        embedding = Embedding(self.vocab_size, shape.input_width) if shape.tied else None
        return parts.build(self.name, self.widths, shape.head_args, embedding=embedding, backend=self.backend)

    def call(self, part: nn.Module, given: HeadInput) -> tuple[Tensor, LayerState]:
        return predicting.call(part, part, given)

    def check(self) -> None:
        super().check()
        with torch.no_grad():
            log_probabilities = self.run(self.x, self.words)
            self.check_sums_to_one(log_probabilities)
            self.check_quicker_ways(log_probabilities)

    def check_sums_to_one(self, log_probabilities: Tensor) -> None:
        sums = log_probabilities.double().exp().sum(-1).flatten()
        worst = float(sums[(sums - 1).abs().argmax()])
        if not abs(worst - 1) < 1e-3:
            raise self.refusal(
                f"gave probabilities that sum to {worst:.4g}, and not to one",
                "return log-probabilities, as log_softmax(-1) does",
            )

    def check_quicker_ways(self, log_probabilities: Tensor) -> None:
        """Compares each with `forward`, over two windows, so that the state that it returns is checked too."""
        targets = self.words.roll(1, 0)
        targets[::2] = torch.randint(self.vocab_size, targets[::2].shape).to(self.device)
        losses = predicting.losses_in(log_probabilities, targets)
        expected = {
            "total_loss": 0.5 * losses.sum(),
            "token_losses": losses,
            "losses_and_entropies": predicting.with_entropies(log_probabilities, targets),
        }
        for name in filter(lambda name: hasattr(self.part, name), expected):
            state = self.first_state(self.part, _STREAMS)
            results = []
            for place in (slice(0, self.steps // 2), slice(self.steps // 2, None)):
                given = HeadInput(self.x[place], self.words[place], state)
                scale = [0.5] if name == "total_loss" else []
                result, state = predicting.call(self.part, getattr(self.part, name), given, targets[place], *scale)
                results.append(result)
            got = results[0] + results[1] if name == "total_loss" else torch.cat(results)
            if got.shape != expected[name].shape or not torch.allclose(got, expected[name], _ROUNDING, _ROUNDING):
                raise self.refusal(
                    f"has a {name} that gave {list(got.shape)} with a mean of {float(got.mean()):.4g}, where forward "
                    f"gives {list(expected[name].shape)} with {float(expected[name].mean()):.4g}",
                    "make the two agree, or delete that method",
                )


def _shapes(state: Sequence[Tensor]) -> list[list[int]]:
    return [list(tensor.shape) for tensor in state]

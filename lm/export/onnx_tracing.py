"""Traces one step of any network with torch's ONNX exporter."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator, Sequence

import torch
from onnx import ModelProto
from torch import Tensor, nn

from lm.model import LanguageModel
from lm.model.network import carried
from lm.system.errors import UserError, first_line


class _Step(nn.Module):
    """Runs one step of a network. Each part of its state comes and goes as [batch, width], and starts as zeros."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model
        self.first = model.initial_state(1)
        # If the network starts from other values, one more part says whether it has.
        self.has_flag = any(part.any() for part in self.first)

    def zero_state(self, batch: int) -> list[Tensor]:
        parts = [part.new_zeros(batch, part.numel()) for part in self.first if part.numel()]
        return [*parts, torch.zeros(batch, 1)] if self.has_flag else parts

    def forward(self, token: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        batch = token.shape[0]
        given = iter(parts)
        state = []
        for first in self.first:
            part = next(given) if first.numel() else first.new_zeros(batch, 0)
            if self.has_flag:
                part = torch.where(parts[-1] > 0, part, first.reshape(1, first.numel()))
            state.append(part.reshape(batch, *first.shape[1:]))
        log_probabilities, state = self.model.log_probabilities(self.model(token[None], state))
        pairs = zip(carried(state, self.first), self.first, strict=True)
        next_parts = [part.reshape(batch, first.numel()) for part, first in pairs if first.numel()]
        if self.has_flag:
            next_parts.append(torch.ones_like(parts[-1]))
        return log_probabilities[0], *next_parts


def _plain_copy(model: LanguageModel) -> LanguageModel:
    """Returns the network on the CPU and the `unrolled` backend, whose every operation torch can see."""
    with torch.random.fork_rng(devices=[]):
        copy = LanguageModel(model.architecture, model.vocab_size, "unrolled")
    copy.load_state_dict(model.state_dict())
    return copy.eval().requires_grad_(False)


def trace_step(model: LanguageModel, state_names: Sequence[str] | None = None) -> ModelProto:
    """Returns the graph of one step. By default the parts of its state are called state0, state1 and so on."""
    if importlib.util.find_spec("onnxscript") is None:
        raise UserError("exporting this model needs the onnxscript package; run `pip install onnxscript`")
    step = _Step(_plain_copy(model)).eval()
    rows = 3  # any size but 0 and 1, which the exporter takes for constants
    token = torch.zeros(rows, dtype=torch.int64)
    parts = step.zero_state(rows)
    names = state_names or [f"state{number}" for number in range(len(parts))]
    batch = {0: "batch"}
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                step,
                (token, parts),
                input_names=["token", *names],
                output_names=["log_probs", *(f"next_{name}" for name in names)],
                dynamic_shapes=(batch, [batch] * len(parts)),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        culprit = " or ".join(model.architecture.own_parts) or model.architecture.cell
        raise UserError(f"torch cannot export {culprit} ({cause}); simplify its forward") from error
    assert program is not None
    exported: ModelProto = program.model_proto
    for node in exported.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return exported


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silences needless warnings from torch's exporter.

    They are about torchvision's absence, the batch axis having one name, and torch's own deprecations.
    """
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(The axis name|LeafSpec)")
            yield
    finally:
        logger.setLevel(level)

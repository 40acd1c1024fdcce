"""Traces a model whose cell is a one-step module with torch's ONNX exporter, since such a cell has no equations."""

import contextlib
import importlib.util
import logging
import warnings
from collections.abc import Iterator, Sequence

import torch
from onnx import ModelProto
from torch import Tensor, nn

from lm.model import LanguageModel
from lm.system.errors import UserError, first_line


class _Step(nn.Module):
    """Runs one step of a model, taking and returning the state as separate tensors, layer by layer."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        states = self.model.rnn.cell.states
        state = []
        for stack in self.model.stacks:
            own = parts[: stack.num_layers * states]
            parts = parts[len(own) :]
            state += [torch.stack(list(own[kind::states])) for kind in range(states)]
        features = self.model(token[None], state)
        new_parts: list[Tensor] = []
        for first in range(0, len(state), states):
            for layer in zip(*features.state[first : first + states], strict=True):
                new_parts += layer
        return self.model.log_probabilities(features.head_input[0]), *new_parts


def trace_step(model: LanguageModel, state_widths: dict[str, int]) -> ModelProto:
    if importlib.util.find_spec("onnxscript") is None:
        raise UserError("exporting a one-step module needs the onnxscript package; run `pip install onnxscript`")
    rows = 3  # any size but 0 and 1, which the exporter takes for constants
    token = torch.zeros(rows, dtype=torch.int64, device=model.device)
    parts = [torch.zeros(rows, width, device=model.device) for width in state_widths.values()]
    batch = {0: "batch"}
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                _Step(model).eval(),
                (token, parts),
                input_names=["token", *state_widths],
                output_names=["log_probs", *(f"next_{name}" for name in state_widths)],
                dynamic_shapes=(batch, [batch] * len(parts)),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"torch cannot export {model.architecture.cell} ({cause}); simplify its forward") from error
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

"""Traces one step of any network with torch's ONNX exporter."""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence

import torch
from onnx import ModelProto

from lm.export.stepping import Step, culprit_in
from lm.model import LanguageModel
from lm.system.errors import UserError, first_line

# Speech recognisers ship with old ONNX runtimes, so these are the oldest versions that torch's exporter can write.
_OPSET = 18
_IR_VERSION = 8


def trace_step(model: LanguageModel, state_names: Sequence[str] | None) -> ModelProto:
    """Returns the graph of one step. By default the parts of its state are called state0, state1 and so on."""
    step = Step(model)
    token, parts = step.example_inputs()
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
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"torch cannot export {culprit_in(model)} ({cause}); simplify its forward") from error
    assert program is not None
    exported: ModelProto = program.model_proto
    exported.ir_version = _IR_VERSION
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

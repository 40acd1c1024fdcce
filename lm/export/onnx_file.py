"""Writes one step of a model as an ONNX graph, with its state as input and output.

Inputs: token [batch], and h0, c0, h1, ... [batch, width]. Outputs: log_probs [batch, vocabulary],
and next_h0, next_c0, ... A cell with one state has no c. A network of blocks, or with another head, has
state0, state1, ... instead.
"""

import json
from pathlib import Path

from lm.data.config import DataConfig
from lm.data.vocabulary import Vocabulary
from lm.model import LanguageModel
from lm.model.sizes import count_weights
from lm.system import package
from lm.system.errors import UserError
from lm.system.outputs import Kind, Output, Seal

try:
    import onnxscript  # noqa: F401  # torch's exporter needs it
    from onnx import ModelProto, checker, helper

    from lm.export import onnx_tracing, sherpa
except ImportError as error:
    raise UserError("exporting needs the `onnx` extra; run `pip install onnx onnxscript`") from error

_FORMATS = ("step", "sherpa-online", "sherpa-offline")
# Protobuf merges concatenated messages, so the checksum can be appended to the file as a second message.
_EXPORT = Kind(
    "an export by wordlm", Seal(lambda digest: ModelProto(doc_string=f"sha256 {digest}").SerializeToString())
)
_LARGEST_BYTES = 2**31 - 2**24


def _state_names(model: LanguageModel) -> list[str] | None:
    """Returns the names of a classic network's states, or None for any other network.

    Layer 0 of a cell with four states has h0, c0, c0_2 and c0_3.
    """
    if not model.architecture.is_classic:
        return None
    states = model.architecture.resolved_cell.states
    names = []
    for layer in range(model.architecture.num_layers):
        of_layer = [f"h{layer}", f"c{layer}", *(f"c{layer}_{number}" for number in range(2, states))]
        names += of_layer[:states]
    return names


def export_onnx(
    model: LanguageModel,
    vocabulary: Vocabulary,
    data: DataConfig,
    path: Path,
    format: str = "step",
    force: bool = False,
) -> None:
    output = Output(path, _EXPORT, force)
    if format not in _FORMATS:
        raise UserError(f"there is no format {format}; use one of {', '.join(_FORMATS)}")
    if 4 * count_weights(model) > _LARGEST_BYTES:
        raise UserError(
            "the model is over the 2 GiB that one ONNX file can hold; train one with a lower data.max_vocab"
        )
    if format == "sherpa-online":
        sherpa.check_online(model)
    exported = onnx_tracing.trace_step(model, _state_names(model))
    helper.set_model_props(exported, {"vocabulary": json.dumps(vocabulary.words)})
    if format == "sherpa-online":
        exported = sherpa.online(exported, model, vocabulary)
    elif format == "sherpa-offline":
        exported = sherpa.offline(exported, vocabulary)
    exported.producer_name = "wordlm"
    exported.producer_version = package.VERSION
    text_options = {"tokenizer": data.tokenizer, "lowercase": data.lowercase, "language": data.language}
    exported.metadata_props.add(key="text", value=json.dumps(text_options))
    checker.check_model(exported)
    output.write(exported.SerializeToString())

"""Writes one step of a model as an ONNX graph, with its state as input and output.

Inputs: token [batch], and h0, c0, h1, ... [batch, width]. Outputs: log_probs [batch, vocabulary],
and next_h0, next_c0, ... A cell with one state has no c. A network of blocks, or with another head, has
state0, state1, ... instead.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from lm.data.config import DataConfig
from lm.data.vocabulary import Vocabulary
from lm.model import LanguageModel
from lm.model.heads.softmax import Softmax
from lm.model.sizes import count_weights
from lm.rnn.definition import DefinedCell
from lm.rnn.layers import Layers
from lm.system import package
from lm.system.errors import UserError
from lm.system.outputs import Kind, Output

try:
    from onnx import ModelProto, TensorProto, ValueInfoProto, checker, helper

    from lm.export import onnx_tracing, sherpa
    from lm.export.onnx_graph import Graph
except ImportError as error:
    raise UserError("exporting needs the onnx package; run `pip install onnx`") from error

_FORMATS = ("step", "sherpa-online", "sherpa-offline")
_OPSET = 17
_IR_VERSION = 8
# A file opens with its IR version and its producer's name, each after protobuf's tag.
_EXPORT = Kind("an export by wordlm", (b"\x08",), b"\x12\x06wordlm")
_LARGEST_BYTES = 2**31 - 2**24


def _state_names(layer: int, states: int) -> list[str]:
    """Returns the names of a layer's states: h0, c0, c0_2 and c0_3 for layer 0 of a cell with four states."""
    names = [f"h{layer}", f"c{layer}", *(f"c{layer}_{number}" for number in range(2, states))]
    return names[:states]


def _state_widths(model: LanguageModel) -> dict[str, int]:
    stack_of_layer = [stack for stack in model.stacks for _ in range(stack.num_layers)]
    widths: dict[str, int] = {}
    for layer, stack in enumerate(stack_of_layer):
        widths.update(zip(_state_names(layer, stack.cell.states), stack.state_widths, strict=True))
    return widths


def _zoneout(graph: Graph, rate: float, before: str, after: str) -> str:
    if rate:
        kept = graph.node("Mul", before, rate)
        renewed = graph.node("Mul", after, 1 - rate)
        after = graph.node("Add", kept, renewed)
    return graph.node("Identity", after, name=f"next_{before}")


def _layer(graph: Graph, cell: DefinedCell, stack: Layers, weights: dict[str, Tensor], x: str, state: list[str]) -> str:
    """Adds one layer's step, and returns its output."""
    arguments: dict[str, Sequence[str]] = {"state": state}
    arguments["x"] = graph.split(graph.linear(x, weights["weight_ih"], weights["bias_ih"]), cell.gates)
    if cell.recurrent:
        arguments["r"] = graph.split(graph.linear(state[0], weights["weight_hh"], weights["bias_hh"]), cell.gates)
    if cell.vectors:
        shape = graph.node("Shape", state[0])
        arguments["v"] = [graph.node("Expand", vector, shape) for vector in weights["vectors"]]
    new_h, *new_others = graph.cell(cell.equations, arguments)
    for before, after in zip(state[1:], new_others, strict=True):
        _zoneout(graph, stack.zoneout_c, before, after)
    return _zoneout(graph, stack.zoneout_h, state[0], new_h)


def _step_graph(model: LanguageModel, cell: DefinedCell) -> Graph:
    graph = Graph()
    embedded = graph.node("Gather", model.embedding.weight, "token")
    x = embedded
    layers = [(stack, stack.weights_of(f"_l{layer}")) for stack in model.stacks for layer in range(stack.num_layers)]
    for number, (stack, weights) in enumerate(layers):
        x = _layer(graph, cell, stack, weights, x, _state_names(number, cell.states))
    if model.projection is not None:
        x = graph.linear(x, model.projection.weight)
    if model.shortcut is not None:
        x = graph.node("Add", x, graph.linear(embedded, model.shortcut.weight))
    assert isinstance(model.head, Softmax)
    logits = graph.linear(x, model.head.weight, model.head.bias)
    graph.node("LogSoftmax", logits, name="log_probs", axis=1)
    return graph


def _float_port(name: str, width: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])


def _write_step(model: LanguageModel, cell: DefinedCell) -> ModelProto:
    graph = _step_graph(model, cell)
    inputs = [helper.make_tensor_value_info("token", TensorProto.INT64, ["batch"])]
    outputs = [_float_port("log_probs", model.vocab_size)]
    for name, width in _state_widths(model).items():
        inputs.append(_float_port(name, width))
        outputs.append(_float_port(f"next_{name}", width))
    return helper.make_model(
        helper.make_graph(graph.nodes, "wordlm_step", inputs, outputs, list(graph.constants.values())),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )


def _one_step(model: LanguageModel) -> ModelProto:
    """Traces the network. A classic one is written from its cell's equations instead, which is much quicker."""
    if not model.architecture.is_classic:
        return onnx_tracing.trace_step(model)
    cell = model.architecture.resolved_cell
    if isinstance(cell, DefinedCell):
        return _write_step(model, cell)
    return onnx_tracing.trace_step(model, list(_state_widths(model)))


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
    exported = _one_step(model)
    helper.set_model_props(exported, {"vocabulary": json.dumps(vocabulary.words)})
    if format == "sherpa-online":
        exported = sherpa.online(exported, model, vocabulary)
    elif format == "sherpa-offline":
        exported = sherpa.offline(exported, vocabulary)
    exported.producer_name = "wordlm"
    exported.producer_version = package.VERSION
    text_options = {"tokenizer": data.tokenizer, "lowercase": data.lowercase}
    exported.metadata_props.add(key="text", value=json.dumps(text_options))
    checker.check_model(exported)
    with output.replacing() as file:
        file.write(exported.SerializeToString())

"""Writes one step of a model as an ONNX graph, with its state as input and output.

Inputs: token [batch], and h0, c0, h1, ... [batch, width]. Outputs: log_probs [batch, vocabulary],
and next_h0, next_c0, ... A GRU has no c.
"""

import json
from pathlib import Path

import numpy as np
from torch import Tensor

from lm.data.config import DataConfig
from lm.data.vocabulary import Vocabulary
from lm.model import Architecture, LanguageModel
from lm.system import atomic, package
from lm.system.errors import UserError

try:
    from onnx import NodeProto, TensorProto, ValueInfoProto, checker, helper, numpy_helper
except ImportError as error:
    raise UserError("exporting needs the onnx package; run `pip install onnx`") from error

_OPSET = 17
_IR_VERSION = 8
_LARGEST_BYTES = 2**31 - 2**24


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[int, TensorProto] = {}
        self._kept: list[Tensor | float] = []  # alive, so that no other value gets the same id

    def _name(self, value: str | Tensor | float) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self.constants:  # a tied matrix is stored once
            array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.array(value, np.float32)
            self.constants[id(value)] = numpy_helper.from_array(array, f"constant{len(self.constants)}")
            self._kept.append(value)
        return str(self.constants[id(value)].name)

    def node(self, operator: str, *inputs: str | Tensor | float, name: str = "", **attributes: int) -> str:
        name = name or f"value{len(self.nodes)}"
        input_names = [self._name(value) for value in inputs]
        node = helper.make_node(operator, input_names, [name])
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.nodes.append(node)
        return name

    def linear(self, x: str, *weight_and_bias: Tensor) -> str:
        return self.node("Gemm", x, *weight_and_bias, transB=1)

    def split(self, x: str, parts: int) -> list[str]:
        names = [f"{x}_{part}" for part in range(parts)]
        self.nodes.append(helper.make_node("Split", [x], names, axis=1))
        return names

    def zoneout(self, rate: float, before: str, after: str) -> str:
        if rate:
            kept = self.node("Mul", before, rate)
            renewed = self.node("Mul", after, 1 - rate)
            after = self.node("Add", kept, renewed)
        return self.node("Identity", after, name=f"next_{before}")


def _lstm_step(graph: _Graph, from_x: str, from_h: str, c: str) -> tuple[str, str]:
    """The new h and c."""
    i, f, candidate, o = graph.split(graph.node("Add", from_x, from_h), 4)
    kept = graph.node("Mul", graph.node("Sigmoid", f), c)
    written = graph.node("Mul", graph.node("Sigmoid", i), graph.node("Tanh", candidate))
    new_c = graph.node("Add", kept, written)
    new_h = graph.node("Mul", graph.node("Sigmoid", o), graph.node("Tanh", new_c))
    return new_h, new_c


def _gru_step(graph: _Graph, from_x: str, from_h: str, h: str) -> str:
    x_r, x_z, x_n = graph.split(from_x, 3)
    h_r, h_z, h_n = graph.split(from_h, 3)
    reset = graph.node("Sigmoid", graph.node("Add", x_r, h_r))
    recalled = graph.node("Mul", reset, h_n)
    candidate = graph.node("Tanh", graph.node("Add", x_n, recalled))
    update = graph.node("Sigmoid", graph.node("Add", x_z, h_z))
    kept = graph.node("Mul", update, graph.node("Sub", h, candidate))
    return graph.node("Add", candidate, kept)


def _layer(graph: _Graph, architecture: Architecture, x: str, weights: list[Tensor], index: int) -> str:
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    h = f"h{index}"
    from_x = graph.linear(x, weight_ih, bias_ih)
    from_h = graph.linear(h, weight_hh, bias_hh)
    if architecture.cell == "lstm":
        c = f"c{index}"
        new_h, new_c = _lstm_step(graph, from_x, from_h, c)
        graph.zoneout(architecture.zoneout_c, c, new_c)
    else:
        new_h = _gru_step(graph, from_x, from_h, h)
    return graph.zoneout(architecture.zoneout_h, h, new_h)


def _trace_step(model: LanguageModel) -> tuple[_Graph, dict[str, int]]:
    """The graph, and the width of each part of the state."""
    graph = _Graph()
    embedded = graph.node("Gather", model.embedding.weight, "token")
    x = embedded
    state_widths = {}
    layers = [weights for stack in model.stacks for weights in stack.all_weights]
    for index, weights in enumerate(layers):
        x = _layer(graph, model.architecture, x, weights, index)
        weight_hh = weights[1]  # [gates * width, width]
        state_widths[f"h{index}"] = weight_hh.shape[1]
        if model.architecture.cell == "lstm":
            state_widths[f"c{index}"] = weight_hh.shape[1]
    if model.projection is not None:
        x = graph.linear(x, model.projection.weight)
    if model.shortcut is not None:
        x = graph.node("Add", x, graph.linear(embedded, model.shortcut.weight))
    logits = graph.linear(x, model.head.weight, model.head.bias)
    graph.node("LogSoftmax", logits, name="log_probs", axis=1)
    return graph, state_widths


def _float_port(name: str, width: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width])


def export_onnx(model: LanguageModel, vocabulary: Vocabulary, data: DataConfig, path: Path) -> None:
    if 4 * model.architecture.weights(len(vocabulary)) > _LARGEST_BYTES:
        raise UserError(
            "the model is over the 2 GiB that one ONNX file can hold; train one with a lower data.max_vocab"
        )
    graph, state_widths = _trace_step(model)
    inputs = [helper.make_tensor_value_info("token", TensorProto.INT64, ["batch"])]
    outputs = [_float_port("log_probs", len(vocabulary))]
    for name, width in state_widths.items():
        inputs.append(_float_port(name, width))
        outputs.append(_float_port(f"next_{name}", width))
    exported = helper.make_model(
        helper.make_graph(graph.nodes, "wordlm_step", inputs, outputs, list(graph.constants.values())),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="wordlm",
        producer_version=package.VERSION,
    )
    text_options = {"tokenizer": data.tokenizer, "lowercase": data.lowercase}
    helper.set_model_props(exported, {"vocabulary": json.dumps(vocabulary.words), "text": json.dumps(text_options)})
    checker.check_model(exported)
    with atomic.replacing(path) as file:
        file.write(exported.SerializeToString())

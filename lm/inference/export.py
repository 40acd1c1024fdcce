"""Writes one step of a model as an ONNX graph, with its state as input and output.

Inputs: token [batch], and h0, c0, h1, ... [batch, width]. Outputs: log_probs [batch, vocabulary],
and next_h0, next_c0, ... A GRU has no c.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lm import __version__
from lm.data.config import DataConfig
from lm.data.vocabulary import Vocabulary
from lm.model import LanguageModel
from lm.system import atomic
from lm.system.errors import UserError

try:
    from onnx import TensorProto, checker, helper, numpy_helper
except ImportError as error:
    raise UserError("exporting needs the onnx package; run `pip install onnx`") from error

_OPSET, _IR_VERSION = 17, 8
_LARGEST_BYTES = 2**31 - 2**24


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[int, Any] = {}
        self._kept: list[Tensor | float] = []

    def _name(self, value: str | Tensor | float) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self.constants:  # a tied matrix is stored once
            array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.array(value, np.float32)
            self.constants[id(value)] = numpy_helper.from_array(array, f"constant{len(self.constants)}")
            self._kept.append(value)
        return str(self.constants[id(value)].name)

    def __call__(self, operator: str, *inputs: str | Tensor | float, name: str = "", **attributes: Any) -> str:
        name = name or f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, [self._name(i) for i in inputs], [name], **attributes))
        return name

    def linear(self, x: str, *weight_and_bias: Tensor) -> str:
        return self("Gemm", x, *weight_and_bias, transB=1)

    def split(self, x: str, parts: int) -> list[str]:
        names = [f"{x}_{part}" for part in range(parts)]
        self.nodes.append(helper.make_node("Split", [x], names, axis=1))
        return names

    def zoneout(self, rate: float, before: str, after: str) -> str:
        blend = self("Add", self("Mul", before, rate), self("Mul", after, 1 - rate)) if rate else after
        return self("Identity", blend, name=f"next_{before}")


def _layer(g: _Graph, model: LanguageModel, x: str, weights: list[Tensor], index: int) -> str:
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    architecture, h, c = model.architecture, f"h{index}", f"c{index}"
    from_x, from_h = g.linear(x, weight_ih, bias_ih), g.linear(h, weight_hh, bias_hh)
    if architecture.cell == "lstm":
        i, f, candidate, o = g.split(g("Add", from_x, from_h), 4)
        new_c = g("Add", g("Mul", g("Sigmoid", f), c), g("Mul", g("Sigmoid", i), g("Tanh", candidate)))
        new_h = g("Mul", g("Sigmoid", o), g("Tanh", new_c))
        g.zoneout(architecture.zoneout_c, c, new_c)
    else:
        (x_r, x_z, x_n), (h_r, h_z, h_n) = g.split(from_x, 3), g.split(from_h, 3)
        n = g("Tanh", g("Add", x_n, g("Mul", g("Sigmoid", g("Add", x_r, h_r)), h_n)))
        new_h = g("Add", n, g("Mul", g("Sigmoid", g("Add", x_z, h_z)), g("Sub", h, n)))
    return g.zoneout(architecture.zoneout_h, h, new_h)


def export_onnx(model: LanguageModel, vocabulary: Vocabulary, data: DataConfig, path: Path) -> None:
    if 4 * model.architecture.weights(len(vocabulary)) > _LARGEST_BYTES:
        raise UserError(
            "the model is over the 2 GiB that one ONNX file can hold; train one with a lower data.max_vocab"
        )
    g = _Graph()
    x = embedded = g("Gather", model.embedding.weight, "token")
    states: dict[str, int] = {}
    for index, weights in enumerate(weights for stack in model.stacks for weights in stack.all_weights):
        x = _layer(g, model, x, weights, index)
        states |= {
            f"{part}{index}": weights[1].shape[1] for part in ("hc" if model.architecture.cell == "lstm" else "h")
        }
    if model.projection is not None:
        x = g.linear(x, model.projection.weight)
    if model.shortcut is not None:
        x = g("Add", x, g.linear(embedded, model.shortcut.weight))
    g("LogSoftmax", g.linear(x, model.head.weight, model.head.bias), name="log_probs", axis=1)

    def matrices(widths: dict[str, int]) -> list[Any]:
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", n]) for name, n in widths.items()]

    inputs = [helper.make_tensor_value_info("token", TensorProto.INT64, ["batch"]), *matrices(states)]
    outputs = matrices({"log_probs": len(vocabulary)} | {f"next_{name}": width for name, width in states.items()})
    exported = helper.make_model(
        helper.make_graph(g.nodes, "wordlm_step", inputs, outputs, list(g.constants.values())),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="wordlm",
        producer_version=__version__,
    )
    text_options = {key: value for key, value in dataclasses.asdict(data).items() if key in ("tokenizer", "lowercase")}
    helper.set_model_props(exported, {"vocabulary": json.dumps(vocabulary.words), "text": json.dumps(text_options)})
    checker.check_model(exported)
    with atomic.replacing(path) as file:
        file.write(exported.SerializeToString())

"""Builds an ONNX graph node by node."""

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

Input = str | Tensor | float  # a node's output, or a constant


class Graph:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix  # starts the names generated for nodes and constants
        self.nodes: list[NodeProto] = []
        self.constants: dict[int, TensorProto] = {}
        self._kept: list[Tensor | float] = []  # kept alive, so that no other value gets the same id()

    def _name(self, value: Input) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self.constants:  # a constant that is used twice is stored once
            array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.array(value, np.float32)
            self.constants[id(value)] = numpy_helper.from_array(array, f"{self._prefix}constant{len(self.constants)}")
            self._kept.append(value)
        return str(self.constants[id(value)].name)

    def node(self, operator: str, *inputs: Input, name: str = "", **attributes: int) -> str:
        name = name or f"{self._prefix}value{len(self.nodes)}"
        input_names = [self._name(value) for value in inputs]
        node = helper.make_node(operator, input_names, [name])
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.nodes.append(node)
        return name

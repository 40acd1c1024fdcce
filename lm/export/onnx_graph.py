"""Builds an ONNX graph node by node, a cell's equations included."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from lm.rnn.equations.equations import Equations, Operand, Value

Input = str | Tensor | float  # a node's output, or a constant

# The operations of a cell that are one ONNX operator.
_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "neg": "Neg",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "relu": "Relu",
    "exp": "Exp",
    "log": "Log",
    "sqrt": "Sqrt",
    "abs": "Abs",
    "softplus": "Softplus",
    "minimum": "Min",
    "maximum": "Max",
    "clamp_min": "Max",
    "clamp_max": "Min",
    "where": "Where",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "eq": "Equal",
}


class Graph:
    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix  # starts the names generated for nodes and constants
        self.nodes: list[NodeProto] = []
        self.constants: dict[int, TensorProto] = {}
        self._kept: list[Tensor | float] = []  # kept alive, so that no other value gets the same id()

    def _name(self, value: Input) -> str:
        if isinstance(value, str):
            return value
        if id(value) not in self.constants:  # a tied matrix is stored once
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

    def linear(self, x: str, *weight_and_bias: Tensor) -> str:
        return self.node("Gemm", x, *weight_and_bias, transB=1)

    def split(self, x: str, parts: int) -> list[str]:
        names = [f"{x}_{part}" for part in range(parts)]
        self.nodes.append(helper.make_node("Split", [x], names, axis=1))
        return names

    def cell(self, equations: Equations, arguments: dict[str, Sequence[str]]) -> list[str]:
        """Adds a cell's equations, and returns the names of the new states.

        `arguments` has the names of the cell's x, r, state and v.
        """
        computed: list[str] = []
        values = {**arguments, "t": computed}

        def find(operand: Operand) -> Input:
            return values[operand.kind][operand.number] if isinstance(operand, Value) else operand

        for operation, operands in equations.steps:
            computed.append(self._operation(operation, *map(find, operands)))
        return [values[result.kind][result.number] for result in equations.results]

    def _operation(self, operation: str, *inputs: Input) -> str:
        if operation == "ne":
            return self.node("Not", self.node("Equal", *inputs))
        if operation == "clamp":
            value, low, high = inputs
            return self.node("Min", self.node("Max", value, low), high)
        if operation == "logsigmoid":
            return self.node("Neg", self.node("Softplus", self.node("Neg", *inputs)))
        if operation == "silu":
            return self.node("Mul", *inputs, self.node("Sigmoid", *inputs))
        return self.node(_OPERATORS[operation], *inputs)

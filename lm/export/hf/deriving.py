"""Derives Python source for one step of a network, by tracing the network's own forward pass.

The source has only PyTorch's operators, numbers, and names that we have made.
"""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export.graph_signature import InputKind
from torch.fx import Node

from lm.export.hf.starting import start_function
from lm.export.stepping import Step, culprit_in
from lm.model import LanguageModel
from lm.model.layers import LayerState
from lm.model.layers.recurrent import Stack
from lm.system.errors import UserError, first_line

_HEADER = '''"""One step of the network, as wordlm traced it.

`token` is [batch], and `vector` is its embedding. `state` is a list of tensors, each [batch, width].
"""

import torch

aten = torch.ops.aten
'''
_ARITHMETIC = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//", operator.mod: "%"}
_CHECKS = ("_assert", "sym_constrain")  # of what was seen while tracing, such as the device


class Derived(NamedTuple):
    source: str  # defines `predict`, `read` and `start`
    weights: dict[str, Tensor]  # by the names that the source has for them
    learnt: list[str]  # the names of the trainable weights; the others are constants
    state_widths: list[int]


class _Unwritable(Exception):
    pass


class _StepWithLayers(Step):
    """Runs one step from a token and its embedding, and also returns the hidden states.

    The results are the log-probabilities, the head's input, each layer's output, and the parts of the next state.
    """

    def forward(self, token: Tensor, vector: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:  # type: ignore[override]
        outputs: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for layer in self.model.layers:
                hooks.enter_context(layer.register_forward_hook(functools.partial(_note_outputs, outputs)))
            log_probabilities, features, next_parts = self.advance(token, parts, vector[None])
        return log_probabilities, features.head_input[0], *outputs, *next_parts


def _note_outputs(outputs: list[Tensor], layer: nn.Module, _: object, result: tuple[Tensor, LayerState]) -> None:
    """Appends a block's output to `outputs`, or for a recurrent stack the hidden state h of each of its layers."""
    x, state = result
    outputs += state[:: layer.cell.states] if isinstance(layer, Stack) else [x[0]]


def derive(model: LanguageModel) -> Derived:
    step = _StepWithLayers(model)
    token, parts = step.example_inputs()
    example = (token, step.model.embedding.weight[token], parts)
    batch = {0: torch.export.Dim("batch")}
    try:
        program = torch.export.export(step, example, dynamic_shapes=(batch, batch, [batch] * len(parts)))
        inputs, weights, targets = _inputs_of(program)
        log_probabilities, hidden, *rest = program.graph.output_node().args[0]
        layers, state = rest[: model.architecture.num_layers], rest[model.architecture.num_layers :]
        nodes = program.graph.nodes
        functions = [
            _function("predict", "the next word's log-probabilities", nodes, inputs, log_probabilities, layers, state),
            _function("read", "the head's input", nodes, inputs, hidden, layers, state),
        ]
    except Exception as error:  # a part may be anyone's
        raise UserError(
            f"torch cannot export {culprit_in(model)} ({first_line(error)}); simplify its forward"
        ) from error
    functions.append(start_function(model, weights, targets))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    learnt = [name for name, target in targets.items() if target in parameters]
    return Derived("\n\n".join([_HEADER, *functions]), weights, learnt, [part.shape[1] for part in parts])


def _inputs_of(program: torch.export.ExportedProgram) -> tuple[dict[str, str], dict[str, Tensor], dict[str, str]]:
    """Returns the source expression for each graph input, the weight tensors, and each weight's name in the network.

    A tied matrix appears once.
    """
    tensors = program.state_dict | program.constants
    specs = program.graph_signature.input_specs
    token, vector, *state = (spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT)
    expressions = {token: "token", vector: "vector"} | {name: f"state[{place}]" for place, name in enumerate(state)}
    weights: dict[str, Tensor] = {}
    targets = {}
    for spec in specs:
        if spec.kind != InputKind.USER_INPUT:
            tensor = tensors[str(spec.target)]
            assert isinstance(tensor, Tensor)
            target = str(spec.target).removeprefix("model.")
            name = next((name for name, known in weights.items() if known.is_set_to(tensor)), None)
            name = name or _new_name(target, weights)
            weights[name] = tensor.detach()
            targets[name] = target
            expressions[spec.arg.name] = f"weights[{name!r}]"
    return expressions, weights, targets


def _new_name(target: str, taken: Iterable[str]) -> str:
    name = "w_" + re.sub(r"\W", "_", target, flags=re.ASCII)
    while name in taken:
        name += "_"
    return name


def _function(
    name: str,
    result: str,
    nodes: Iterable[Node],
    inputs: dict[str, str],
    output: Node,
    layers: list[Node],
    state: list[Node],
) -> str:
    """Writes the operations that these outputs need. An operation that writes in place is always kept."""
    operations = [node for node in nodes if node.op == "call_function" and not _is_check(node)]
    needed = {output, *layers, *state, *filter(_writes_in_place, operations)}
    for node in reversed(operations):
        if node in needed:
            needed.update(node.all_input_nodes)
    names = inputs | {node.name: f"v{number}" for number, node in enumerate(filter(needed.__contains__, operations))}
    body = [f"{names[node.name]} = {_call(node, names)}" for node in operations if node in needed]
    body.append(f"return {_value(output, names)}, {_value(layers, names)}, {_value(state, names)}")
    lines = [f'"""Returns {result}, the output of each layer, and the next state."""', *body]
    return f"def {name}(weights, token, vector, state):\n" + "".join(f"    {line}\n" for line in lines)


def _is_check(node: Node) -> bool:
    return any(mark in str(node.target) for mark in _CHECKS)


def _writes_in_place(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _call(node: Node, names: dict[str, str]) -> str:
    arguments = [_value(argument, names) for argument in node.args]
    if node.target is operator.getitem:
        return f"{arguments[0]}[{arguments[1]}]"
    if node.target in _ARITHMETIC:
        return f" {_ARITHMETIC[node.target]} ".join(arguments)
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        raise _Unwritable(f"it uses {node.target}, which is not one of PyTorch's plain operators")
    arguments += [f"{key}={_value(value, names)}" for key, value in node.kwargs.items()]
    return f"{node.target}({', '.join(arguments)})"


def _value(value: Any, names: dict[str, str]) -> str:
    if isinstance(value, Node):
        return names[value.name]
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value(item, names) for item in value)}]"
    if isinstance(value, torch.device):
        return "token.device"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, int | float | str | None | torch.dtype | torch.layout | torch.memory_format):
        return repr(value)
    raise _Unwritable(f"it passes on a {type(value).__name__}")

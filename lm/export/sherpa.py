"""Wraps the one-step ONNX graph in the two interfaces that sherpa-onnx has for a language model."""

import json
from typing import NamedTuple

import torch
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, compose, helper
from torch import Tensor

from lm.data.splitters.pieces import PieceSplitter
from lm.data.vocabulary import EOS, EOS_ID, UNK, Vocabulary
from lm.export.onnx_graph import Graph
from lm.model import LanguageModel
from lm.system.errors import UserError

_ICEFALL_END = "<sos/eos>"  # icefall's SentencePiece models have this piece in place of an end-of-sentence id
_FIRST_AXIS = torch.tensor([0])
_SECOND_AXIS = torch.tensor([1])


class _Tokens(NamedTuple):
    """Lists the tokens as the speech recogniser numbers them, with the model's own id for each."""

    names: list[str]
    own_ids: Tensor  # the model's id for each
    end: int

    def metadata(self) -> dict[str, object]:
        sizes = {"sos_id": self.end, "eos_id": self.end, "vocab_size": len(self.names)}
        return {"model_type": "rnnlm", "version": 1, **sizes, "vocabulary": json.dumps(self.names)}


def _tokens_of(vocabulary: Vocabulary) -> _Tokens:
    if vocabulary.tokenizer_model is None:
        return _Tokens(vocabulary.words, torch.arange(len(vocabulary)), EOS_ID)
    processor = PieceSplitter(vocabulary.tokenizer_model).processor
    names = processor.id_to_piece(list(range(processor.get_piece_size())))
    if processor.eos_id() >= 0:
        end = processor.eos_id()
    elif _ICEFALL_END in names:
        end = names.index(_ICEFALL_END)
    else:
        names = list(dict.fromkeys([*names, EOS]))
        end = names.index(EOS)
    own_names = {end: EOS, processor.unk_id(): UNK}
    own_ids = vocabulary.encode(own_names.get(number, name) for number, name in enumerate(names))
    return _Tokens(names, torch.tensor(own_ids), end)


def _inner(step: ModelProto) -> GraphProto:
    """Returns the one-step graph with a prefix on its names, so that it can be put inside another graph.

    Its first input is the token and its first output the log-probabilities. The states follow in both.
    """
    return compose.add_prefix_graph(step.graph, "step_")


def _ints(name: str, shape: list[str | int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.INT64, shape)


def _floats(name: str, shape: list[str | int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _as_model(graph: GraphProto, step: ModelProto, metadata: dict[str, object]) -> ModelProto:
    model = helper.make_model(graph, opset_imports=step.opset_import, ir_version=step.ir_version)
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    return model


def check_online(model: LanguageModel) -> None:
    if not model.architecture.is_classic:
        raise UserError(
            "sherpa-online holds only the h and c of plain recurrent layers under a softmax; "
            "use --format sherpa-offline or step"
        )
    states = model.architecture.resolved_cell.states
    if states > 2:
        raise UserError(
            f"sherpa-online holds two states, and {model.architecture.cell} has {states}; "
            "use --format sherpa-offline, or another cell"
        )
    if model.last_rnn is not None:
        raise UserError(
            f"sherpa-online holds layers of one width, and these have {model.rnn.hidden_size} and "
            f"{model.last_rnn.hidden_size}; use --format sherpa-offline, or train with model.projection=true"
        )


def online(step: ModelProto, model: LanguageModel, vocabulary: Vocabulary) -> ModelProto:
    """Wraps the one-step graph in sherpa-onnx's online interface, which reads one token at a time.

    x [N, 1], h0, c0 [layers, N, hidden] -> log_softmax [N, vocabulary], next_h0, next_c0.
    """
    tokens = _tokens_of(vocabulary)
    inner = _inner(step)
    token, *before = (port.name for port in inner.input)
    log_probs, *after = (port.name for port in inner.output)
    state_names = ["h0", "c0"][: model.rnn.cell.states]

    graph = Graph()
    graph.node("Gather", tokens.own_ids, graph.node("Squeeze", "x", _SECOND_AXIS), name=token)
    for place, name in enumerate(before):
        layer, kind = divmod(place, len(state_names))
        graph.node("Gather", state_names[kind], torch.tensor(layer), name=name)
    graph.nodes += inner.node
    graph.node("Gather", log_probs, tokens.own_ids, name="log_softmax", axis=1)
    for kind, name in enumerate(state_names):
        layers = [graph.node("Unsqueeze", layer, _FIRST_AXIS) for layer in after[kind :: len(state_names)]]
        graph.node("Concat", *layers, name=f"next_{name}", axis=0)
    if "c0" not in state_names:
        graph.node("Identity", "c0", name="next_c0")

    state_shape: list[str | int] = [model.rnn.num_layers, "N", model.rnn.hidden_size]
    inputs = [_ints("x", ["N", 1]), _floats("h0", state_shape), _floats("c0", state_shape)]
    outputs = [_floats("log_softmax", ["N", len(tokens.names)])]
    outputs += [_floats("next_h0", state_shape), _floats("next_c0", state_shape)]
    whole = helper.make_graph(graph.nodes, "wordlm", inputs, outputs, [*inner.initializer, *graph.constants.values()])
    sizes = {
        "num_layers": model.rnn.num_layers,
        "hidden_size": model.rnn.hidden_size,
        "embedding_dim": model.architecture.input_width,
    }
    return _as_model(whole, step, tokens.metadata() | sizes)


def _scan_body(inner: GraphProto) -> GraphProto:
    """Returns the body of the Scan loop, which takes one step and scores its target.

    states, token [N], target [N, 1] -> new states, the target's log-probability [N, 1].
    """
    token, *before = inner.input
    log_probs, *after = inner.output
    graph = Graph("body_")
    graph.nodes += inner.node
    graph.node("GatherElements", log_probs.name, "target", name="of_target", axis=1)
    inputs = [*before, token, _ints("target", ["batch", 1])]
    return helper.make_graph(graph.nodes, "wordlm_step", inputs, [*after, _floats("of_target", ["batch", 1])])


def offline(step: ModelProto, vocabulary: Vocabulary) -> ModelProto:
    """Wraps the one-step graph in sherpa-onnx's offline interface, which scores whole lines.

    x [N, L], x_lens [N] -> nll [N], with the end of the line included.
    """
    tokens = _tokens_of(vocabulary)
    inner = _inner(step)
    graph = Graph()
    words = graph.node("Transpose", "x")  # time comes first from here on
    end = torch.tensor(tokens.end)
    longer = graph.node("Pad", words, torch.tensor([0, 0, 1, 0]), end)  # [L + 1, N]
    steps = graph.node("Gather", graph.node("Shape", longer), torch.tensor(0))
    places = graph.node("Unsqueeze", graph.node("Range", torch.tensor(0), steps, torch.tensor(1)), _SECOND_AXIS)
    ended = graph.node("Where", graph.node("Less", places, "x_lens"), longer, end)
    targets = graph.node("Gather", tokens.own_ids, ended)
    all_but_last = graph.node("Slice", targets, torch.tensor([0]), torch.tensor([-1]))
    inputs = graph.node("Pad", all_but_last, torch.tensor([1, 0, 0, 0]), torch.tensor(EOS_ID))

    zero_states = []
    for port in inner.input[1:]:
        width = torch.tensor([port.type.tensor_type.shape.dim[1].dim_value])
        shape = graph.node("Concat", graph.node("Shape", "x_lens"), width, axis=0)
        zeros = graph.node("ConstantOfShape", shape)
        zero_states.append(graph.node("Cast", zeros, to=port.type.tensor_type.elem_type))
    scanned = [inputs, graph.node("Unsqueeze", targets, torch.tensor([2]))]
    results = [*(f"last_{name}" for name in zero_states), "of_targets"]
    graph.nodes.append(
        helper.make_node("Scan", [*zero_states, *scanned], results, body=_scan_body(inner), num_scan_inputs=2)
    )

    losses = graph.node("Neg", graph.node("Squeeze", "of_targets", torch.tensor([2])))
    counted = graph.node("Where", graph.node("LessOrEqual", places, "x_lens"), losses, 0.0)
    total = graph.node("ReduceSum", graph.node("Cast", counted, to=TensorProto.DOUBLE), _FIRST_AXIS, keepdims=0)
    graph.node("Cast", total, name="nll", to=TensorProto.FLOAT)
    ports = [_ints("x", ["N", "L"]), _ints("x_lens", ["N"])]
    constants = [*inner.initializer, *graph.constants.values()]
    whole = helper.make_graph(graph.nodes, "wordlm", ports, [_floats("nll", ["N"])], constants)
    return _as_model(whole, step, tokens.metadata())

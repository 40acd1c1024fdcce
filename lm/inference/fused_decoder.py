"""Runs one step of a whole model in one call of csrc/cpu/decoder.cpp, using a second, packed copy of the matrices."""

import ctypes

import torch
from torch import Tensor

from lm.kernels import abi, buffers, library
from lm.model import LanguageModel
from lm.model.heads.softmax import Softmax
from lm.model.matrices import Linear
from lm.ops.linear import product
from lm.rnn.definition import DefinedCell
from lm.rnn.layers import Layers

_CPU = torch.device("cpu")
_WIDEST_VECTOR = 16


def _packed(weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    packed = buffers.empty((outputs + -outputs % _WIDEST_VECTOR, inputs), weight)
    library.call_on_cpu("pack", "Packing", {"outputs": outputs, "inputs": inputs, "weight": weight, "packed": packed})
    return packed


def _packed_if_present(matrix: Linear | None) -> Tensor | None:
    return None if matrix is None else _packed(matrix.weight)


def _layer_struct(cell: DefinedCell, stack: Layers, layer: int) -> ctypes.Structure:
    weights = stack.weights_of(f"_l{layer}")
    return abi.pack(
        "DecoderLayer",
        _CPU,
        hidden=stack.hidden_size,
        gate_count=cell.gates,
        states=cell.states,
        weight_ih=_packed(weights["weight_ih"]),
        weight_hh=_packed(weights["weight_hh"]) if cell.recurrent else None,
        bias_ih=weights["bias_ih"],
        bias_hh=weights["bias_hh"],
        vectors=weights["vectors"],
        rate_h=stack.zoneout_h,
        rate_c=stack.zoneout_c,
    )


class FusedDecoder:
    """Steps a classic network. Its state is the network's, side by side in one tensor [hypotheses, all widths]."""

    @staticmethod
    def suits(model: LanguageModel) -> bool:
        is_float32_on_cpu = model.device.type == "cpu" and model.embedding.weight.dtype == torch.float32
        return model.fused and model.architecture.is_classic and is_float32_on_cpu

    def __init__(self, model: LanguageModel) -> None:
        cell = model.architecture.resolved_cell
        assert isinstance(cell, DefinedCell) and isinstance(model.head, Softmax)
        self.head = model.head
        self._kernels = library.library_for(_CPU)
        self._model = model
        self._vocab_size = model.vocab_size
        # The array holds copies of the structs, so it is this list that keeps their tensors alive.
        self._layers = [
            _layer_struct(cell, stack, layer) for stack in model.stacks for layer in range(stack.num_layers)
        ]
        self._array = (abi.STRUCTS["DecoderLayer"] * len(self._layers))(*self._layers)
        self._struct = abi.pack(
            "Decoder",
            _CPU,
            vocabulary=model.vocab_size,
            inputs=model.architecture.input_width,
            head_width=model.architecture.head_width,
            state_width=cell.states * sum(stack.num_layers * stack.hidden_size for stack in model.stacks),
            layer_count=len(self._layers),
            layers=ctypes.addressof(self._array),
            cell_step=library.cell_library_for(cell.source(), _CPU).address_of("cell_forward"),
            embedding=model.embedding.weight,
            projection=_packed_if_present(model.projection),
            shortcut=_packed_if_present(model.shortcut),
            head=_packed(model.head.weight),
            bias=model.head.bias,
        )

    def step(self, ids: list[int], state: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities and the next state. The caller must have checked the ids and the state."""
        log_probs = state.new_empty(len(ids), self._vocab_size)
        id_array = (ctypes.c_int64 * len(ids))(*ids)
        return log_probs, self._run(state, ids=ctypes.addressof(id_array), log_probs=log_probs.data_ptr())

    def input_terms(self, words: Tensor) -> Tensor:
        """Returns what each word adds to the first layer's gates."""
        return product(self._model.embedding.weight[words], self._model.rnn.weight_ih_l0.T)

    def advance(self, ids: Tensor, state: Tensor, input_terms: Tensor, term_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a step without the head, and returns the head's input and the next state.

        `term_rows` has each id's row in `input_terms`.
        """
        head_input = buffers.empty((len(ids), self._model.architecture.head_width), state)
        tensors = {"ids": ids, "input_terms": input_terms, "term_rows": term_rows, "head_input": head_input}
        return head_input, self._run(state, **{name: tensor.data_ptr() for name, tensor in tensors.items()})

    def _run(self, state: Tensor, **addresses: int) -> Tensor:
        state = state.contiguous()
        next_state = torch.empty_like(state)
        struct = abi.STRUCTS["Decoder"].from_buffer_copy(self._struct)  # a copy, so that threads do not share it
        struct.batch = state.shape[0]
        struct.state = state.data_ptr()
        struct.next_state = next_state.data_ptr()
        for field, address in addresses.items():
            setattr(struct, field, address)
        self._kernels.call("decode", struct, _CPU)
        return next_state

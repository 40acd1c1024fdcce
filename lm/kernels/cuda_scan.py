"""Runs a layer on a GPU: our time loop, between cuBLAS's products. `Layer` in csrc/abi.h names the fields."""

import torch
from torch import Tensor

from lm.kernels import abi, cuda_loops
from lm.kernels.abi import Fields
from lm.kernels.cuda_matrices import Copies, padded_size
from lm.kernels.library import Library

States = list[tuple[Tensor, Tensor]]  # each to be copied from the second tensor to the first


def forward(kernels: Library, fields: Fields, initial: States, final: States) -> None:
    if not fields["batch"]:
        return
    dtype = abi.PRECISIONS[fields["precision"]]
    copies = Copies()
    for target, source in initial:
        copies.add(target, source)
    x = copies.padded(fields["x"].flatten(0, 1), dtype)
    weight_ih = copies.padded(fields["weight_ih"], dtype, rows_too=True)
    _, first_h = initial[0]
    loop_fields = _loop_fields(kernels, fields, copies, first_h)
    copies.run()

    input_terms = fields["gates"].flatten(0, 1)[:, : len(fields["weight_ih"])]
    copies.product(input_terms, x, weight_ih.T)
    copies.run()
    kernels.call("forward", abi.pack("Layer", x.device, **fields | loop_fields), x.device)
    for target, source in final:
        copies.add(target, source)
    copies.run()


def backward(kernels: Library, fields: Fields, final_gradients: States) -> None:
    """Runs the backward pass, and fills each gradient for which `fields` has a tensor."""
    if not fields["batch"]:
        for name in ("d_weight_ih", "d_weight_hh", "d_weight_hr", "d_bias_ih", "d_bias_hh"):
            if name in fields:
                fields[name].zero_()
        return
    device = fields["x"].device
    copies = Copies()
    for target, source in final_gradients:
        copies.add(target, source)
    loop_fields = _loop_fields(kernels, fields, copies, None)
    factors = _right_factors(fields, copies)
    copies.run()
    kernels.call("backward", abi.pack("Layer", device, **fields | loop_fields), device)
    _gradients_of_inputs(fields, factors)


def _loop_fields(kernels: Library, fields: Fields, copies: Copies, first_h: Tensor | None) -> Fields:
    """Returns the weights and workspaces of the layer's time loop. `first_h` is None in the backward pass."""
    if "weight_hh" not in fields:
        return {}
    x = fields["x"]
    batch = fields["batch"]
    dtype = abi.PRECISIONS[fields["precision"]]
    own: Fields = {}
    for name in ("weight_hh", "weight_hr"):
        if name in fields:
            own[name] = copies.padded(fields[name], dtype, rows_too=True)
    shape = cuda_loops.LoopShape(kernels, x.device, fields["precision"], batch, fields["hidden"])
    if "weight_hr" not in fields and cuda_loops.loop_for(shape) == cuda_loops.PERSISTENT:
        return own | {"persistent": True, "exchange": x.new_empty(cuda_loops.exchange_bytes(shape), dtype=torch.uint8)}

    operand = own["weight_hh"]
    width = len(fields["weight_hh"])
    own["product"] = x.new_empty(batch, padded_size(max(width, fields["outputs"])))
    if first_h is None:
        own["h_operand"] = copies.zeros(batch, fields["outputs"], operand)
        own["gates_operand"] = copies.zeros(batch, width, operand)
    else:
        own["h_operand"] = operand.new_empty(batch, padded_size(fields["outputs"]))
        copies.add(own["h_operand"], first_h)
        own["hidden_operand"] = copies.zeros(batch, fields["hidden"], operand)
    return own


def _right_factors(fields: Fields, copies: Copies) -> dict[str, Tensor]:
    """Returns, for each wanted gradient, the matrix by which the time loop's gradients are multiplied to give it."""
    dtype = abi.PRECISIONS[fields["precision"]]
    x = fields["x"]
    if "lengths" in fields:  # padding has zero gate gradients, but may hold NaN
        live = torch.arange(len(x), device=x.device)[:, None] < fields["lengths"]
        x = torch.where(live[..., None], x, 0)
    previous_hs = fields["hs"][1:] if fields["reverse"] else fields["hs"][:-1]
    by_step = {"d_weight_ih": x, "d_weight_hh": previous_hs, "d_weight_hr": fields["unprojected"]}
    factors = {name: copies.padded(values.flatten(0, 1), dtype) for name, values in by_step.items() if name in fields}
    if "d_x" in fields:
        factors["d_x"] = copies.padded(fields["weight_ih"], dtype, rows_too=True)
    return factors


def _gradients_of_inputs(fields: Fields, factors: dict[str, Tensor]) -> None:
    copies = Copies()

    def padded(name: str) -> Tensor:
        return copies.padded(fields[name].flatten(0, 1), fields[name].dtype)

    d_ih = padded("d_gates_ih")  # [steps * batch, gates * hidden]
    d_hh = d_ih if fields["d_gates_hh"] is fields["d_gates_ih"] else padded("d_gates_hh")
    left_factors = {"d_x": d_ih, "d_weight_ih": d_ih.T, "d_weight_hh": d_hh.T}
    if "d_weight_hr" in fields:
        left_factors["d_weight_hr"] = padded("d_projected").T
    copies.run()
    for name, factor in factors.items():
        copies.product(fields[name].flatten(0, -2), left_factors[name], factor)
    copies.run()
    for name, source in (("d_bias_ih", "d_gates_ih"), ("d_bias_hh", "d_gates_hh")):
        if name in fields:
            torch.sum(fields[source].flatten(0, 1), 0, dtype=fields[name].dtype, out=fields[name])

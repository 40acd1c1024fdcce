"""Runs a layer on a CPU. `Layer` in csrc/abi.h names the fields.

The main library runs the time loop, and calls the cell's own library at each step. It also computes the large products
around the loop, unless they go to PyTorch. The loop is then in float32.
"""

from torch import Tensor

from lm.kernels import abi, library, products
from lm.kernels.abi import Fields
from lm.kernels.cuda_scan import States
from lm.kernels.library import Library


def forward(cell: Library, fields: Fields, initial: States, final: States) -> None:
    _copy(initial)
    if _products_go_to_torch(fields):
        input_terms = fields["gates"].flatten(0, 1)[:, : len(fields["weight_ih"])]
        _multiply(fields, fields["x"].flatten(0, 1), fields["weight_ih"].T, input_terms)
        _call("forward", cell, _for_the_loop_alone(fields) | {"x": None})
    else:
        _call("forward", cell, fields)
    _copy(final)


def backward(cell: Library, fields: Fields, final_gradients: States) -> None:
    """Runs the backward pass, and fills each gradient for which `fields` has a tensor."""
    _copy(final_gradients)
    if "lengths" in fields and "d_x" in fields:
        fields["d_x"].zero_()
    if not _products_go_to_torch(fields):
        _call("backward", cell, fields)
        return
    factors = _factors_of_gradients(fields)
    _call("backward", cell, _for_the_loop_alone(fields) | dict.fromkeys(factors))
    for name, (left, right) in factors.items():
        _multiply(fields, left, right, fields[name].flatten(0, -2))


def _products_go_to_torch(fields: Fields) -> bool:
    if "lengths" in fields:  # only ours skip the padding
        return False
    sides = (fields["steps"] * fields["batch"], fields["inputs"], fields["hidden"])
    return products.go_to_torch(abi.PRECISIONS[fields["precision"]], *sides)


def _for_the_loop_alone(fields: Fields) -> Fields:
    return fields | {"precision": abi.PRECISIONS.index(fields["x"].dtype)}


def _factors_of_gradients(fields: Fields) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns the two matrices whose product is each wanted gradient, once the time loop has run."""

    def by_token(name: str) -> Tensor:
        tokens: Tensor = fields[name].flatten(0, 1)
        return tokens

    previous_hs = fields["hs"][1:] if fields["reverse"] else fields["hs"][:-1]
    factors = {
        "d_weight_hh": (by_token("d_gates_hh").T, previous_hs.flatten(0, 1)),
        "d_weight_ih": (by_token("d_gates_ih").T, by_token("x")),
        "d_x": (by_token("d_gates_ih"), fields["weight_ih"]),
    }
    if "d_weight_hr" in fields:
        factors["d_weight_hr"] = (by_token("d_projected").T, by_token("unprojected"))
    return {name: pair for name, pair in factors.items() if name in fields}


def _multiply(fields: Fields, left: Tensor, right: Tensor, out: Tensor) -> None:
    products.multiply_in_torch(left, right, abi.PRECISIONS[fields["precision"]], out)


def _copy(states: States) -> None:
    for target, source in states:
        target.copy_(source)


def _call(name: str, cell: Library, fields: Fields) -> None:
    library.call_on_cpu(name, "Layer", fields | {"cell_step": cell.address_of(f"cell_{name}")})

"""Finds and builds a layer or a head by its name. Only `import_part` imports, and only what the user has named."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lm.model import heads, layers
from lm.system.errors import UserError, first_line, is_out_of_memory, line_in
from lm.system.imports import import_class

_BUILT_IN = layers.BUILT_IN | heads.BUILT_IN
_GIVEN_BY_NETWORK = ("embedding", "backend")

_imported: dict[str, type[nn.Module]] = {}  # the user's own classes, by import path


def import_part(path: str) -> None:
    """Imports a class of the user's own, so that a model may name it."""
    _imported[path] = import_class(path, nn.Module)


def class_of(name: str) -> type[nn.Module]:
    if name in _BUILT_IN:
        built_in: type[nn.Module] = pkgutil.resolve_name(_BUILT_IN[name])
        return built_in
    if name not in _imported:
        raise UserError(f"{name} has not been imported; name it to lm.compose, and use the configuration that it gives")
    return _imported[name]


def takes(function: Callable[..., Any], argument: str) -> bool:
    """Whether the function or class has an argument of this very name."""
    return argument in inspect.signature(function).parameters


def needs(kind: type[nn.Module], argument: str) -> bool:
    """Whether the constructor has this argument, without a default."""
    parameter = inspect.signature(kind).parameters.get(argument)
    return parameter is not None and parameter.default is parameter.empty


def argument_names(name: str) -> list[str]:
    """Returns the constructor's arguments that `model.layer_args` or `model.head_args` can set, with "**" for any."""
    parameters = list(inspect.signature(class_of(name)).parameters.values())
    names = ["**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters[1:]]
    return [each for each in names if each not in (*_GIVEN_BY_NETWORK, "vocab_size")]


def accepts(name: str, argument: str) -> bool:
    return argument not in _GIVEN_BY_NETWORK and bool({argument, "**"} & set(argument_names(name)))


def build(name: str, sizes: tuple[int, ...], arguments: Mapping[str, Any], **offered: Any) -> nn.Module:
    """Builds a part from its sizes, with those of the settings' `arguments` and of the `offered` ones that it takes."""
    kind = class_of(name)
    given = {key: value for key, value in arguments.items() if accepts(name, key)}
    given |= {key: value for key, value in offered.items() if takes(kind, key) and value is not None}
    try:
        # A user's part always gets real tensors, since it may read them, or cache one for the next that is built.
        with torch.device("cpu") if name in _imported else contextlib.nullcontext():
            part = kind(*sizes, **given)
            if hasattr(part, "initial_state"):
                check_state(name, part.initial_state(2), 2, "initial_state")  # type: ignore[operator]
    except Exception as error:  # the class is anyone's
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        call = ", ".join([*map(str, sizes), *(f"{key}=..." for key in given)])
        raise UserError(
            f"{place_of(error, kind)}{name}({call}) raised {first_line(error)}; mend it, or its arguments"
        ) from error
    for weight in part.parameters():
        if nn.parameter.is_lazy(weight):
            raise UserError(f"{name} has a lazy weight, whose size cannot be counted; give each its size")
        if not weight.is_contiguous():  # the fused update needs it
            weight.data = weight.data.contiguous()
    return part


def build_layer(name: str, width: int, arguments: Mapping[str, Any], backend: str) -> nn.Module:
    layer = build(name, (width,), arguments, backend=backend)
    if not hasattr(layer, "initial_state"):
        raise UserError(f"{name} has no initial_state(batch); add one, which returns () if it needs no state")
    return layer


def check_state(name: str, state: object, batch: int, source: str) -> None:
    """Refuses a state that is not a tuple of tensors with a row for each of the batch."""
    cure = "give a tuple of tensors, each [batch, ...]"
    if not isinstance(state, tuple | list) or not all(isinstance(tensor, Tensor) for tensor in state):
        raise UserError(f"{name} gave a {type(state).__name__} as the state from {source}; {cure}")
    if any(tensor.shape[:1] != (batch,) for tensor in state):
        shapes = [list(tensor.shape) for tensor in state]
        raise UserError(f"{name} gave a state of {shapes} from {source}, for a batch of {batch}; {cure}")


def place_of(error: BaseException, kind: type) -> str:
    """Returns the line of the class's own file that an error passed through, to start a message."""
    return line_in(error, getattr(inspect.getmodule(kind), "__file__", None))

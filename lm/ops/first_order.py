"""Refuses second derivatives through a kernel. torch's `once_differentiable` can silently give zeros instead."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lm.system.errors import UserError


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise UserError(
                "this fused layer has no second derivative; use backend=cudnn if you need create_graph=True"
            )
        return backward(*arguments)

    return checked

"""The structs of `csrc/abi.h` as ctypes classes, read from the header so that they cannot drift."""

import ctypes
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SOURCES = Path(__file__).resolve().parent / "csrc"

PRECISIONS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # in the order of the header's enum

Fields = dict[str, Any]  # a struct's sizes, options and tensors, by field name

_SCALARS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}
# These arrays need not be contiguous, since their structs also hold their strides.
_STRIDED = {("MatrixScan", "q"), ("MatrixScan", "k"), ("MatrixScan", "v"), ("GatedNorm", "x"), ("GatedNorm", "gate")}
_POINTEES = {"float": torch.float32, "int64_t": torch.int64, "void": None}


def _read_header() -> tuple[dict[str, type[ctypes.Structure]], dict[tuple[str, str], torch.dtype | None]]:
    """Parses abi.h. Returns each struct's class, and the dtype that each (struct, pointer field) points to."""
    structs = {}
    dtypes = {}
    header = (SOURCES / "abi.h").read_text(encoding="utf-8")
    for name, body in re.findall(r"^struct (\w+) \{(.*?)^\};", header, re.M | re.S):
        fields: list[tuple[str, type]] = []
        for kind, star, field in re.findall(r"^  (?:const )?(\w+)(\*?) (\w+);", body, re.M):
            if star:
                fields.append((field, ctypes.c_void_p))
                dtypes[name, field] = _POINTEES[kind]
            else:
                fields.append((field, _SCALARS[kind]))
        structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ("tensors",)})
    return structs, dtypes


STRUCTS, _DTYPES = _read_header()


def pack(name: str, device: torch.device, **fields: Tensor | float | None) -> ctypes.Structure:
    """Fills a struct, checking each tensor before taking its pointer. The struct keeps the tensors alive."""
    struct = STRUCTS[name]()
    struct.tensors = fields
    for field, value in fields.items():
        if isinstance(value, Tensor):
            dtype = _DTYPES[name, field] or value.dtype
            if (
                value.dtype != dtype
                or value.device != device
                or not (value.is_contiguous() or (name, field) in _STRIDED)
            ):
                raise ValueError(
                    f"{field} must be a contiguous {dtype} tensor on {device}; "
                    f"got {value.dtype} on {value.device} with strides {value.stride()}"
                )
            value = value.data_ptr()
        setattr(struct, field, value)
    return struct


def save_for_backward(ctx: Any, fields: Fields) -> None:
    """Keeps a struct's fields in an autograd context. Its tensors go where autograd frees them, and hooks see them."""
    ctx.tensor_names = [name for name, value in fields.items() if isinstance(value, Tensor)]
    ctx.other_fields = {name: value for name, value in fields.items() if name not in ctx.tensor_names}
    ctx.save_for_backward(*(fields[name] for name in ctx.tensor_names))


def saved_fields(ctx: Any) -> Fields:
    return {**ctx.other_fields, **dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))}


def precision_of(weight: Tensor) -> int:
    """Returns the `Precision` of products with this weight: the weight's own dtype, or autocast's."""
    if weight.dtype != torch.float64 and is_autocast(weight):
        return PRECISIONS.index(torch.get_autocast_dtype(weight.device.type))
    return PRECISIONS.index(weight.dtype)


def is_autocast(weight: Tensor) -> bool:
    return not weight.is_meta and torch.is_autocast_enabled(weight.device.type)

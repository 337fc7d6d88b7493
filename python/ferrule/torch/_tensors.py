"""Tensors as arrays and back, over the same memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._values import Array

DTYPES = {
    *(torch.float16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}

# The axes from outermost in memory to innermost, or None if that is their own order.
AxisOrder = tuple[int, ...] | None


def axis_order(traced: Any) -> AxisOrder:
    """How a traced tensor lies in memory, such as (0, 2, 3, 1) for channels last."""
    if not isinstance(traced, torch.Tensor):
        return None
    sizes, strides = ([_example(each) for each in numbers] for numbers in (traced.shape, traced.stride()))
    moving = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis] > 0]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    order = tuple(next(by_stride) if axis in moving else axis for axis in range(len(sizes)))
    return None if order == tuple(range(len(order))) else order


def _example(number: Any) -> int:
    """A size's value in the traced call, read in a way that does not specialise the graph for it."""
    if not isinstance(number, torch.SymInt):
        return int(number)
    expression = number.node.expr
    hint = number.node.hint
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 2)) if hint is None else hint)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


def to_array(value: Any, order: AxisOrder = None) -> Array:
    """Not through `Tensor.numpy`, after which the caller could never resize the tensor."""
    if not isinstance(value, torch.Tensor):
        return np.array(value, np.float32 if isinstance(value, float) else None)
    if value.is_neg():  # DLPack would drop the sign that such a view applies as it is read
        value = value.resolve_neg()
    array: Array = np.from_dlpack(value.detach() if value.requires_grad else value)
    return array if order is None else array.transpose(order)


def to_tensor(array: Array, order: AxisOrder) -> torch.Tensor:
    return torch.from_numpy(array if order is None else array.transpose(inverse(order)))

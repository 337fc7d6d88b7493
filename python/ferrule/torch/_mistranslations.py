"""Operators whose translation to ONNX gives other numbers than PyTorch, and which therefore stay there.

Most agree on ordinary inputs, so the check of the first call would not catch them.
"""

from collections.abc import Callable
from typing import Any

from torch import fx

from ._internals import argument, aten


def _always(_node: fx.Node) -> bool:
    return True


def _gives_floats(node: fx.Node) -> bool:
    return bool(node.meta["val"].is_floating_point())


def _may_roll_past_the_end(node: fx.Node) -> bool:
    tensor, shifts, dims = argument(node, "self").meta["val"], argument(node, "shifts"), argument(node, "dims")
    sizes = [tensor.shape[dim] for dim in dims] or [tensor.numel()]
    return not all(type(size) is type(by) is int and abs(by) <= size for size, by in zip(sizes, shifts, strict=True))


_CASES: list[tuple[list[Any], Callable[[fx.Node], bool]]] = [
    ([aten._native_batch_norm_legit_functional, aten._upsample_bicubic2d_aa, aten._upsample_bilinear2d_aa], _always),
    # The plain formulas overflow, or lose small values.
    ([aten.logaddexp, aten.logaddexp2, aten.logcumsumexp, aten.log1p, aten.expm1], _always),
    ([aten.erfc, aten.special_erfcx, aten.special_log_ndtr], _always),
    # These round a float32 quotient, which may already have crossed an integer.
    ([aten.remainder, aten.floor_divide], _gives_floats),
    ([aten.div], lambda node: argument(node, "rounding_mode") is not None),
    # These answer otherwise for a NaN.
    ([aten.sign, aten.heaviside, aten.xlogy], _gives_floats),
    ([aten.logit], lambda node: argument(node, "eps") is not None),
    ([aten.addbmm, aten.addmv, aten.addr], lambda node: argument(node, "beta") == 0),
    # The exporter ignores these arguments.
    ([aten.avg_pool2d, aten.avg_pool3d], lambda node: argument(node, "divisor_override") is not None),
    ([aten.scatter_reduce], lambda node: argument(node, "reduce") == "mean"),
    ([aten.roll], _may_roll_past_the_end),
]
_CHECKS = {op: applies for ops, applies in _CASES for op in ops}


def is_mistranslated(node: fx.Node) -> bool:
    """For a node whose target is an ATen operator."""
    applies = _CHECKS.get(getattr(node.target, "overloadpacket", None))
    return applies is not None and applies(node)

"""Which weights are prepared ahead of time, and noticing when one of those has changed.

A write through `.data`, NumPy or another process leaves no trace but the bytes themselves. So every call hashes each
prepared weight in full, unless the user has frozen the weights.
"""

import operator
from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from .. import _native
from .._errors import InvalidArgumentError
from ._internals import aten
from ._partition import is_free, value_of

# A smaller weight costs less to hash than to feed.
_LEAST_FED_BYTES = 64 << 10
_LOOKUPS = {aten.embedding.default, aten.index.Tensor, aten.index_select.default, aten.gather.default}
# The position of the left operand, which the matrix follows.
_MATMULS = {aten.linear.default: 0, aten.matmul.default: 0, aten.mm.default: 0, aten.addmm.default: 1}

_form = operator.attrgetter("shape", "dtype", "is_cpu")


def _readers(node: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """The nodes that compute with this tensor, each with the view of it that they read."""
    for user in node.users:
        yield from _readers(user) if is_free(user) else [(user, node)]


def _is_lookup(reader: fx.Node, table: fx.Node) -> bool:
    return reader.target in _LOOKUPS and reader.args[0] is table


def _multiplies_one_row(reader: fx.Node, matrix: fx.Node) -> bool:
    place = _MATMULS.get(reader.target)
    if place is None or reader.args[place + 1] is not matrix or value_of(matrix).dtype != torch.float32:
        return False
    return all(type(size) is int and size == 1 for size in value_of(reader.args[place]).shape[:-1])


def is_cheaper_in_place(weight: fx.Node, frozen: bool) -> bool:
    """Whether `cpu` runs faster if it reads the weight where PyTorch keeps it, like an input.

    A lookup reads only a few rows. A matmul with one row is memory-bound, so packing saves less than a hash costs.
    """
    value = value_of(weight)
    if not isinstance(value, torch.Tensor) or not all(type(size) is int for size in (*value.shape, *value.stride())):
        return False
    if value.numel() * value.element_size() < _LEAST_FED_BYTES or not value.is_contiguous():
        return False
    return all(_is_lookup(*each) or (not frozen and _multiplies_one_row(*each)) for each in _readers(weight))


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if not tensor.numel():
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size())


class Watch:
    """Gives each weight a mark (a fingerprint) that changes when the weight does.

    Dynamo's guards miss an assignment to a parameter's `.data`, so its layout and even its shape are checked here.
    """

    def __init__(self, weights: Sequence[torch.Tensor], frozen: bool, threads: int) -> None:
        self._frozen, self._threads = frozen, threads
        self._forms = list(map(_form, weights))
        self._layouts: list[tuple[tuple[int, ...], bool]] | None = None
        self._spans = array("Q", [0, 0] * len(weights))  # an address and a size for each

    def marks(self, weights: Sequence[torch.Tensor]) -> Sequence[object]:
        if list(map(_form, weights)) != self._forms:
            raise InvalidArgumentError("a weight has another shape, type or device now; call torch.compiler.reset()")
        layouts = [(each.stride(), each.is_neg()) for each in weights]
        addresses = array("Q", map(torch.Tensor.data_ptr, weights))
        if self._frozen:
            versions = (0 if each.is_inference() else each._version for each in weights)
            return list(zip(layouts, addresses, versions, strict=True))
        if layouts != self._layouts:
            self._spans[1::2], self._layouts = array("Q", map(_extent, weights)), layouts
        self._spans[::2] = addresses
        return list(zip(layouts, array("Q", _native.digest(memoryview(self._spans), self._threads)), strict=True))

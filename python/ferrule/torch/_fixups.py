"""Correcting translations that differ from PyTorch only on unusual inputs, and so would pass the first call's check."""

import math

import onnx
from onnx import helper
from torch import fx

from . import _internals
from ._internals import aten
from ._partition import value_of

_INDEXED = {aten.embedding, aten.index_select, aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce}
_PAST_ANY_END = 2**62


class _Translation:
    """The ONNX nodes that one of PyTorch's became."""

    def __init__(self, source: fx.Node, nodes: list[onnx.NodeProto]) -> None:
        self.source, self.nodes = source, nodes

    def last(self, *ops: str) -> onnx.NodeProto | None:
        return next((node for node in reversed(self.nodes) if node.op_type in ops), None)

    def make(self, op: str, role: str, *inputs: str) -> onnx.NodeProto:
        name = f"{self.source.name}/{role}"
        return helper.make_node(op, inputs, [name], name)

    def constant(self, role: str, element_type: int, *values: float, dims: tuple[int, ...] = ()) -> onnx.NodeProto:
        node = self.make("Constant", role)
        node.attribute.append(helper.make_attribute("value", helper.make_tensor(role, element_type, dims, values)))
        return node

    def insert(self, reader: onnx.NodeProto, offset: int, *nodes: onnx.NodeProto) -> None:
        position = self.nodes.index(reader) + offset
        self.nodes[position:position] = nodes


def fix_up(source: fx.Node, nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Corrects the ONNX nodes that `source` became, in place, and returns them."""
    translation = _Translation(source, nodes)
    if source.target is aten.scaled_dot_product_attention.default:
        _zero_masked_rows(translation)
    elif getattr(source.target, "overloadpacket", None) in _INDEXED:
        _refuse_negative_indices(translation)
    elif resize := translation.last("Resize"):
        _sample_the_middle(resize)
    return nodes


def _zero_masked_rows(attention: _Translation) -> None:
    """In PyTorch, a row that is masked entirely gives zeros.

    The exporter gives NaN under a float mask. Under a Boolean one it zeroes every NaN, even one from a query or a key.
    """
    source = attention.source
    if _internals.argument(source, "attn_mask") is None:
        return
    masking, softmax, matmul = map(attention.last, ("Add", "Softmax", "MatMul"))
    if not (masking and softmax and matmul and masking.output[0] == softmax.input[0]):
        raise _internals.TranslationError("PyTorch's ONNX exporter masks attention in a way that is not known")
    element_type = _internals.onnx_type(value_of(source).dtype)
    zero, hidden = attention.constant("zero", element_type, 0), attention.constant("hidden", element_type, -math.inf)
    axes = attention.constant("axes", onnx.TensorProto.INT64, -1, dims=(1,))
    highest = attention.make("ReduceMax", "highest", masking.input[1], axes.name)
    is_hidden = attention.make("Equal", "is_hidden", highest.name, hidden.name)
    raw = f"{source.name}/raw"
    choice = attention.make("Where", "choice", is_hidden.name, zero.name, raw)
    choice.output[0], matmul.output[0], matmul.input[0] = matmul.output[0], raw, softmax.output[0]
    attention.insert(matmul, 1, zero, hidden, axes, highest, is_hidden, choice)


def _refuse_negative_indices(lookup: _Translation) -> None:
    """ONNX counts them from the end, where PyTorch raises an error. An index past the end is an error to both."""
    if (reader := lookup.last("ScatterElements") or lookup.last("Gather", "GatherElements")) is None:
        return
    indices = lookup.make("Cast", "indices", reader.input[1])
    indices.attribute.append(helper.make_attribute("to", onnx.TensorProto.INT64))
    zero = lookup.constant("zero", onnx.TensorProto.INT64, 0)
    past = lookup.constant("past", onnx.TensorProto.INT64, _PAST_ANY_END)
    is_negative = lookup.make("Less", "is_negative", indices.name, zero.name)
    checked = lookup.make("Where", "checked", is_negative.name, past.name, indices.name)
    reader.input[1] = checked.name
    lookup.insert(reader, 0, indices, zero, past, is_negative, checked)


def _sample_the_middle(resize: onnx.NodeProto) -> None:
    """Where an axis shrinks to one element, PyTorch takes its middle, and ONNX's `pytorch_half_pixel` its start."""
    for attribute in resize.attribute:
        if attribute.s == b"pytorch_half_pixel":
            attribute.s = b"half_pixel"

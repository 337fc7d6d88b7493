"""A functional ATen graph as Ferrule's partitioner sees it: each operator with its translation to ONNX."""

from collections.abc import Collection, Iterator, Sequence

import onnx
import torch
from torch import fx

from .. import host
from . import _fixups, _internals, _partition, _tensors
from ._partition import Group, value_of
from ._settings import Settings

_NUMBER_TYPES = {
    **dict.fromkeys((torch.SymInt, int), torch.int64),
    **dict.fromkeys((torch.SymFloat, float), torch.float32),
    **dict.fromkeys((torch.SymBool, bool), torch.bool),
}


def type_and_shape(node: fx.Node, order: _tensors.AxisOrder = None) -> tuple[int, list[int]]:
    """Its ONNX type, or 0 if it cannot pass to Ferrule, and its sizes in this order, with -1 for dynamic ones."""
    value = value_of(node)
    dtype = _NUMBER_TYPES.get(type(value), getattr(value, "dtype", None))
    sizes = [size if type(size) is int else -1 for size in getattr(value, "shape", ())]
    code = _internals.onnx_type(dtype) if dtype in _tensors.DTYPES else 0
    return code, sizes if order is None else [sizes[axis] for axis in order]


def _can_be_constant(node: fx.Node) -> bool:
    dtype, sizes = type_and_shape(node)
    return isinstance(value_of(node), torch.Tensor) and dtype != 0 and -1 not in sizes


class Description:
    """Views and arithmetic on sizes cost nothing, so they are repeated on each side that needs them.

    That keeps groups large, and whatever PyTorch expects to be a view of another tensor is one.
    """

    def __init__(self, graph: fx.Graph, weights: Collection[fx.Node]) -> None:
        self.weights = set(filter(_can_be_constant, weights))
        self.translations: dict[fx.Node, Sequence[onnx.NodeProto]] = {}
        self.reasons: dict[fx.Node, str] = {}  # why nodes stay in PyTorch, once `steps` has run
        self._graph = host.Graph({"": _internals.OPSET})
        self._nodes = {node.name: node for node in graph.nodes}
        self._operators = list(_partition.operators(graph))
        self._last_effect = ""
        for node in graph.nodes:
            declare = self._graph.add_weight if node in self.weights else self._graph.add_value
            declare(node.name, *type_and_shape(node))
        for node in graph.output_node().all_input_nodes:
            self._graph.add_output(node.name)
        for each in self._operators:
            self._add_operator(each)

    def _add_operator(self, operator: Group) -> None:
        node = operator.nodes[0]
        inputs, outputs = [each.name for each in operator.inputs], [each.name for each in operator.outputs]
        reason, is_free, translation = _partition.refusal(node), _partition.is_free(node), []
        if not reason:
            try:
                translation = _fixups.fix_up(node, _internals.translate(operator.to_module(), node.name, outputs))
            except _internals.TranslationError as error:
                reason = str(error)
        if reason and not is_free:  # it may have an effect, so control edges keep such nodes in their order
            inputs.append(self._last_effect)
            self._last_effect = f"after:{node.name}"
            outputs.append(self._last_effect)
            self._graph.add_value(self._last_effect)
        self.translations[node] = translation
        self._graph.add_node(node.name, inputs, outputs, translation, reason=reason, repeatable=is_free)

    def steps(self, settings: Settings) -> Iterator[Group | fx.Node]:
        """Ferrule's groups and the nodes that stay in PyTorch, in an order in which they can run."""
        for found in self._graph.partition(**{**settings.options, "require_full": False}):
            members = [self._operators[number] for number in found.nodes]
            if found.is_supported:
                nodes = sorted(node for each in members for node in each.nodes)
                yield Group(nodes, [self._nodes[name] for name in found.outputs])
                continue
            for each, reason in zip(members, found.reasons, strict=True):
                self.reasons[each.nodes[0]] = str(reason)
                yield each.nodes[0]

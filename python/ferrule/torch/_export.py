"""A group of nodes in ONNX, made once and opened with whichever weights there are at the time."""

from collections.abc import Mapping

import onnx
import torch
from onnx import helper

from .. import host
from .._session import InferenceSession
from . import _internals, _tensors
from ._description import Description, type_and_shape
from ._partition import Group, value_of
from ._settings import Settings


class Export:
    """The model's inputs and outputs have their axes in the order of PyTorch's memory, so that neither is copied."""

    def __init__(self, group: Group, description: Description) -> None:
        inputs = group.inputs
        self.input_names = [f"input:{node.name}" for node in inputs]
        self.input_orders = [_tensors.axis_order(value_of(node)) for node in inputs]
        self.output_orders = [_tensors.axis_order(value_of(node)) for node in group.outputs]
        self.weights = [index for index, node in enumerate(inputs) if node in description.weights]  # among the inputs
        self._input_types = list(map(type_and_shape, inputs, self.input_orders))
        self._output_types = {f"output:{node.name}": type_and_shape(node)[0] for node in group.outputs}
        restoring = [order and _tensors.inverse(order) for order in self.input_orders]
        self._onnx = [
            *map(_reorder, self.input_names, (node.name for node in inputs), restoring),
            *(each for node in group.nodes for each in description.translations.get(node, ())),
            *map(_reorder, (node.name for node in group.outputs), self._output_types, self.output_orders),
        ]

    def open(self, constants: Mapping[int, torch.Tensor], settings: Settings) -> InferenceSession:
        """A session in which the inputs at these positions are weights."""
        graph = host.Graph({"": _internals.OPSET})
        for index, (name, (dtype, shape)) in enumerate(zip(self.input_names, self._input_types, strict=True)):
            if index in constants:
                graph.add_weight(name, dtype, shape, _tensors.to_array(constants[index], self.input_orders[index]))
            else:
                graph.add_value(name, dtype, shape, exact=True)
        for name, dtype in self._output_types.items():
            graph.add_value(name, dtype)
            graph.add_output(name)
        graph.add_node("piece", self.input_names, list(self._output_types), self._onnx)
        return graph.open(**settings.options)


def _reorder(source: str, target: str, order: _tensors.AxisOrder) -> onnx.NodeProto:
    if not order:
        return helper.make_node("Identity", [source], [target])
    return helper.make_node("Transpose", [source], [target], perm=order)

"""A group of nodes as an ONNX model, made once and opened with whichever weights there are at the time."""

import dataclasses
import os
import tempfile
from collections.abc import Collection, Mapping
from typing import BinaryIO

import onnx
import torch
from onnx import helper
from torch import fx

from .._session import InferenceSession
from . import _internals, _mends, _tensors
from ._partition import Group, value_of
from ._settings import Settings

_WEIGHTS_FILE = "weights"
_ALIGNMENT = 64


class Export:
    """The model's inputs and outputs have their axes in the order of PyTorch's memory, so that neither is copied."""

    def __init__(self, group: Group, weights: Collection[fx.Node]) -> None:
        inputs = group.inputs
        traced = [value_of(node) for node in inputs]
        self.input_names = [f"input:{node.name}" for node in inputs]
        self.input_orders = [_tensors.axis_order(value) for value in traced]
        self.output_orders = [_tensors.axis_order(value_of(node)) for node in group.outputs]
        self._weight_bytes = {
            index: value.numel() * value.element_size()
            for index, (node, value) in enumerate(zip(inputs, traced, strict=True))
            if node in weights and isinstance(value, torch.Tensor) and all(type(size) is int for size in value.shape)
        }
        self.weights = list(self._weight_bytes)  # positions among the inputs
        self._model = _internals.translate(group.to_module())
        _mends.mend(self._model.graph, group)
        self._add_ports(self._model.graph, group)

    def _add_ports(self, graph: onnx.GraphProto, group: Group) -> None:
        for port, name, order in zip(graph.input, self.input_names, self.input_orders, strict=True):
            graph.node.insert(0, _reorder(name, port.name, order and _tensors.inverse(order)))
            sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in port.type.tensor_type.shape.dim]
            sizes = sizes if order is None else [sizes[axis] for axis in order]
            port.CopyFrom(helper.make_tensor_value_info(name, port.type.tensor_type.elem_type, sizes))
        for port, node, order in zip(graph.output, group.outputs, self.output_orders, strict=True):
            name = f"output:{node.name}"
            element_type = _internals.onnx_type(getattr(value_of(node), "dtype", torch.int64))  # a size has none
            graph.node.append(_reorder(port.name, name, order))
            port.CopyFrom(helper.make_tensor_value_info(name, element_type, None))
        del graph.value_info[:]

    def open(self, constants: Mapping[int, torch.Tensor | None], settings: Settings) -> InferenceSession:
        """A session in which the inputs at these positions are weights. None stands for zeros."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        with _nameless_file(settings) as file:
            offset = 0
            for index in sorted(constants, reverse=True):
                size = self._weight_bytes[index]
                model.graph.initializer.append(_external(model.graph.input.pop(index), offset, size))
                if (tensor := constants[index]) is not None:
                    file.seek(offset)
                    file.write(_tensors.to_array(tensor, self.input_orders[index]).ravel().data)
                offset += size + -size % _ALIGNMENT
            file.truncate(offset)
            file.flush()
            path = f"/proc/self/fd/{file.fileno()}"
            return InferenceSession._with_data(model.SerializeToString(), _WEIGHTS_FILE, path, settings.options)

    def left_to_reference(self, settings: Settings) -> dict[str, str]:
        """The nodes, by name, for which Ferrule has only plain loops, and why. PyTorch's kernels are faster."""
        lenient = dataclasses.replace(settings, options={**settings.options, "require_full": False, "cache_dir": ""})
        report = self.open(dict.fromkeys(self.weights), lenient).report()
        slow = {name for each in report["segments"] if each["backend"] == "reference" for name in each["nodes"]}
        return {
            each["node"].partition("/")[0]: f"{each['device']} refuses its {each['op']}: {each['reason']}"
            for each in report["refusals"]
            if each["node"] in slow
        }


def _nameless_file(settings: Settings) -> BinaryIO:
    """Unlike a model, a file has no limit of 2 GiB. It is on a disk only if the user lets weights go to one."""
    if settings.option("cache_dir"):
        return tempfile.TemporaryFile(prefix="ferrule-")
    return os.fdopen(os.memfd_create("ferrule-weights"), "wb")


def _reorder(source: str, target: str, order: _tensors.AxisOrder) -> onnx.NodeProto:
    if not order:
        return helper.make_node("Identity", [source], [target])
    return helper.make_node("Transpose", [source], [target], perm=order)


def _external(port: onnx.ValueInfoProto, offset: int, size: int) -> onnx.TensorProto:
    declared = port.type.tensor_type
    tensor = onnx.TensorProto(name=port.name, data_type=declared.elem_type)
    tensor.dims.extend(dim.dim_value for dim in declared.shape.dim)
    if size:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in ("location", _WEIGHTS_FILE), ("offset", offset), ("length", size):
            tensor.external_data.add(key=key, value=str(value))
    return tensor

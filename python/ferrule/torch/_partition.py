"""Which nodes of a functional ATen graph may go to Ferrule, and the graph that calls their groups."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from . import _internals
from ._internals import aten
from ._mistranslations import is_mistranslated
from ._tensors import DTYPES

_SIZE_ARITHMETIC = {aten.sym_size.int, operator.add, operator.sub, operator.mul, operator.floordiv}
_FAST_PATHS = {aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default}
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


@dataclasses.dataclass
class Group:
    nodes: list[fx.Node]  # in order
    outputs: list[fx.Node]

    @property
    def inputs(self) -> list[fx.Node]:
        own = set(self.nodes)
        return list(dict.fromkeys(each for node in self.nodes for each in node.all_input_nodes if each not in own))

    def to_module(self) -> fx.GraphModule:
        graph, copies = fx.Graph(), {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta["val"] = value_of(node)
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.outputs))
        return fx.GraphModule(torch.nn.Module(), graph)


def value_of(node: fx.Node) -> Any:
    """What tracing found: a tensor without data, a symbolic number, or a list of those."""
    return node.meta.get("val")


def _is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_free(node: fx.Node) -> bool:
    """Whether it is a view or arithmetic on numbers."""
    if _is_item(node):
        return is_free(node.all_input_nodes[0])
    if _internals.is_operator(node.target) and node.target.is_view:
        return True
    return is_arithmetic(node)


def is_arithmetic(node: fx.Node) -> bool:
    return isinstance(value_of(node), _NUMBERS) and node.target is not aten._local_scalar_dense.default


def _values(nodes: Sequence[fx.Node]) -> Iterator[Any]:
    for value in map(value_of, nodes):
        yield from value if isinstance(value, list | tuple) else [value]


def _draws_numbers(node: fx.Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(_internals.argument(node, "dropout_p"))
    return _internals.is_random(node.target)


def refusal(node: fx.Node) -> str | None:
    """Why the node must stay in PyTorch, as far as can be told without translating it."""
    for value in _values([node, *node.all_input_nodes]):
        if not isinstance(value, torch.Tensor):
            continue
        if value.device.type != "cpu":
            return f"its tensors are on {value.device}, and only those in host memory are taken"
        if value.dtype not in DTYPES or value.layout != torch.strided:
            return f"tensors of {value.dtype if value.layout == torch.strided else value.layout} are not taken"
    if _draws_numbers(node):
        return "it draws from PyTorch's random generator"
    known = _internals.sizes_from_data([each for each in _values(node.all_input_nodes) if each is not None])
    if _internals.sizes_from_data([each for each in _values([node]) if each is not None]) - known:
        return "it turns a tensor's contents into a size or a number"
    if isinstance(value_of(node), _NUMBERS):
        whole = all(not isinstance(each, torch.SymFloat | float) for each in _values([node, *node.all_input_nodes]))
        return None if whole and node.target in _SIZE_ARITHMETIC else "it is Python's arithmetic"
    if value_of(node) is None:
        return "it is there for its effect"
    if not _internals.is_operator(node.target):
        return "it is control flow, or wraps another graph"
    if isinstance(value_of(node), list | tuple) and not all(map(_is_item, node.users)):
        return "its list of results is passed on whole"
    if node.target in _FAST_PATHS:
        return "it is PyTorch's fused fast path, which torch.backends.mha.set_fastpath_enabled(False) turns off"
    if "strided" in str(node.target):
        return "it depends on how memory is laid out"
    if is_mistranslated(node):
        return "PyTorch's translation of it to ONNX can give other numbers"
    if node.target is aten.view.dtype:
        return "it reads a tensor's bytes as another type"
    return None if _internals.has_translation(node.target) else "PyTorch has no translation of it to ONNX"


def read_sizes_from_tensors(graph: fx.Graph) -> None:
    """Dynamo passes each dynamic size as an argument. Read from a tensor, it is one that Ferrule's planner follows."""
    inputs = graph.find_nodes(op="placeholder")
    axes: dict[Any, tuple[fx.Node, int]] = {}
    for node in inputs:
        for axis, size in enumerate(getattr(value_of(node), "shape", ())):
            if isinstance(size, torch.SymInt):
                axes.setdefault(size.node.expr, (node, axis))
    for node in inputs:
        size = value_of(node)
        if isinstance(size, torch.SymInt) and node.users and size.node.expr in axes:
            with graph.inserting_after(inputs[-1]):
                read = graph.call_function(aten.sym_size.int, axes[size.node.expr])
            read.meta["val"] = size
            node.replace_all_uses_with(read)


def drop_idle_restriding(graph: fx.Graph) -> None:
    """Pooling a channels-last tensor down to 1x1 sets the strides of those axes, which moves no element."""

    def layout(tensor: torch.Tensor) -> list[str]:
        strides = (stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if str(size) != "1")
        return [str(each) for each in (tensor.shape, tensor.storage_offset(), *strides)]  # as text, to add no guard

    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        if layout(value_of(node)) == layout(value_of(node.args[0])):
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}


def operators(graph: fx.Graph) -> Iterator[Group]:
    """Each operator as a group of its own, with the nodes that take its results out of a list."""
    for node in graph.nodes:
        if node.op == "call_function" and not _is_item(node):
            items = [user for user in node.users if _is_item(user)]
            is_read_whole = not items or len(items) < len(node.users)
            yield Group([node, *items], [node, *items] if is_read_whole else items)


def replace_groups(module: fx.GraphModule, steps: Sequence[fx.Node | tuple[Group, object]]) -> fx.GraphModule:
    """A module that takes each step: a node of its own, or a call of a piece's `run` in place of its group.

    Views and arithmetic on sizes are no steps. They are copied where a step needs them.
    """
    graph, copies = fx.Graph(), {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for index, step in enumerate([*module.graph.find_nodes(op="placeholder"), *steps, module.graph.output_node()]):
        if isinstance(step, fx.Node):
            copy_of(step)
            continue
        group, piece = step
        setattr(module, f"ferrule_{index}", piece)
        results = graph.call_method("run", (graph.get_attr(f"ferrule_{index}"), *map(copy_of, group.inputs)))
        for position, node in enumerate(group.outputs):
            copies[node] = graph.call_function(operator.getitem, (results, position))
    return fx.GraphModule(module, graph)

"""Which nodes of a functional ATen graph go to Ferrule, and in which groups.

Views and arithmetic on sizes cost nothing, so they are repeated on each side that needs them. That keeps groups large,
and whatever PyTorch expects to be a view of another tensor is one.
"""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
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
    stage: int = 0  # groups have even stages, and PyTorch runs the odd ones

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
    if node.op != "call_function" or _is_item(node):
        return None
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


def _stages(graph: fx.Graph, refused: Collection[fx.Node]) -> dict[fx.Node, int]:
    """The earliest stage for each node. Those that stay in PyTorch keep their order, since some have effects."""
    stages: dict[fx.Node, int] = {}
    last_refused = -1
    for node in graph.nodes:
        stage = max((stages[each] for each in node.all_input_nodes), default=-1)
        if node in refused and is_free(node):
            stage |= 1
        elif node in refused or node.op == "output":
            stage = last_refused = max(stage | 1, last_refused)
        elif node.op == "call_function" and not is_free(node) and not _is_item(node):
            stage += stage % 2
        stages[node] = stage
    return stages


def _is_repeatable(node: fx.Node, refused: Collection[fx.Node]) -> bool:
    source = node.all_input_nodes[0] if _is_item(node) else node
    return source.op == "call_function" and is_free(source) and source not in refused


def _with_repeated(nodes: Collection[fx.Node], refused: Collection[fx.Node]) -> set[fx.Node]:
    """The nodes, and the views and arithmetic that lead to them."""
    found, pending = set(nodes), list(nodes)
    while pending:
        for each in pending.pop().all_input_nodes:
            if each not in found and _is_repeatable(each, refused):
                found.add(each)
                pending.append(each)
    return found


def find_groups(graph: fx.Graph, refused: Collection[fx.Node]) -> list[Group]:
    """Groups in the order in which they run. None depends on itself through PyTorch."""
    by_stage = defaultdict(set)
    for node, stage in _stages(graph, refused).items():
        if not _is_repeatable(node, refused):
            by_stage[stage].add(node)
    members = {stage: _with_repeated(nodes, refused) for stage, nodes in by_stage.items()}
    crossing = {
        each for nodes in members.values() for node in nodes for each in node.all_input_nodes if each not in nodes
    }
    groups = [
        Group(sorted(members[stage]), sorted(by_stage[stage] & crossing), stage)
        for stage in sorted(members)
        if stage % 2 == 0
    ]
    return [group for group in groups if group.outputs]


def single_nodes(group: Group) -> Iterator[Group]:
    """Each of the group's operators as a group of its own."""
    for node in group.nodes:
        if not _is_item(node):
            items = [user for user in node.users if _is_item(user)]
            yield Group([node, *items], items or [node])


def replace_groups(
    module: fx.GraphModule,
    refused: Collection[fx.Node],
    groups: Sequence[Group],
    pieces: Sequence[object],
) -> fx.GraphModule:
    """A module that calls each piece's `run` in place of its group."""
    stages = _stages(module.graph, refused)
    graph, copies = fx.Graph(), {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in module.graph.find_nodes(op="placeholder"):
        copy_of(node)
    steps: list[tuple[int, Any]] = [(stages[node], node) for node in module.graph.nodes if node in refused]
    steps += [(group.stage, index) for index, group in enumerate(groups)]
    for _, step in sorted(steps, key=operator.itemgetter(0)):
        if isinstance(step, fx.Node):
            copy_of(step)
            continue
        setattr(module, f"ferrule_{step}", pieces[step])
        arguments = (graph.get_attr(f"ferrule_{step}"), *map(copy_of, groups[step].inputs))
        results = graph.call_method("run", arguments)
        for position, node in enumerate(groups[step].outputs):
            copies[node] = graph.call_function(operator.getitem, (results, position))
    copy_of(module.graph.output_node())
    return fx.GraphModule(module, graph)

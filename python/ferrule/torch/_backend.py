"""From the graph that Dynamo captured to a function in which sessions do what they can, and PyTorch the rest."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._errors import Error, UnsupportedError
from . import _internals, _partition, _report, _settings
from ._export import Export
from ._piece import Piece
from ._settings import Settings
from ._weights import is_cheaper_in_place

_NEEDS_GRADIENTS = "gradients are needed, and Ferrule is for inference: call the model under torch.inference_mode()"


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are a session's, and `freezing`. `mode` names Inductor's presets, and changes nothing here."""
    settings = _settings.read(options or {})
    record = _report.Graph(module)
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in example_inputs):
        record.refuse_whole(_NEEDS_GRADIENTS)
        _check_full(record, settings)
        warnings.warn(f"{record.name} stays in PyTorch: {_NEEDS_GRADIENTS}", stacklevel=1)
        return record.attach(module.forward)

    def convert(functional: fx.GraphModule, weights: Collection[fx.Node]) -> fx.GraphModule:
        return _convert(functional, weights, settings, record)

    compiled = _internals.compile_functional(module, example_inputs, convert)
    _check_full(record, settings)
    return record.attach(compiled)


def _check_full(record: _report.Graph, settings: Settings) -> None:
    if settings.options.get("require_full") and record.refusals:
        raise UnsupportedError(f"require_full is set, but some nodes stay in PyTorch:\n{record.describe_refusals()}")


def _convert(
    module: fx.GraphModule, weights: Collection[fx.Node], settings: Settings, record: _report.Graph
) -> fx.GraphModule:
    """Each round either converts every group or finds more nodes to leave out."""
    graph = module.graph
    _partition.read_sizes_from_tensors(graph)
    _partition.drop_idle_restriding(graph)
    weights = {node for node in weights if not (settings.on_cpu and is_cheaper_in_place(node, settings.frozen))}
    reasons = {node: reason for node in graph.nodes if (reason := _partition.refusal(node))}
    while True:
        groups = _partition.find_groups(graph, reasons)
        attempts = [_attempt(group, weights, settings) for group in groups]
        exports = [each for each in attempts if isinstance(each, Export)]
        if len(exports) == len(groups):
            break
        for each in attempts:
            if isinstance(each, dict):
                reasons |= each
    pieces = [Piece(group, export, settings) for group, export in zip(groups, exports, strict=True)]
    record.note(pieces, reasons)
    return _partition.replace_groups(module, reasons, groups, pieces)


def _attempt(group: _partition.Group, weights: Collection[fx.Node], settings: Settings) -> Export | dict[fx.Node, str]:
    """The group as ONNX, or some of its nodes with the reasons why they cannot be in it."""
    try:
        export = Export(group, weights)
        slow = export.left_to_reference(settings)
    except (Error, _internals.TranslationError) as error:
        return _culprits(group, weights, settings) or dict.fromkeys(group.nodes, str(error))
    return {node: slow[node.name] for node in group.nodes if node.name in slow} or export


def _culprits(group: _partition.Group, weights: Collection[fx.Node], settings: Settings) -> dict[fx.Node, str]:
    reasons = {}
    for alone in _partition.single_nodes(group):
        try:
            Export(alone, weights).left_to_reference(settings)
        except (Error, _internals.TranslationError) as error:
            reasons[alone.nodes[0]] = str(error)
    return reasons

"""From the graph that Dynamo captured to a function in which sessions do what they can, and PyTorch the rest."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._errors import Error, InvalidArgumentError, UnsupportedError
from .._operator import Operator
from .._options import with_current_device
from . import _internals, _partition, _report
from ._export import Export
from ._piece import Piece

_NEEDS_GRADIENTS = "gradients are needed, and Ferrule is for inference: call the model under torch.inference_mode()"


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are a session's. `mode` names Inductor's presets, and changes nothing here."""
    settings = _settings(options or {})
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


def _settings(options: Mapping[str, Any]) -> dict[str, Any]:
    # The disk tier would keep a copy of every version of the weights, and save no more than packing them.
    defaults = {"threads": torch.get_num_threads(), "cache_dir": ""}
    settings = {name: value for name, value in defaults.items() if f"FERRULE_{name.upper()}" not in os.environ}
    settings = with_current_device(settings | dict(options))
    if settings.get("placement"):
        raise InvalidArgumentError("`placement` names ONNX nodes, so it does not apply to torch.compile; use `device`")
    # A wrong option is an error now, and never a reason to stay in PyTorch.
    lenient: dict[str, Any] = {**settings, "require_full": False}
    Operator("Relu", **lenient).session(torch.zeros(1, dtype=torch.float32, device="cpu"))
    return settings


def _check_full(record: _report.Graph, settings: Mapping[str, Any]) -> None:
    if settings.get("require_full") and record.refusals:
        raise UnsupportedError(f"require_full is set, but some nodes stay in PyTorch:\n{record.describe_refusals()}")


def _convert(
    module: fx.GraphModule, weights: Collection[fx.Node], settings: Mapping[str, Any], record: _report.Graph
) -> fx.GraphModule:
    """Each round either converts every group or finds more nodes to leave out."""
    graph = module.graph
    _partition.read_sizes_from_tensors(graph)
    _partition.drop_idle_restriding(graph)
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


def _attempt(
    group: _partition.Group, weights: Collection[fx.Node], settings: Mapping[str, Any]
) -> Export | dict[fx.Node, str]:
    """The group as ONNX, or some of its nodes with the reasons why they cannot be in it."""
    try:
        export = Export(group, weights)
        slow = export.left_to_reference(settings)
    except (Error, _internals.TranslationError) as error:
        return _culprits(group, weights, settings) or dict.fromkeys(group.nodes, str(error))
    return {node: slow[node.name] for node in group.nodes if node.name in slow} or export


def _culprits(group: _partition.Group, weights: Collection[fx.Node], settings: Mapping[str, Any]) -> dict[fx.Node, str]:
    reasons = {}
    for alone in _partition.single_nodes(group):
        try:
            Export(alone, weights).left_to_reference(settings)
        except (Error, _internals.TranslationError) as error:
            reasons[alone.nodes[0]] = str(error)
    return reasons

"""From the graph that Dynamo captured to a function in which sessions do what they can, and PyTorch the rest."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._errors import UnsupportedError
from . import _internals, _partition, _report, _settings
from ._description import Description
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
    graph = module.graph
    _partition.read_sizes_from_tensors(graph)
    _partition.drop_idle_restriding(graph)
    weights = {node for node in weights if not (settings.on_cpu and is_cheaper_in_place(node, settings.frozen))}
    description = Description(graph, weights)
    steps = [
        step if isinstance(step, fx.Node) else (step, Piece(step, Export(step, description), settings))
        for step in description.steps(settings)
    ]
    record.note([step[1] for step in steps if isinstance(step, tuple)], description.reasons)
    return _partition.replace_groups(module, steps)

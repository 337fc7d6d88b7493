"""All that depends on PyTorch's private modules: functionalising a graph, and its ONNX exporter's translations.

The public `torch.onnx.export` would trace each graph a second time, and refuses a graph whole for one operator.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from .._errors import UnavailableError

try:
    import onnx
    import onnx_ir
    from onnx_ir.passes import common as ir_passes
    from onnxscript import opset18
    from torch._decomp import core_aten_decompositions
    from torch._dynamo.backends.common import aot_autograd
    from torch._export.utils import _special_op_to_preserve_cia
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._guards import TracingContext
    from torch._inductor import config as inductor_config
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from torch.export.exported_program import _override_composite_implicit_decomp
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
    from torch.onnx._internal.exporter import _core, _fx_passes, _ir_passes, _registration
except ImportError as error:
    raise UnavailableError(
        f"the torch.compile backend cannot start with PyTorch {torch.__version__} ({error}): "
        "pip install 'ferrule[torch]'"
    ) from error

aten = torch.ops.aten
OPSET = 18
IR_VERSION = 10

# PyTorch would spell these out in smaller operators, from which less can be fused.
_KEPT_WHOLE = [
    aten.linear.default,
    aten.matmul.default,
    aten.max_pool2d.default,
    aten.scaled_dot_product_attention.default,
    aten.upsample_bilinear2d.vec,
    aten.upsample_nearest2d.vec,
]


class TranslationError(Exception):
    """PyTorch's exporter failed."""


def _floor_divide(a: Any, b: Any) -> Any:
    """The exporter's own rounds towards zero."""
    return opset18.Div(opset18.Sub(a, opset18.Mod(a, b)), b)


def _split_with_sizes(tensor: torch.Tensor, sizes: Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [aten.slice.Tensor(tensor, dim, start, end) for start, end in bounds]


def _split(tensor: torch.Tensor, size: int, dim: int = 0) -> list[torch.Tensor]:
    count = int((tensor.shape[dim] + size - 1) // size) if tensor.shape[dim] else 1
    return [aten.slice.Tensor(tensor, dim, index * size, (index + 1) * size) for index in range(count)]


def _unbind(tensor: torch.Tensor, dim: int = 0) -> list[torch.Tensor]:
    return [aten.select.int(tensor, dim, index) for index in range(tensor.shape[dim])]


def _adaptive_average(tensor: torch.Tensor, target: Sequence[int]) -> Any:
    """Only for fixed sizes, since asking whether a dynamic one divides would capture a graph for each."""
    pairs = list(zip(tensor.shape[-2:], target, strict=True))
    if not all(type(size) is type(parts) is int and parts and size % parts == 0 for size, parts in pairs):
        return NotImplemented
    window = [size // parts for size, parts in pairs]
    return aten.avg_pool2d.default(tensor, window, window)


def _baddbmm(_addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a beta of 0 the addend is often uninitialised. The exporter would multiply its NaNs by 0, and keep them."""
    return aten.bmm.default(left, right) * alpha if beta == 0 else NotImplemented


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """Simpler operators for those that have no translation, or whose translation is wrong or makes a sequence."""
    table = {**core_aten_decompositions(), aten._adaptive_avg_pool2d.default: _adaptive_average}
    slices = {aten.split.Tensor: _split, aten.split_with_sizes.default: _split_with_sizes, aten.unbind.int: _unbind}
    missing = {op: rule for op, rule in table.items() if not has_translation(op) and not is_random(op)}
    return missing | slices | {aten.baddbmm.default: _baddbmm}


@functools.cache
def _registry() -> Any:
    registry = _registration.ONNXRegistry.from_torchlib(OPSET)
    registry.functions.pop(operator.floordiv, None)
    registry.register_op(operator.floordiv, _floor_divide)
    return registry


def has_translation(target: Any) -> bool:
    return bool(_registry().is_registered(target))


def inductor_freezes() -> bool:
    return bool(inductor_config.freezing)


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_operator(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def argument(node: fx.Node, name: str) -> Any:
    """An ATen operator's argument, however it was passed, or its default. None if this overload has no such one."""
    for position, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, declared.default_value)
    return None


def sizes_from_data(value: Any) -> set[Any]:
    """The symbols in a traced value that stand for numbers known only once tensors are computed."""
    return set(free_unbacked_symbols(value))


def onnx_type(dtype: torch.dtype) -> int:
    return int(_core.torch_dtype_to_onnx_dtype(dtype))


def compile_functional(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    convert: Callable[[fx.GraphModule, Collection[fx.Node]], fx.GraphModule],
) -> Callable[..., Any]:
    """Gives `convert` the graph in ATen operators that mutate nothing, and its nodes that are weights.

    The function that comes back also applies the mutations, and restores aliases among inputs and outputs.
    """

    def compiler(functional: fx.GraphModule, _inputs: Sequence[Any]) -> Any:
        inputs = functional.graph.find_nodes(op="placeholder")
        facts = TracingContext.get().fw_metadata
        weights = {inputs[i] for i in facts.static_input_indices if not facts.input_info[i].mutates_data}
        weights |= set(functional.graph.find_nodes(op="get_attr"))
        with unset_fake_temporarily():
            return make_boxed_func(convert(functional, weights).forward)

    trace = aot_autograd(fw_compiler=compiler, decompositions=dict(_decompositions()))
    with _override_composite_implicit_decomp(dict.fromkeys(_KEPT_WHOLE, _special_op_to_preserve_cia)):
        compiled: Callable[..., Any] = trace(module, example_inputs)
    return compiled


def translate(module: fx.GraphModule, name: str, outputs: Sequence[str]) -> list[onnx.NodeProto]:
    """Changes `module`. The ONNX nodes read its inputs and write `outputs`. All other names start with "NAME/"."""
    inputs = [node.target for node in module.graph.find_nodes(op="placeholder")]
    model = onnx_ir.Model(onnx_ir.Graph([], [], nodes=[], name="graph"), ir_version=IR_VERSION)
    try:
        _fx_passes.insert_type_promotion_nodes(module)
        for source in module.graph.nodes:
            source.meta["nn_module_stack"] = {}  # the exporter warns of each node that has none
        _core._translate_fx_graph(
            module.graph, model, graph_like=model.graph, owned_graphs={}, lower="at_conversion", registry=_registry()
        )
        if model.functions:
            _ir_passes.add_opset_imports(model)
            ir_passes.InlinePass()(model)
        for value in model.graph.outputs:
            model.graph.append(onnx_ir.node("Identity", [value]))
        for index, node in enumerate(model.graph.all_nodes()):
            node.name = f"{name}/{node.op_type}_{index}"
            node.metadata_props.clear()
            for position, value in enumerate(node.outputs):
                value.name = f"{node.name}_{position}"
        results = [node.outputs[0] for node in model.graph[-len(outputs) :]]
        for value, port in zip([*model.graph.inputs, *results], [*inputs, *outputs], strict=True):
            value.name = port
        return [onnx_ir.to_proto(node) for node in model.graph]
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        first_line = str(cause).partition("\n")[0] or type(cause).__name__
        raise TranslationError(f"PyTorch's ONNX exporter failed: {first_line}") from error

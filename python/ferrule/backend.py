"""The `onnx.backend` interface. Keywords of `prepare`, `run_model` and `run_node` are Ferrule's options.

It also serves as `onnxruntime.backend`. Its imports are absolute, since it may be loaded again under that name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from ferrule._compat import SessionOptions
from ferrule._errors import misuse
from ferrule._session import InferenceSession

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run", "run_model", "run_node", "supports_device"]

_RUN_KEYWORDS = ("rtol", "atol", "only_execute_path_to_fetches")  # of ONNX's test runner, and of RunOptions


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the order of the model's inputs, or a lone array. Outputs index by name too."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [port.name for port in self.session.get_inputs()]
            if len(values) != len(names):
                raise misuse(f"the model takes {len(names)} inputs, {names}, and got {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        outputs = base.namedtupledict("Outputs", [port.name for port in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`device` is ONNX's "CPU", or the name of one of Ferrule's devices.

        As in ONNX Runtime, `model` may also be a path, bytes, a session or the result of this, and a keyword may be a
        field of SessionOptions.
        """
        if isinstance(model, BackendRep):
            return model
        if isinstance(model, InferenceSession):
            return BackendRep(model)
        fields = {name: value for name, value in kwargs.items() if name in SessionOptions.__dataclass_fields__}
        options = {name: value for name, value in kwargs.items() if name not in (*fields, *_RUN_KEYWORDS)}
        settings = SessionOptions(**fields) if fields else None
        return BackendRep(InferenceSession(model, settings, device=None if device == "CPU" else device, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        opset = kwargs.pop("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [_declare(name, np.asarray(value)) for name, value in inputs.items()],
            [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(node.domain, opset)])
        return cls.prepare(model, device, **kwargs).run(inputs)


def _declare(name: str, array: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

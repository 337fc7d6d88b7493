"""For a framework that runs a graph itself, and wants Ferrule to run parts of it. It mirrors ferrule/host.h."""

import dataclasses
import threading
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _native, _options, _values
from ._errors import InvalidArgumentError
from ._session import _HOST, InferenceSession, ModelProto

__all__ = ["Graph", "Group"]

_ALL_NODES = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """Nodes that run together, in one session or in the host."""

    is_supported: bool  # Ferrule runs it; otherwise the host does
    nodes: list[int]  # their numbers, each after the nodes that it reads
    reasons: list[str | None]  # why each is left to the host
    inputs: list[str]  # the ports of its session, if it is supported
    outputs: list[str]


class Graph:
    """A host's graph. `opsets` maps ONNX's domains to versions, and element types are ONNX's numbers."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._graph, self._lock = _native.host_create(), threading.RLock()
        self._weights: dict[str, _values.Array | None] = {}  # the library only points to them
        self._groups: list[Group] = []
        self._node_count = 0
        for domain, version in opsets.items():
            self._call(_native.host_add_opset, domain, version)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            return function(self._graph, *arguments)

    def add_value(self, name: str, dtype: int = 0, shape: Sequence[int] | None = None, *, exact: bool = False) -> None:
        """With no type it is a control edge. The shape has -1 for unknown sizes, and is only a hint unless `exact`."""
        self._call(_native.host_add_value, name, dtype, None if shape is None else array("q", shape), exact)

    def add_weight(self, name: str, dtype: int, shape: Sequence[int], data: _values.Array | None = None) -> None:
        """Declares or replaces a constant. `data` is read by `open`, and `partition` takes None for zeros.

        Elements of a type that NumPy lacks come as any array that holds ONNX's raw bytes.
        """
        if data is not None:
            data = np.ascontiguousarray(data)
            if data.dtype.hasobject or (_values.is_numpys_own(dtype) and data.dtype != _values.numpy_dtype(dtype)):
                raise InvalidArgumentError(f"weight {name!r}: its data is {data.dtype}, which is not its element type")
        address, size = (0, 0) if data is None else (data.ctypes.data, data.nbytes)
        with self._lock:
            self._call(_native.host_add_weight, name, dtype, array("q", shape), address, size)
            self._weights[name] = data

    def add_output(self, name: str) -> None:
        """Marks a declared value as one that the host needs at the end."""
        self._call(_native.host_add_output, name)

    def add_node(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        onnx: Iterable[ModelProto] = (),
        *,
        reason: str | None = None,
        repeatable: bool = False,
    ) -> int:
        """Gives the node's number. `onnx` is its translation as NodeProtos, and a `reason` keeps it for the host.

        A repeatable node, such as a view, joins every supported group that needs it, and no other.
        """
        if reason == "":
            raise InvalidArgumentError(f"node {name!r}: its reason is empty")
        encoded = tuple(node.SerializeToString() for node in onnx)
        with self._lock:
            self._call(_native.host_add_node, name, repeatable, (*inputs, *outputs), len(inputs), encoded, reason)
            self._node_count += 1
            return self._node_count - 1

    def partition(self, *, min_group_size: int = 0, **options: Any) -> list[Group]:
        """The groups, in an order in which they can run. Other keywords are the options of their sessions."""
        if min_group_size < 0:
            raise InvalidArgumentError(f"min_group_size is {min_group_size}, but cannot be negative")
        pairs = _options.to_pairs(_options.with_current_device(options))
        with self._lock:
            self._groups = []
            self._groups = [Group(*row) for row in self._call(_native.host_partition, pairs, min_group_size)]
            return list(self._groups)

    def open(self, group: Group | None = None, **options: Any) -> InferenceSession:
        """A session on a supported group of the last partition, or else on all nodes."""
        with self._lock:
            if group is not None and group not in self._groups:
                raise InvalidArgumentError("the group is not one of those that this graph's last `partition` gave")
            index = _ALL_NODES if group is None else self._groups.index(group)
            return InferenceSession._of(_HOST, b"", options, self._graph, index)

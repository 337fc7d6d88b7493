"""What a session tells of its model."""

import dataclasses
from collections.abc import Sequence


class NodeArg:
    """A model's input or output. A dynamic size is its name, or None if it has none."""

    __slots__ = ("_shape", "name", "type")

    def __init__(self, name: str, type: str, shape: Sequence[int | str | None]) -> None:
        self.name, self.type, self._shape = name, type, tuple(shape)

    @property
    def shape(self) -> list[int | str | None]:
        """A new list each time, so a program may fill in its sizes."""
        return list(self._shape)

    def _key(self) -> tuple[object, ...]:
        return self.name, self.type, self._shape

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, NodeArg) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape!r})"


@dataclasses.dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclasses.dataclass(frozen=True)
class OrtEpAssignedNode:
    name: str
    domain: str
    op_type: str


@dataclasses.dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    ep_name: str
    _nodes: tuple[OrtEpAssignedNode, ...]

    def get_nodes(self) -> list[OrtEpAssignedNode]:
        return list(self._nodes)

"""What became of each graph that torch.compile handed over."""

import itertools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ._partition import is_arithmetic
from ._piece import Piece

# Dynamo keeps each graph's function, and the function keeps its record.
_graphs: weakref.WeakValueDictionary[str, "Graph"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _source(node: fx.Node) -> str | None:
    """The innermost FILE:LINE of the code that the node came from."""
    places = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    return ":".join(places[-1]) if places else None


class Graph:
    def __init__(self, module: fx.GraphModule) -> None:
        self.name = f"graph_{next(_numbers)}"
        self.refusals: list[dict[str, Any]] = []
        self._pieces: Sequence[Piece] = ()
        self._captured = [
            {"node": node.name, "op": getattr(node.target, "__name__", str(node.target)), "source": _source(node)}
            for node in module.graph.nodes
            if node.op.startswith("call_")
        ]

    def refuse_whole(self, reason: str) -> None:
        self.refusals = [node | {"reason": reason} for node in self._captured]

    def note(self, pieces: Sequence[Piece], reasons: Mapping[fx.Node, str]) -> None:
        self._pieces = pieces
        self.refusals = [
            {"node": node.name, "op": str(node.target), "source": _source(node), "reason": reason}
            for node, reason in sorted(reasons.items())
            if not is_arithmetic(node)
        ]

    def attach(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def compiled(*inputs: Any) -> Any:
            return function(*inputs)

        compiled.__dict__["record"] = _graphs[self.name] = self
        return compiled

    def to_dict(self) -> dict[str, Any]:
        pieces = [
            {
                "node_count": piece.node_count,
                "runs": piece.runs,
                "loads": piece.loads,
                "failure": piece.failure,
                "sessions": [each.report() | {"stats": each.stats()} for each in piece.sessions()],
            }
            for piece in self._pieces
        ]
        return {
            "name": self.name,
            "node_count": len(self.refusals) + sum(piece.node_count for piece in self._pieces),
            "converted_nodes": sum(piece.node_count for piece in self._pieces if not piece.failure),
            "pieces": pieces,
            "refusals": [dict(each) for each in self.refusals],
        }

    def describe_refusals(self) -> str:
        lines = []
        for reason in dict.fromkeys(each["reason"] for each in self.refusals):
            refusals = [each for each in self.refusals if each["reason"] == reason]
            counts = Counter(each["op"] for each in refusals)
            operators = ", ".join(op if count == 1 else f"{op} x{count}" for op, count in counts.items())
            lines += [f"  in PyTorch: {operators}", f"    because {reason}"]
            lines += [f"    at {refusals[0]['source']}"] if refusals[0]["source"] else []
        return "\n".join(lines)


def report() -> dict[str, Any]:
    """{"graphs": [{"name", "node_count", "converted_nodes", "pieces", "refusals"}]}, for the graphs in use."""
    return {"graphs": [graph.to_dict() for graph in list(_graphs.values())]}


def summary() -> str:
    """The report, laid out for reading."""
    lines = []
    for graph in list(_graphs.values()):
        facts = graph.to_dict()
        lines.append(f"{graph.name}: {facts['converted_nodes']} of {facts['node_count']} nodes run in Ferrule")
        for index, piece in enumerate(facts["pieces"]):
            devices = dict.fromkeys(each["device"] for session in piece["sessions"] for each in session["segments"])
            where = f"on {', '.join(devices)}" if devices else "in no session now"
            where = f"back in PyTorch, because {piece['failure']}" if piece["failure"] else where
            lines.append(f"  piece {index}: {piece['node_count']} nodes {where}; runs: {piece['runs']}")
        lines += [graph.describe_refusals()] if graph.refusals else []
    return "\n".join(lines) or "torch.compile has given Ferrule no graph"

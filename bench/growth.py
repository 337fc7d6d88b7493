"""Checks that the time to open and to plan a model is linear in its nodes, and attention's memory in its length.

Opening is loading, normalising and partitioning. Planning is what a first run costs beyond a warm one.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import ferrule

SIZES = (5_000, 50_000)
LENGTHS = (1_000, 10_000)
WIDTH = 8
# Caches make the larger graph somewhat slower for each node, but quadratic work would make it ten times slower.
MOST_GROWTH = 3.0
MOST_SECONDS_TO_OPEN = 1.0

Nodes = list[onnx.NodeProto]


def node(op: str, inputs: list[str], index: int) -> onnx.NodeProto:
    return helper.make_node(op, inputs, [f"v{index + 1}"])


def layers(count: int) -> Nodes:
    """Residual layers, each with a weight of its own."""
    nodes = []
    for i in range(0, count, 4):
        nodes += [node("MatMul", [f"v{i}", f"w{i}"], i), node("Tanh", [f"v{i + 1}"], i + 1)]
        nodes += [node("Add", [f"v{i + 2}", f"v{i}"], i + 2), node("Softmax", [f"v{i + 3}"], i + 3)]
    return nodes


def shapes(count: int) -> Nodes:
    """Half of the nodes are shape arithmetic."""
    nodes = []
    for i in range(0, count, 4):
        nodes += [node("Shape", [f"v{i}"], i), node("Abs", [f"v{i + 1}"], i + 1)]
        nodes += [node("Reshape", [f"v{i}", f"v{i + 2}"], i + 2), node("Tanh", [f"v{i + 3}"], i + 3)]
    return nodes


def tangle(count: int) -> Nodes:
    """Each node also reads a random earlier one, so that many values are alive at once. They come in reverse order."""
    choose = random.Random(0).randint
    return [node("Max" if i % 2 else "Min", [f"v{i}", f"v{choose(0, i)}"], i) for i in reversed(range(count))]


def fan(count: int) -> Nodes:
    """Every node reads the input, and one node reads them all."""
    nodes = [helper.make_node("LeakyRelu", ["v0"], [f"v{i}"], alpha=i / count) for i in range(1, count)]
    return [*nodes, node("Sum", [each.output[0] for each in nodes], count - 1)]


def sums(count: int) -> Nodes:
    """A chain of additions, of which only the first row is read."""
    nodes = [node("Add", [f"v{i}", "v0"], i) for i in range(count - 1)]
    return [*nodes, helper.make_node("Split", [f"v{count - 1}"], [f"v{count}", "rest"], num_outputs=2)]


# Each graph, and the operators that `cpu` is kept from, which cuts it into segments.
CASES: dict[str, tuple[Callable[[int], Nodes], list[str]]] = {
    "layers": (layers, []),
    "layers, cut": (layers, ["Softmax"]),
    "shapes": (shapes, []),
    "tangle": (tangle, []),
    "tangle, cut": (tangle, ["Max"]),
    "fan": (fan, []),
    "sums": (sums, []),
}


def save(nodes: Nodes, path: Path) -> None:
    names = [name for each in nodes for name in each.input if name.startswith("w")]
    generator = np.random.default_rng(0)
    weights = [numpy_helper.from_array(generator.standard_normal((WIDTH, WIDTH), np.float32), name) for name in names]
    ports = [helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, ["N", WIDTH]) for i in (0, len(nodes))]
    graph = helper.make_graph(nodes, "growth", ports[:1], ports[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)


def measure(path: Path, excluded: list[str]) -> tuple[float, float]:
    """The seconds to open and to plan, in CPU time, which a busy machine disturbs least."""
    feed = {"v0": np.ones((2, WIDTH), np.float32)}
    start = time.process_time()
    session = ferrule.InferenceSession(path, threads=1, compile_mode="strict", cache_dir="", exclude_ops=excluded)
    opened = time.process_time()
    session.run(None, feed)
    first = time.process_time()
    session.run(None, feed)
    return opened - start, (first - opened) - (time.process_time() - first)


def attention_bytes(length: int) -> int:
    """The scratch memory for spelled-out attention with two heads."""
    nodes = [
        helper.make_node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        helper.make_node("MatMul", ["x", "keys"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "x"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, "length", 64]) for name in "xy")
    model = helper.make_model(
        helper.make_graph(nodes, "attention", [x], [y]), opset_imports=[helper.make_opsetid("", 21)]
    )
    session = ferrule.InferenceSession(model, threads=1, compile_mode="strict", cache_dir="")
    session.run(None, {"x": np.ones((2, length, 64), np.float32)})
    return int(session.stats()["scratch_bytes"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many is shown")
    options = parser.parse_args()

    heads = [
        head for step in ("Open", "Plan") for head in (*(f"{step}, {size:,} (ms)" for size in SIZES), "Growth per node")
    ]
    print("| Graph |", " | ".join(heads), "|\n|---|" + "---:|" * len(heads))
    too_slow = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        for name in options.cases:
            make, excluded = CASES[name]
            best = []
            for size in SIZES:
                save(make(size), path)
                best.append(np.min([measure(path, excluded) for _ in range(options.repeats)], axis=0))
            small, large = best
            growth = (large / SIZES[1]) / (small / SIZES[0])
            cells = [f"{small[step] * 1e3:.1f} | {large[step] * 1e3:.1f} | {growth[step]:.2f}x" for step in (0, 1)]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
            if growth.max() > MOST_GROWTH or large[0] > MOST_SECONDS_TO_OPEN:
                too_slow.append(name)
    short, long = map(attention_bytes, LENGTHS)
    print(
        f"\nAttention's scratch: {short / 2**20:.2f} MiB at length {LENGTHS[0]}, {long / 2**20:.2f} MiB at {LENGTHS[1]}"
    )
    if long / LENGTHS[1] > 1.1 * short / LENGTHS[0]:
        too_slow.append("attention's memory")
    if too_slow:
        sys.exit(f"past the limits: {'; '.join(too_slow)}")


if __name__ == "__main__":
    main()

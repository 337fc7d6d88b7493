"""What a model of 30 cheap nodes loses when a backend takes every other one, against nothing being offloaded."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from contest import Contestant, contest
from onnx import helper

import ferrule

NODES = 30
LIMIT = 1.1
# The backend that takes every other node, and the one that has the whole model when nothing is offloaded.
PAIRS = [("cpu", "reference"), ("openvino", "cpu"), ("onnxruntime", "cpu")]


def save(folder: Path, elements: int) -> None:
    nodes = [helper.make_node("Neg" if i % 2 else "Tanh", [f"v{i}"], [f"v{i + 1}"]) for i in range(NODES)]
    ports = [helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, ["N"]) for i in (0, NODES)]
    graph = helper.make_graph(nodes, "cheap", ports[:1], ports[1:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), folder / "model.onnx")
    for seed, name in enumerate(["inputs", "other"]):
        np.savez(folder / name, v0=np.random.default_rng(seed).standard_normal(elements, np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, nargs="+", default=[16, 1024, 65536])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    available = {device["backend"] for device in ferrule.devices() if device["available"]}
    print("| Offloaded to | Rest on | Elements | Segments | Time | Nothing offloaded | Ratio |\n" + "|---" * 7 + "|")
    worst = 0.0
    for taker, rest in PAIRS:
        if taker not in available:
            print(f"{taker} is unavailable", file=sys.stderr)
            continue
        contestants = {
            "cut": Contestant("ferrule", {"backends": [taker, rest], "exclude_ops": ["Neg"]}),
            "whole": Contestant("ferrule", {"backends": [rest]}),
        }
        for elements in args.elements:
            with tempfile.TemporaryDirectory() as folder:
                save(Path(folder), elements)
                cut, whole = contest(contestants, Path(folder), 1, args.rounds).values()
            if cut.error(whole) > 1e-5:
                sys.exit(f"the answers differ with {taker}")
            ratio = whole.speed_up(cut)
            worst = max(worst, ratio)
            times = f"{1e3 * cut.milliseconds():.1f} us | {1e3 * whole.milliseconds():.1f} us"
            print(
                f"| {taker} | {rest} | {elements} | {len(cut.facts['segments'])} | {times} | {ratio:.2f} |", flush=True
            )
    print(f"\nThe worst ratio is {worst:.2f}; the aim is at most {LIMIT}.")


if __name__ == "__main__":
    main()

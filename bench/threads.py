"""Times the cases in which a thread pool or subnormal numbers can spoil a fast runtime. Each has its own bound."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ferrule

Run = Callable[[], object]
CORES = len(os.sched_getaffinity(0))
ROUNDS = 15


def warm(model: Path | bytes, feed: dict[str, np.ndarray], threads: int, flush: bool = False) -> Run:
    session = ferrule.InferenceSession(
        model, threads=threads, compile_mode="strict", cache_dir="", flush_subnormals=flush
    )
    session.run(None, feed)
    return lambda: session.run(None, feed)


def from_zoo(folder: Path, threads: int) -> Run:
    return warm(folder / "model.onnx", dict(np.load(folder / "inputs.npz")), threads)


def convolution(weight_size: float, threads: int) -> Run:
    """A layer that takes about a millisecond, with `flush_subnormals`."""
    rng = np.random.default_rng(0)
    image = rng.standard_normal((1, 64, 56, 56), np.float32)
    weights = (weight_size * rng.standard_normal((64, 64, 3, 3))).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Conv", ["x", "w"], ["y"])],
        "convolution",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, image.shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights, "w")],
    )
    return warm(helper.make_model(graph).SerializeToString(), {"x": image}, threads, flush=True)


def slowdown(runs: list[Run], baseline: list[Run]) -> float:
    def seconds(sequence: list[Run]) -> float:
        start = time.perf_counter()
        for run in sequence:
            run()
        return time.perf_counter() - start

    return statistics.median(seconds(runs) / seconds(baseline) for _ in range(ROUNDS))


def share_of_a_core(run: Run) -> float:
    start, used = time.perf_counter(), time.process_time()
    for _ in range(ROUNDS):
        run()
        time.sleep(0.2)
    return (time.process_time() - used) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="a folder that export.py filled")
    zoo = parser.parse_args().zoo
    three = [from_zoo(zoo / name, CORES) for name in ("mobilenet_v3", "minilm_1x16", "lstm")]
    crowded, fitting = (from_zoo(zoo / "mobilenet_v3", threads) for threads in (4 * CORES, CORES))
    cases = [
        ("A 1 ms model five times a second: share of a core", share_of_a_core(convolution(1, CORES)), 0.05),
        ("Three sessions in turn, over each alone", slowdown(20 * three, [r for r in three for _ in range(20)]), 1.15),
        ("Four threads a core, over one a core", slowdown(10 * [crowded], 10 * [fitting]), 1.15),
        (
            "Flushed weights near 1e-40, over ordinary",
            slowdown(*(20 * [convolution(w, 1)] for w in (1e-40, 1))),
            1.3,
        ),
    ]
    print("| Case | Measured | Bound |\n|---|--:|--:|")
    for name, measured, bound in cases:
        print(f"| {name} | {measured:.3f} | {bound} |")
    if any(measured > bound for _, measured, bound in cases):
        sys.exit("a case is over its bound")


if __name__ == "__main__":
    main()

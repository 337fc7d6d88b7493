"""Traffic whose shapes keep changing: the first pass through them, against engines built ahead and against the peers.

Every contestant serves the same requests, a few at a time and in turn. The first request, which is where
Ferrule packs the weights and the peers have already done so on loading, is shown apart from the rest.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from contest import Contestant, Feed, Opened, Outputs, frozen_process

TURNS = 16
CONTESTANTS = {
    "first pass": Contestant("ferrule"),
    "built ahead": Contestant("ferrule", {"compile_mode": "frozen"}),
    "onnxruntime": Contestant("onnxruntime"),
    "openvino": Contestant("openvino"),
}
WITH_STAND_IN = Contestant("ferrule", {"backends": ["openvino", "cpu"], "compile_mode": "background"})

# Makes each request from its number, the model's sample feed, and the answer to the request before.
Traffic = Callable[[int, Feed, Outputs], Feed]


def random_length(number: int, _sample: Feed, _last: Outputs) -> Feed:
    generator = np.random.default_rng(number)
    tokens = generator.integers(1000, 30000, (1, generator.integers(4, 257)))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def decode_step(number: int, sample: Feed, last: Outputs) -> Feed:
    token = np.array([[1000 + number]])
    return dict(zip(sample, [token, *last[1:]], strict=True)) if number else sample


WORKLOADS: dict[str, tuple[Traffic, int]] = {
    "minilm_1x16": (random_length, 300),
    "distilgpt2_decode": (decode_step, 128),
}


class Server:
    """Serves a workload's requests in order, and keeps their times."""

    def __init__(self, run: Callable[[Feed], Outputs], folder: Path) -> None:
        self.run = run
        self.traffic, self.total = WORKLOADS[folder.name]
        self.sample = dict(np.load(folder / "inputs.npz"))
        self.last: Outputs = []
        self.seconds: list[float] = []

    def serve(self, count: int) -> None:
        for number in range(len(self.seconds), min(len(self.seconds) + count, self.total)):
            feed = self.traffic(number, self.sample, self.last)
            start = time.perf_counter()
            outputs = self.run(feed)
            self.seconds.append(time.perf_counter() - start)
            self.last = [np.array(output) for output in outputs]  # OpenVINO reuses its outputs' memory


def build_ahead(contestant: Contestant, folder: Path, threads: int) -> Opened:
    import ferrule

    session = ferrule.InferenceSession(folder / "model.onnx", threads=threads, **contestant.options)
    session.record(True)
    rehearsal = Server(lambda feed: session.run(None, feed), folder)
    rehearsal.serve(rehearsal.total)
    session.record(False)
    session.build(strategy="optimal", progress=False)
    session.wait()
    before = session.stats()
    counts = ("compiles", "stand_in_runs", "hits")
    return Opened(
        rehearsal.run, facts=lambda: {"stats": {name: session.stats()[name] - before[name] for name in counts}}
    )


def serve(contestant: Contestant, folder: Path, threads: int, cache: str, referee: Connection) -> None:
    os.environ["FERRULE_CACHE_DIR"] = cache
    if contestant.options.get("compile_mode") == "frozen":
        opened = build_ahead(contestant, folder, threads)
    else:
        opened = contestant.open(folder / "model.onnx", threads, {})
    server = Server(opened.run, folder)
    referee.send(None)
    while referee.recv():
        server.serve(-(-server.total // TURNS))
        referee.send(None)
    opened.settle()
    referee.send({"seconds": server.seconds, "answer": server.last[0], "stats": opened.facts().get("stats")})


def take_turns(contestants: dict[str, Contestant], folder: Path, threads: int) -> dict[str, Any]:
    with ExitStack() as stack:
        ask = {
            name: stack.enter_context(frozen_process(contestant, folder, threads, serve))
            for name, contestant in contestants.items()
        }
        for _ in range(TURNS):
            for each in ask.values():
                each(True)
        return {name: each(False) for name, each in ask.items()}


def show(name: str, result: dict[str, Any], first_pass: float) -> None:
    (first, *seconds), stats = result["seconds"], result["stats"]
    counts = f"{stats['compiles']} | {stats['stand_in_runs']}" if stats else " | "
    times = f"{1e3 * first:.0f} | {sum(seconds):.2f} | {first_pass / sum(seconds):.2f} | {1e3 * max(seconds):.0f}"
    print(f"| {name} | {times} | {counts} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    for model in WORKLOADS:
        contestants = CONTESTANTS | ({"openvino, cpu": WITH_STAND_IN} if model == "minilm_1x16" else {})
        results = take_turns(contestants, args.zoo / model, args.threads)
        print(f"{model}: {WORKLOADS[model][1]} requests, {args.threads} threads\n")
        print("| | first, ms | the rest, s | first pass / this | slowest, ms | compiles | stand-in runs |")
        print("|---" * 7 + "|")
        expected = results["onnxruntime"]["answer"]
        for name, result in results.items():
            show(name, result, sum(results["first pass"]["seconds"][1:]))
            if not np.linalg.norm(result["answer"] - expected) <= 1e-4 * np.linalg.norm(expected):
                sys.exit(f"{name} gave a wrong answer")
        if "openvino, cpu" in results:
            seconds = results["openvino, cpu"]["stats"]["compile_seconds"]
            print(f"\nOpenVINO's compile took {seconds:.1f} s, counting the other contestants' turns.")
        print(flush=True)


if __name__ == "__main__":
    main()

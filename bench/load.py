"""Throughput and tail latency with many Python clients on one model, beside each setting of ONNX Runtime and OpenVINO.

Each client is a thread that sends its next request as soon as it has an answer. Ferrule has its default options.
"""

import argparse
import os
import queue
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from contest import Contestant, Feed, Opened, Outputs, frozen_process

CORES = len(os.sched_getaffinity(0))
TOLERANCE = 1e-4
Run = Callable[[Feed], Outputs]


def requests(case: str) -> list[Feed]:
    """One text of `case` tokens, or for "mixed" 200 whose lengths are log-normal about 40, from 4 to 256."""
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(40), 0.8, 200), 4, 256).astype(int) if case == "mixed" else [int(case)]
    texts = [rng.integers(1000, 20000, (1, length)) for length in lengths]
    return [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in texts]


@dataclass
class OpenVino(Contestant):
    """`options` are its properties. Each client has a request of its own, unless they share an AsyncInferQueue.

    Inputs are copied, which costs next to nothing for token ids.
    """

    jobs: int | None = None  # of that queue; 0 leaves the number to OpenVINO

    def open(self, model: Path, threads: int, feed: Feed) -> Opened:
        import openvino

        core = openvino.Core()
        network = core.read_model(model)
        if self.static:
            network.reshape({name: array.shape for name, array in feed.items()})
        compiled = core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"} | self.options)
        if self.jobs is None:
            return Opened(with_own_requests(compiled))
        return Opened(through_queue(openvino.AsyncInferQueue(compiled, self.jobs)))


def with_own_requests(compiled: Any) -> Run:
    own = threading.local()

    def run(feed: Feed) -> Outputs:
        if not hasattr(own, "request"):
            own.request = compiled.create_infer_request()
        return list(own.request.infer(feed, share_outputs=True).values())

    return run


def through_queue(jobs: Any) -> Run:
    lock = threading.Lock()  # two threads could otherwise be given one idle request
    jobs.set_callback(lambda request, answer: answer.put([each.data.copy() for each in request.output_tensors]))

    def run(feed: Feed) -> Outputs:
        answer: queue.SimpleQueue[Outputs] = queue.SimpleQueue()
        with lock:
            jobs.start_async(feed, answer)
        return answer.get()

    return run


def contestants(case: str, clients: int) -> dict[str, tuple[Contestant, int]]:
    """Each with its number of threads for one run."""
    entries = {"ferrule": (Contestant("ferrule"), CORES)}
    for threads in sorted({1, min(2, CORES), CORES}):
        entries[f"onnxruntime, intra-op {threads}"] = Contestant("onnxruntime"), threads
        if threads > 1:
            quiet = Contestant("onnxruntime", {"session.intra_op.allow_spinning": "0"})
            entries[f"onnxruntime, intra-op {threads}, no spinning"] = quiet, threads
    streams = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": CORES}
    settings: dict[str, tuple[dict[str, Any], int | None]] = {
        "LATENCY": ({"PERFORMANCE_HINT": "LATENCY"}, None),
        "THROUGHPUT": ({"PERFORMANCE_HINT": "THROUGHPUT"}, None),
        f"{CORES} streams": (streams, None),
        f"{CORES} streams, queue of {clients}": (streams, clients),
        f"{CORES} streams, its own queue": (streams, 0),
    }
    for name, (options, jobs) in settings.items():
        entries[f"openvino, {name}"] = OpenVino("openvino", options, static=case != "mixed", jobs=jobs), CORES
    if case != "mixed":
        entries[f"openvino, {CORES} streams, dynamic shapes"] = OpenVino("openvino", streams), CORES
    return entries


@dataclass
class Tally:
    rates: list[float] = field(default_factory=list)  # requests a second, in each turn
    latencies: list[float] = field(default_factory=list)

    def rate(self) -> float:
        return statistics.median(self.rates)

    def milliseconds(self, percent: float) -> float:
        return 1e3 * float(np.percentile(self.latencies, percent))


def take_turn(pool: ThreadPoolExecutor, run: Run, feeds: list[Feed], args: argparse.Namespace) -> Tally:
    together = threading.Barrier(args.clients)

    def client(index: int) -> list[float]:
        together.wait()
        marks = [time.perf_counter()]
        while marks[-1] < start + args.seconds:
            run(feeds[(index * len(feeds) // args.clients + len(marks)) % len(feeds)])
            marks.append(time.perf_counter())
        return list(np.diff(marks))

    start = time.perf_counter()
    latencies = [each for part in pool.map(client, range(args.clients)) for each in part]
    return Tally([len(latencies) / (time.perf_counter() - start)], latencies)


def serve(
    args: argparse.Namespace, case: str, who: Contestant, folder: Path, threads: int, cache: str, referee: Connection
) -> None:
    os.environ["FERRULE_CACHE_DIR"] = cache
    feeds = requests(case)
    opened = who.open(folder / "model.onnx", threads, feeds[0])
    # OpenVINO's binding can deadlock if two threads make its first call at once: one holds Python's lock and waits
    # for a static initialiser, in which the other waits for that lock.
    opened.run(feeds[0])
    with ThreadPoolExecutor(args.clients) as pool:
        for _ in range(args.warm_ups):
            take_turn(pool, opened.run, feeds, args)
            opened.settle()
        referee.send(None)
        while referee.recv():
            referee.send(take_turn(pool, opened.run, feeds, args))
    referee.send(np.array(opened.run(feeds[0])[0], np.float64))


def race(args: argparse.Namespace, case: str) -> dict[str, Tally]:
    entries = contestants(case, args.clients)
    names = [name for name in entries if name == "ferrule" or args.only in name]
    tallies = {name: Tally() for name in names}
    with ExitStack() as stack:
        ask = {}
        for name in names:
            who, threads = entries[name]
            process = frozen_process(who, args.zoo / args.model, threads, partial(serve, args, case))
            ask[name] = stack.enter_context(process)
        for turn in range(args.rounds * len(names)):
            name = names[(turn + turn // len(names)) % len(names)]
            tally = ask[name](True)
            tallies[name].rates += tally.rates
            tallies[name].latencies += tally.latencies
        answers = {name: ask[name](False) for name in names}
    for name, answer in answers.items():
        if not np.linalg.norm(answer - answers["ferrule"]) <= TOLERANCE * np.linalg.norm(answer):
            sys.exit(f"{name} and ferrule give different answers")
    return tallies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="a folder that export.py filled")
    parser.add_argument("cases", nargs="*", default=["16", "128", "mixed"], help='numbers of tokens, or "mixed"')
    parser.add_argument("--model", default="minilm_1x16", help="a text encoder in that folder")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of each turn")
    parser.add_argument("--warm-ups", type=int, default=2, help="turns that are not counted")
    parser.add_argument("--only", default="", help="race only the peers whose names contain this")
    args = parser.parse_args()
    beaten = False
    print("| Tokens | Runtime | Requests a second | p50 ms | p99 ms |\n|---|---|--:|--:|--:|")
    for case in args.cases:
        tallies = race(args, case)
        for name, each in tallies.items():
            figures = f"{each.rate():.0f} | {each.milliseconds(50):.1f} | {each.milliseconds(99):.1f}"
            print(f"| {case} | {name} | {figures} |", flush=True)
        ours = tallies.pop("ferrule")
        beaten |= any(
            each.rate() >= ours.rate() or each.milliseconds(99) <= ours.milliseconds(99) for each in tallies.values()
        )
    if beaten:
        sys.exit("a peer has better throughput or a better p99")


if __name__ == "__main__":
    main()

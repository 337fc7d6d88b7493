"""Timing runtimes against each other fairly on a noisy machine.

Each contestant has a process of its own, frozen except on its turn, so that no thread pool spins against another.
Turns are short and rotate, and a speed-up is the median of the ratios within each round.
"""

import argparse
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]
Outputs = list[NDArray[Any]]
TURN_SECONDS = 0.15

os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")  # the peers' switches for usage reporting


def feeds_in(folder: Path) -> list[Feed]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


@dataclass
class Opened:
    run: Callable[[Feed], Outputs]
    settle: Callable[[], None] = lambda: None  # waits for work in the background
    facts: Callable[[], dict[str, Any]] = dict


@dataclass
class Contestant:
    runtime: str  # "ferrule", "onnxruntime" or "openvino"
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    static: bool = False  # OpenVINO is told the timed request's shapes, and can run no other
    file: str = "model.onnx"  # within the model's folder

    def open(self, model: Path, threads: int, feed: Feed) -> Opened:
        if self.runtime == "ferrule":
            import ferrule

            ours = ferrule.InferenceSession(model, threads=threads, **self.options)
            return Opened(lambda feed: ours.run(None, feed), ours.wait, lambda: ours.report() | {"stats": ours.stats()})
        if self.runtime == "onnxruntime":
            import onnxruntime

            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = threads
            for entry in self.options.items():
                settings.add_session_config_entry(*entry)
            session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
            return Opened(lambda feed: session.run(None, feed))
        import openvino

        core = openvino.Core()
        network = core.read_model(model)
        if self.static:
            network.reshape({name: array.shape for name, array in feed.items()})
        config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"} | self.options
        request = core.compile_model(network, "CPU", config).create_infer_request()
        return Opened(lambda feed: list(request.infer(feed, share_inputs=True, share_outputs=True).values()))


@dataclass
class Result:
    first_seconds: float  # from the model's path to the first answer, with empty caches
    peak_mib: float  # the growth of the process's peak memory
    answers: Outputs  # to the timed request, then to the other one
    facts: dict[str, Any]
    turns: list[float] = field(default_factory=list)  # the median seconds for a run in each

    def milliseconds(self) -> float:
        return 1e3 * statistics.median(self.turns)

    def speed_up(self, other: "Result") -> float:
        return statistics.median(theirs / ours for ours, theirs in zip(self.turns, other.turns, strict=True))

    def error(self, expected: "Result") -> float:
        """The largest relative error, in the 2-norm, of the answers that both have."""
        errors = [
            np.linalg.norm(got - wanted) / (np.linalg.norm(wanted) or 1) if got.shape == wanted.shape else np.inf
            for got, wanted in zip(self.answers, expected.answers, strict=False)
        ]
        return float(np.nan_to_num(np.max(np.array(errors)), nan=np.inf))


def status_mib(name: str) -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[name].split()[0]) / 1024


def take_turn(opened: Opened, feed: Feed) -> float:
    marks = [time.perf_counter()]
    while len(marks) < 4 or marks[-1] - marks[0] < TURN_SECONDS:
        opened.run(feed)
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def compete(contestant: Contestant, folder: Path, threads: int, cache: str, referee: Connection) -> None:
    os.environ.update(contestant.environment, FERRULE_CACHE_DIR=cache)
    __import__(contestant.runtime)
    feed = dict(np.load(folder / "inputs.npz"))
    resident, start = status_mib("VmRSS"), time.perf_counter()
    opened = contestant.open(folder / contestant.file, threads, feed)
    opened.run(feed)
    first_seconds = time.perf_counter() - start
    take_turn(opened, feed)
    opened.settle()
    referee.send(take_turn(opened, feed))
    while referee.recv():
        referee.send(take_turn(opened, feed))
    peak_mib = status_mib("VmHWM") - resident
    feeds = [feed] if contestant.static else [feed, dict(np.load(folder / "other.npz"))]
    answers = [np.array(output, np.float64) for each in feeds for output in opened.run(each)]
    referee.send(Result(first_seconds, peak_mib, answers, opened.facts()))


@contextmanager
def frozen_process(
    contestant: Contestant, folder: Path, threads: int, work: Callable[..., None] = compete
) -> Iterator[Callable[[bool], Any]]:
    """Gives a function that thaws the process for one more turn (True) or for its result (False)."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    with tempfile.TemporaryDirectory() as cache:
        process = context.Process(target=work, args=(contestant, folder, threads, cache, far))
        process.start()
        far.close()

        def ask(another_turn: bool | None) -> Any:
            assert process.pid is not None
            os.kill(process.pid, signal.SIGCONT)
            try:
                if another_turn is not None:
                    near.send(another_turn)
                answer = near.recv()
            except (EOFError, ConnectionError):
                process.join(10)
                raise SystemExit(f"{contestant.runtime} ended with {process.exitcode} on {folder.name}") from None
            os.kill(process.pid, signal.SIGSTOP)
            return answer

        try:
            ask(None)
            yield ask
        finally:
            process.kill()
            process.join()


def contest(contestants: dict[str, Contestant], folder: Path, threads: int, rounds: int) -> dict[str, Result]:
    """`folder` has model.onnx, inputs.npz and other.npz."""
    for file in filter(Path.is_file, folder.iterdir()):
        file.read_bytes()  # so that the first to open it is not the only one to wait for the disk
    names = list(contestants)
    turns: dict[str, list[float]] = {name: [] for name in names}
    with ExitStack() as stack:
        ask = {name: stack.enter_context(frozen_process(contestants[name], folder, threads)) for name in names}
        for turn in range(rounds * len(names)):
            name = names[(turn + turn // len(names)) % len(names)]
            turns[name].append(ask[name](True))
        results: dict[str, Result] = {name: ask[name](False) for name in names}
    for name, result in results.items():
        result.turns = turns[name]
    return results


def parse_contest(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the arguments that contests share: `zoo`, the `names` of models in it, `threads` and `rounds`."""
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    args.names = args.names or sorted(path.parent.name for path in args.zoo.glob("*/inputs.npz"))
    if not args.names:
        parser.error(f"there is no model in {args.zoo}")
    return args

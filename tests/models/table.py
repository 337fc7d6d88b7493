"""Prints each model's error, its time beside ONNX Runtime's, and the share of that time in `reference`."""

import argparse
import collections
import statistics
import sys
import time

import conftest  # noqa: F401 (sets the import path up)
from catalogue import MODELS, fetch
from comparison import error_and_bound, open_ferrule, open_onnxruntime

import ferrule

ROUNDS = 7
PAUSE = 0.2  # for the other runtime's idle threads to stop spinning


def median_times(sessions, feed, seconds, threads):
    """The sessions take turns, so that a change in the machine's speed falls on both."""
    times = [[] for _ in sessions]
    for _ in range(ROUNDS):
        for session, own in zip(sessions, times, strict=True):
            time.sleep(PAUSE if threads > 1 else 0)
            turn, end = [], time.perf_counter() + seconds / ROUNDS / len(sessions)
            while not turn or time.perf_counter() < end:
                start = time.perf_counter()
                session.run(None, feed)
                turn.append(time.perf_counter() - start)
            own.append(statistics.median(turn))
    return [statistics.median(own) for own in times]


def shares(session, feed):
    """The share of the run's time for each backend and kind of step, largest first."""
    steps = session.trace(feed)
    total, found = sum(step["duration_ns"] for step in steps), collections.Counter()
    for step in steps:
        found[step["backend"], step["kind"]] += step["duration_ns"] / total
    return found.most_common()


def row(name, options):
    path, feeds = fetch(name)
    sessions = open_ferrule(path, options.threads), open_onnxruntime(path, options.threads)
    error, bound = error_and_bound(name, *sessions)
    ours, theirs = median_times(sessions, feeds[0], options.seconds, options.threads)
    steps = shares(sessions[0], feeds[0])
    in_reference = sum(share for (backend, _), share in steps if backend == "reference")
    cells = [name, f"{error:.1e}", f"{bound:.1e}", f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}x"]
    cells.append(f"{in_reference:.1%}")
    if options.steps:
        cells.append(", ".join(f"{backend} {kind} {share:.0%}" for (backend, kind), share in steps[: options.steps]))
    return cells, error <= bound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="NAME")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2, help="to spend timing each model")
    parser.add_argument("--steps", type=int, default=0, help="also list this many of the slowest kinds of step")
    options = parser.parse_args()

    heads = ["Model", "Error", "Bound", "Ferrule (ms)", "ONNX Runtime (ms)", "Speed", "In `reference`"]
    heads += ["Slowest steps"] * bool(options.steps)
    print("|", " | ".join(heads), "|\n|---|" + "---:|" * (len(heads) - 1))
    all_right = True
    for name in options.names:
        try:
            cells, right = row(name, options)
        except ferrule.Error as error:
            cells, right = [name, f"fails: {error}"], False
        all_right &= right
        print("|", " | ".join(cells), "|", flush=True)
    sys.exit(not all_right)


if __name__ == "__main__":
    main()

"""Prints each model's error, its time beside ONNX Runtime's, and the share of that time in `reference`."""

import argparse
import collections
import sys

import conftest  # noqa: F401 (sets the import path up)
from catalogue import MODELS, fetch
from comparison import EXACT_MODE, OUR_OPTIONS, error_and_bound, open_ferrule, open_onnxruntime
from contest import Contestant, contest

import ferrule

CONTESTANTS = {"ours": Contestant("ferrule", OUR_OPTIONS), "theirs": Contestant("onnxruntime", EXACT_MODE)}


def shares(session, feed):
    """The share of the run's time for each backend and kind of step, largest first."""
    steps = session.trace(feed)
    total, found = sum(step["duration_ns"] for step in steps), collections.Counter()
    for step in steps:
        found[step["backend"], step["kind"]] += step["duration_ns"] / total
    return found.most_common()


def row(name, options):
    path, feeds = fetch(name)
    session = open_ferrule(path, options.threads)
    error, bound = error_and_bound(name, session, open_onnxruntime(path, 1))
    steps = shares(session, feeds[0])
    in_reference = sum(share for (backend, kind), share in steps if backend == "reference" or kind.startswith("plain"))
    ours, theirs = contest(CONTESTANTS, path.parent, options.threads, options.rounds).values()
    cells = [name, f"{error:.1e}", f"{bound:.1e}", f"{ours.milliseconds():.2f}", f"{theirs.milliseconds():.2f}"]
    cells += [f"{ours.speed_up(theirs):.2f}x", f"{in_reference:.1%}"]
    if options.steps:
        cells.append(", ".join(f"{backend} {kind} {share:.0%}" for (backend, kind), share in steps[: options.steps]))
    return cells, error <= bound


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), metavar="NAME")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7, help="the turns that each runtime takes")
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

"""The `openvino` and `onnxruntime` backends against calling those runtimes directly.

`ratio` is Ferrule's time over the direct time, and `nodes` is how many the backend took. It fails if an answer
differs, or if anything ran on a stand-in.
"""

import argparse
import sys
from pathlib import Path

from contest import Contestant, contest, parse_contest

TOLERANCE = 1e-4


def compare(backend: str, folder: Path, threads: int, rounds: int) -> bool:
    """Prints a row, and says whether the answers were right."""
    through = Contestant("ferrule", {"backends": [backend], "compile_mode": "strict", "cache_dir": ""})
    ours, direct = contest({"ours": through, "direct": Contestant(backend)}, folder, threads, rounds).values()
    segments, stand_in_runs = ours.facts["segments"], ours.facts["stats"]["stand_in_runs"]
    nodes = {node for segment in segments for node in segment["nodes"]}
    taken = {node for segment in segments if segment["backend"] == backend for node in segment["nodes"]}
    error = ours.error(direct)
    print(
        f"{folder.name:22}{backend:13}{ours.milliseconds():10.3f}{direct.milliseconds():10.3f}"
        f"{direct.speed_up(ours):7.2f}{error:9.0e}{f'{len(taken)}/{len(nodes)}':>10}{len(segments):10}{stand_in_runs:10}",
        flush=True,
    )
    return error <= TOLERANCE and not stand_in_runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", default="openvino,onnxruntime")
    args = parse_contest(parser)
    print(
        f"{'model':22}{'backend':13}{'ms':>10}{'direct':>10}{'ratio':>7}{'error':>9}{'nodes':>10}"
        f"{'segments':>10}{'stand-in':>10}"
    )
    wrong = [
        f"{backend} on {name}"
        for name in args.names
        for backend in args.backends.split(",")
        if not compare(backend, args.zoo / name, args.threads, args.rounds)
    ]
    if wrong:
        sys.exit(f"wrong answers or stand-in runs: {', '.join(wrong)}")


if __name__ == "__main__":
    main()

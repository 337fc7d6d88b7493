"""Start-up in a new process, from a warm disk tier and from a bundle, and the memory that worker processes share.

Start-up is the time from the model's path to the first answer, less one warm run. Files are in the page cache.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier
from typing import Any

import numpy as np
from contest import Contestant, Opened, take_turn

MODELS = ["bert_1x128", "resnet50", "distilgpt2_decode"]
WORKERS = 4


def pss_mib() -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def in_new_processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def prepare(folder: Path, threads: int, cache: Path, bundle: Path) -> None:
    import ferrule

    session = ferrule.InferenceSession(folder / "model.onnx", threads=threads, cache_dir=cache)
    session.build(dict(np.load(folder / "inputs.npz")), progress=False)
    session.save(bundle)
    session.wait()


def start(contestant: Contestant, model: Path, folder: Path, threads: int) -> dict[str, Any]:
    __import__(contestant.runtime)
    feed = dict(np.load(folder / "inputs.npz"))
    begin = time.perf_counter()
    opened = contestant.open(model, threads, feed)
    answer = opened.run(feed)[0]
    first = time.perf_counter() - begin
    opened.settle()
    return {"ms": 1e3 * (first - take_turn(opened, feed)), "answer": answer, "stats": opened.facts().get("stats")}


def hold(contestant: Contestant, model: Path, folder: Path, barrier: Barrier) -> float:
    """The growth of this process's share of memory, while all the workers are serving."""
    __import__(contestant.runtime)
    feed = dict(np.load(folder / "inputs.npz"))
    barrier.wait()
    before = pss_mib()
    barrier.wait()
    opened: Opened = contestant.open(model, 1, feed)
    opened.run(feed)
    opened.settle()
    opened.run(feed)
    barrier.wait()
    growth = pss_mib() - before
    barrier.wait()
    return growth


def ferrule_with(cache: Path | str) -> Contestant:
    return Contestant("ferrule", {"cache_dir": cache})


def time_start_ups(folder: Path, work: Path, threads: int, rounds: int) -> None:
    model, bundle = folder / "model.onnx", work / "model.ferrule"
    ways = {
        "onnxruntime": (Contestant("onnxruntime"), model),
        "warm tier": (ferrule_with(work / "warm"), model),
        "bundle": (ferrule_with(work / "warm"), bundle),
        "bundle, empty tier": (ferrule_with(work / "new"), bundle),
        "bundle, no tier": (ferrule_with(""), bundle),
    }
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in ways}
    for _ in range(rounds):
        shutil.rmtree(work / "new", ignore_errors=True)
        for name, (contestant, path) in ways.items():
            with in_new_processes(1) as pool:
                results[name].append(pool.submit(start, contestant, path, folder, threads).result())
            os.sync()  # so that writing back does not compete with what is timed
    expected = results["onnxruntime"][0]["answer"]
    theirs = statistics.median(result["ms"] for result in results.pop("onnxruntime"))
    cells = []
    for name, runs in results.items():
        for result in runs:
            if result["stats"]["compiles"] or result["stats"]["stand_in_runs"]:
                sys.exit(f"{folder.name}, {name}: it did not start from what was stored: {result['stats']}")
            if not np.linalg.norm(result["answer"] - expected) <= 1e-4 * np.linalg.norm(expected):
                sys.exit(f"{folder.name}, {name}: the answer is wrong")
        ours = statistics.median(result["ms"] for result in runs)
        cells.append(f"{ours:.0f} ({ours / theirs:.2f})")
    print(f"| {folder.name} | {theirs:.0f} | {' | '.join(cells)} |", flush=True)


def measure_sharing(folder: Path, work: Path) -> list[str]:
    model = folder / "model.onnx"
    weights_mib = sum(file.stat().st_size for file in folder.glob("model.onnx*")) / 2**20
    ways = {
        "warm tier": (ferrule_with(work / "warm"), model),
        "empty tier, all starting at once": (ferrule_with(work / "empty"), model),
        "bundle and an empty tier": (ferrule_with(work / "beside"), work / "model.ferrule"),
        "onnxruntime": (Contestant("onnxruntime"), model),
    }
    lines = [
        f"\n| {WORKERS} processes serving {folder.name} | summed PSS, MiB | copies of the weights |\n|---|---|---|"
    ]
    with multiprocessing.get_context("spawn").Manager() as manager:
        for name, (contestant, path) in ways.items():
            barrier = manager.Barrier(WORKERS, timeout=300)
            with in_new_processes(WORKERS) as pool:
                futures = [pool.submit(hold, contestant, path, folder, barrier) for _ in range(WORKERS)]
                total = sum(future.result() for future in futures)
            lines.append(f"| {name} | {total:.0f} | {total / weights_mib:.2f} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"Start-up in ms on {args.threads} threads, with its share of ONNX Runtime's\n")
    print("| model | onnxruntime | warm tier | bundle, warm tier | bundle, empty tier | bundle, no tier |")
    print("|---" * 6 + "|")
    sharing = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            folder, work = args.zoo / name, Path(temporary)
            with in_new_processes(1) as pool:
                pool.submit(prepare, folder, args.threads, work / "warm", work / "model.ferrule").result()
            os.sync()
            time_start_ups(folder, work, args.threads, args.rounds)
            if name == MODELS[0]:
                sharing = measure_sharing(folder, work)
    print("\n".join(sharing))


if __name__ == "__main__":
    main()

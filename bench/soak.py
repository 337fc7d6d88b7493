"""Serves changing shapes for ten minutes, from C and from Python, and checks that memory, threads and files stay flat.

Besides runs there are cancellations, profiles, bundles, and sessions that come and go. Nothing calls `trim`, which
would hide what the allocator keeps. The most that the process holds in the last third of the time is set against the
most in the middle third.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import ferrule

MODEL = Path(__file__).parents[1] / "examples/digits/digits.onnx"
C_PROGRAM = Path(ferrule.__file__).parents[2] / "soak"
LARGEST = 300
# How much each may grow: MiB, threads (idle ones end after a while) and open files.
SLACK = np.array([4, 3, 4])


def serve(folder: str, seconds: float) -> None:
    def open_session(path: Path) -> ferrule.InferenceSession:
        return ferrule.InferenceSession(path, threads=3, cache_bytes="512K", cache_dir=folder)

    session = open_session(MODEL)
    (port,) = session.get_inputs()
    images = np.random.default_rng(0).random((LARGEST, *(int(size or 1) for size in port.shape[1:])), np.float32)
    (expected,) = ferrule.InferenceSession(MODEL, backends=["reference"]).run(None, {port.name: images})
    end = time.monotonic() + seconds

    def call(seed: int) -> None:
        dice, bundle = random.Random(seed), Path(folder) / f"{seed}.ferrule"
        while time.monotonic() < end:
            rows, turn, runner = dice.randint(1, dice.choice([4, LARGEST])), dice.randrange(40), session
            feed = {port.name: images[:rows]}
            if turn == 0:
                session.set_profiles({"inputs": []})  # since a build adds to those that the session has
                session.build([feed], "range")
            elif turn == 1:
                session.save(bundle)
                runner = open_session(bundle)
            elif turn == 2:
                session.submit(None, feed).cancel()
            elif turn == 3:
                session.summary()
                session.trace(feed)
                with contextlib.suppress(ferrule.InvalidArgumentError):
                    session.run(None, {port.name: images[0, 0]})
            (got,) = runner.submit(None, feed).result() if turn % 4 == 0 else runner.run(None, feed)
            np.testing.assert_allclose(got, expected[:rows], atol=1e-4)
            time.sleep(0.004)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(4)))
    print(json.dumps(session.stats()))


def holdings(pid: int) -> NDArray[np.float64]:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return np.array([int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), files])


def watch(name: str, command: list[str | Path], seconds: float) -> bool:
    samples = []
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen([*command, folder, str(seconds)], stdout=subprocess.PIPE)
        end = time.monotonic() + seconds
        while time.monotonic() < end and process.poll() is None:
            samples.append(holdings(process.pid))
            time.sleep(0.1)
        output = process.communicate()[0]
    if process.returncode:
        sys.exit(f"{name} failed")
    _, middle, last = (third.max(axis=0) for third in np.array_split(np.array(samples), 3))
    cells = [f"{before:.3g}, {after:.3g}" for before, after in zip(middle, last, strict=True)]
    print(f"| {name} | {json.loads(output)['runs']:,} | {' | '.join(cells)} |", flush=True)
    return bool((last <= middle + SLACK).all())


def main() -> None:
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2], float(sys.argv[3]))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    commands: dict[str, list[str | Path]] = {"C": [C_PROGRAM, MODEL], "Python": [sys.executable, __file__, "--serve"]}
    print("| From | Runs | MiB | Threads | Open files |\n|---|--:|--:|--:|--:|")
    with ThreadPoolExecutor() as threads:
        flat = list(threads.map(lambda name: watch(name, commands[name], seconds), commands))
    if not all(flat):
        sys.exit("something kept growing")


if __name__ == "__main__":
    main()

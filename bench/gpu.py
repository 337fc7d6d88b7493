"""Tests `cuda` on an NVIDIA GPU, and times it beside PyTorch on the same networks. This is what `make gpu-check` calls.

The tests, and a process for each model that exports and compiles it, all run at once. Then the models are timed one at
a time. Inputs and outputs are on the GPU, and each run is waited for. What is not ready in time is reported as such.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from contest import Opened, take_turn

import ferrule

ROOT = Path(__file__).parents[1]
KIT = Path(ferrule.__file__).parents[2]
MODELS = ["mlp", "mobilenet_v3", "resnet50", "minilm_1x16", "bert_1x128", "vit_small", "distilgpt2_decode"]
TOLERANCES = {"f32": 1e-4, "tf32": 1e-2, "f16": 1e-2, "bf16": 5e-2}
COMPILE_MODES = {"compile": "default", "compile_graphs": "reduce-overhead"}
TARGETS = {"over_eager": 1.5, "over_compile": 1.0}
ROUNDS = 5
# As parts of the whole time: when torch.compile is given up, and when all that is not ready is.
COMPILED_BY, READY_BY = 0.75, 0.85

Row = dict[str, Any]


class OutOfTime(BaseException):
    """Not an Exception, which torch.compile would take for a fault of its own."""


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(max(1, int(deadline - time.monotonic())))
    try:
        yield
    finally:
        signal.alarm(0)


# ---- One model, in a process of its own ----


def prepare(name: str, folder: Path, args: argparse.Namespace, row: Row) -> dict[str, Callable[[], Any]]:
    """Gives a function that runs the model once, for each contestant that is ready. Other facts go into `row`."""
    import export
    import torch

    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    network, request = export.export_afresh(folder, name)
    place = "cpu" if args.rehearse else args.device
    tensors = [tensor.to(place) for tensor in request.values()]
    network.to(place)

    def finished(function: Callable[..., Any], precision: str) -> Callable[[], Any]:
        halves = {"f16": torch.float16, "bf16": torch.bfloat16}
        if precision in halves:
            function = torch.autocast(torch.device(place).type, halves[precision])(function)

        def run() -> Any:
            outputs = function(*tensors)
            if not args.rehearse:
                torch.cuda.synchronize(place)
            return outputs

        return run

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    expected = finished(network, "f32")()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = args.precision != "f32"

    start = time.monotonic()
    session = ferrule.InferenceSession(
        folder / "model.onnx", device=args.device, precision=args.precision, compile_mode="strict", cache_dir=""
    )
    feed = {key: session.to_device(tensor.numpy(), args.device) for key, tensor in request.items()}
    runs = {"ferrule": lambda: session.run(None, feed, output_device=args.device)}
    answers = [runs["ferrule"]()]
    row["first_seconds"] = time.monotonic() - start
    answers += [runs["ferrule"]() for _ in range(4)]  # the last of which replay a graph
    errors = [
        np.linalg.norm(got.numpy() - wanted.cpu().numpy()) / float(wanted.norm())
        for answer in answers
        for got, wanted in zip(answer, expected if isinstance(expected, list) else [expected], strict=True)
    ]
    row["error"] = float(np.nan_to_num(np.max(errors), nan=np.inf))
    steps = session.trace(feed)
    row["on_device"] = sum(s["flops"] for s in steps if s["backend"] == "cuda") / sum(s["flops"] for s in steps)
    row["slowest_steps"] = sorted(steps, key=lambda step: -step["duration_ns"])[:20]
    row["notes"] += [failure for segment in session.report()["segments"] for failure in segment["failures"]]

    runs["eager"] = finished(network, args.precision)
    for label, mode in COMPILE_MODES.items():
        try:
            with until(args.start + COMPILED_BY * args.seconds):
                run = finished(torch.compile(network, mode=mode, dynamic=False), args.precision)
                for _ in range(3):
                    run()
            runs[label] = run
        except OutOfTime:
            row["notes"].append(f"torch.compile ({mode}) was not ready in time")
            break
        except Exception as error:
            row["notes"].append(f"torch.compile ({mode}) failed: {str(error).strip()[:200]}")
    return runs


def measure(runs: dict[str, Callable[[], Any]], row: Row) -> None:
    turns: dict[str, list[float]] = {label: [] for label in runs}
    for _ in range(ROUNDS):
        for label, run in runs.items():
            turns[label].append(take_turn(Opened(lambda _, run=run: run()), {}))  # type: ignore[misc]
    times = row["ms"] = {label: 1e3 * statistics.median(each) for label, each in turns.items()}
    row["over_eager"] = times["eager"] / times["ferrule"]
    if compiled := [times[label] for label in COMPILE_MODES if label in times]:
        row["over_compile"] = min(compiled) / times["ferrule"]


def serve(name: str, folder: Path, args: argparse.Namespace, referee: Connection) -> None:
    os.setsid()  # so that torch.compile's own processes can be ended with it
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"), TORCHINDUCTOR_COMPILE_THREADS="2")
    row: Row = {"notes": []}
    try:
        runs = prepare(name, folder, args, row)
        referee.send(row)
        referee.recv()
        measure(runs, row)
    except Exception:
        row["failure"] = traceback.format_exc(limit=-3)
    referee.send(row)


# ---- The whole check ----


def start_tests(log: Path, rehearse: bool) -> subprocess.Popen[bytes]:
    tests = ROOT / "tests" / "python"
    files = [ROOT / "tests" / "gpu" / "test_onnx_cases.py", *sorted(tests.glob("test_gpu_*.py"))]
    subprocess.run(["tar", "-xzf", KIT / "onnx-cases.tar.gz", "-C", log.parent], check=True)
    # The double is slow, so a rehearsal takes a sample.
    chosen = "test_cases[3] or test_gpu_libraries" if rehearse else "not test_backend_conformance or cuda"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *map(str, files)]
    command += [str(tests / "test_backend_conformance.py"), "-k", chosen]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(max(1, min(8, len(os.sched_getaffinity(0)) // 2))), "--dist", "worksteal"]
    environment = os.environ | {"FERRULE_TEST_GPU": "cuda", "FERRULE_REQUIRE_BACKENDS": "1"}
    environment["FERRULE_ONNX_CASES"] = str(log.parent)
    with log.open("wb") as output:
        return subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)


def receive(line: Connection, deadline: float, so_far: Row) -> Row:
    try:
        if line.poll(max(0.0, deadline - time.monotonic())):
            return dict(line.recv())
    except (EOFError, OSError):
        return so_far | {"failure": "its process died"}
    return so_far | {"failure": "it was not ready in time"}


def end_group(leader: int | None) -> None:
    with contextlib.suppress(ProcessLookupError):
        if leader:
            os.killpg(leader, signal.SIGKILL)


def check(args: argparse.Namespace, folder: Path) -> tuple[bool, dict[str, Row]]:
    """Whether the tests passed, and each model's results."""
    ready_by, spawn = args.start + READY_BY * args.seconds, multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        tests = start_tests(folder / "tests.log", args.rehearse)
        stack.callback(end_group, tests.pid)
        lines, processes = {}, {}
        for name in args.names:
            lines[name], theirs = spawn.Pipe()
            process = spawn.Process(target=serve, args=(name, folder / name, args, theirs))
            process.start()
            theirs.close()
            processes[name] = process
            stack.callback(process.kill)
            stack.callback(end_group, process.pid)
        rows = {name: receive(line, ready_by, {"notes": []}) for name, line in lines.items()}
        try:
            tests.wait(max(0.0, ready_by - time.monotonic()))
        except subprocess.TimeoutExpired:
            end_group(tests.pid)
            print("The tests did not finish in time.")
        print((folder / "tests.log").read_text()[-6000:], flush=True)
        for name, row in rows.items():
            if "failure" in row:
                end_group(processes[name].pid)
        for name, row in rows.items():
            if "failure" not in row:
                with contextlib.suppress(BrokenPipeError):
                    lines[name].send("your turn")
                rows[name] = receive(lines[name], args.start + args.seconds, row)
        for process in processes.values():
            process.join(max(0.0, min(5.0, args.start + args.seconds - time.monotonic())))
        return tests.returncode == 0, rows


def print_table(rows: dict[str, Row]) -> None:
    def cell(number: float | None, form: str) -> str:
        return "-" if number is None else form.format(number)

    print("| Model | Ferrule ms | Eager ms | torch.compile ms | With CUDA graphs ms ", end="")
    print("| Over eager | Over the faster compiled | Error | On the device | First answer s |\n" + "|---" * 10 + "|")
    for name, row in rows.items():
        cells = [cell(row.get("ms", {}).get(label), "{:.3f}") for label in ["ferrule", "eager", *COMPILE_MODES]]
        forms = dict.fromkeys(TARGETS, "{:.2f}x") | {
            "error": "{:.1e}",
            "on_device": "{:.1%}",
            "first_seconds": "{:.1f}",
        }
        print(" | ".join([f"| {name}", *cells, *(cell(row.get(key), form) for key, form in forms.items())]) + " |")
    print()
    for key, target in TARGETS.items():
        if ratios := [row[key] for row in rows.values() if key in row]:
            mean = statistics.geometric_mean(ratios)
            print(f"{key.replace('_', ' ')}: {mean:.2f}x, the geometric mean of {len(ratios)}; the target is {target}x")
    for name, row in rows.items():
        for note in [*row["notes"], *([row["failure"]] if "failure" in row else [])]:
            print(f"{name}: {note}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"models of export.py; by default {', '.join(MODELS)}")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--precision", default="f32", choices=TOLERANCES)
    parser.add_argument("--seconds", type=float, default=450, help="the most that it may take")
    parser.add_argument("--json", type=Path, help="write the results, with each model's slowest steps, to this file")
    parser.add_argument("--rehearse", action="store_true", help="with no GPU: the test double, and PyTorch on the CPU")
    args = parser.parse_args()
    args.start, args.names = time.monotonic(), args.names or (["mlp"] if args.rehearse else MODELS)
    if args.rehearse:
        os.environ["FERRULE_CUDA_LIBRARY"] = str(KIT / "cuda_double")
        print("This is a rehearsal, and its times mean nothing.")
    needed = ["onnx", "onnxruntime", "onnxscript", "pytest", "torch", "torchvision", "transformers"]
    if absent := [package for package in needed if not importlib.util.find_spec(package)]:
        sys.exit(f"{sys.executable} lacks {', '.join(absent)}; name another Python in GPU_PYTHON")
    listed = {device["name"]: device for device in ferrule.devices() if device["backend"] == "cuda"}
    if args.device not in listed:
        sys.exit(f"there is no {args.device}: {listed['cuda']['reason'] if 'cuda' in listed else ', '.join(listed)}")
    print(f"{args.device}: {listed[args.device]['description']}; precision {args.precision}", flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        passed, rows = check(args, Path(folder))
    print_table(rows)
    if args.json:
        args.json.write_text(json.dumps({"device": listed[args.device], "tests_passed": passed, "models": rows}))
    failed = [] if passed else ["the tests"]
    for name, row in rows.items():
        if "failure" in row or row["error"] > TOLERANCES[args.precision] or row["on_device"] < 0.95:
            failed.append(name)
    print(f"It took {time.monotonic() - args.start:.0f} s.")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

"""Speed against error for trained models: each precision and budget, beside the peers' own bf16 and int8.

Errors are relative distances from ONNX Runtime's float32 answers, on inputs that no build or quantiser saw.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import trained
from chart import Point, write_scatter
from contest import Contestant, Outputs, contest, feeds_in

BUDGETS = (1e-3, 1e-2, 5e-2)
BASELINES = ("ONNX Runtime f32", "OpenVINO f32")


def peers(folder: Path) -> dict[str, Contestant]:
    import openvino

    found = {
        "ONNX Runtime f32": Contestant("onnxruntime"),
        "ONNX Runtime dynamic": Contestant("onnxruntime", file="onnxruntime-dynamic.onnx"),
        "ONNX Runtime static": Contestant("onnxruntime", file="onnxruntime-static.onnx"),
        "OpenVINO f32": Contestant("openvino", static=True),
        "OpenVINO int8": Contestant("openvino", static=True, file="openvino-int8.xml"),
    }
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        found["OpenVINO bf16"] = Contestant("openvino", {"INFERENCE_PRECISION_HINT": "bf16"}, static=True)
    return {name: peer for name, peer in found.items() if (folder / peer.file).exists()}


def build(folder: Path, bundle: Path, threads: int, precision: str = "f32", max_error: float | None = None) -> float:
    """Returns the seconds from the model's path to the end of the build."""
    import ferrule

    samples, start = feeds_in(folder / "samples"), time.perf_counter()
    session = ferrule.InferenceSession(folder / "model.onnx", threads=threads, precision=precision, cache_dir="")
    session.build(samples, max_error=max_error, progress=False)
    seconds = time.perf_counter() - start
    session.save(bundle)
    return seconds


def unseen_answers(contestant: Contestant, folder: Path) -> Outputs:
    feeds = feeds_in(folder / "unseen")
    opened = contestant.open(folder / contestant.file, len(os.sched_getaffinity(0)), feeds[0])
    return [np.array(opened.run(feed)[0], np.float64) for feed in feeds]


def measure(folder: Path, bundles: Path, args: argparse.Namespace) -> list[Point]:
    ours = {f"Ferrule {name}": Contestant("ferrule", {"precision": name}) for name in ("f32", "f16", "int8")}
    builds = {"Ferrule int8, calibrated": {"precision": "int8"}}
    builds |= {f"Ferrule within {budget:g}": {"max_error": budget} for budget in args.budgets}
    seconds = {}
    for index, (name, settings) in enumerate(builds.items()):
        bundle = bundles / f"{index}.ferrule"
        seconds[name] = build(folder, bundle, args.threads, **settings)  # type: ignore[arg-type]
        ours[name] = Contestant("ferrule", file=str(bundle))
    contestants = ours | peers(folder)
    results = contest(contestants, folder, args.threads, args.rounds)
    expected = unseen_answers(contestants[BASELINES[0]], folder)
    points = []
    for name, result in results.items():
        pairs = zip(unseen_answers(contestants[name], folder), expected, strict=True)
        errors = [float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) for got, wanted in pairs]
        speed_up = min(result.speed_up(results[baseline]) for baseline in BASELINES)
        built = f"{seconds[name]:.0f}" if name in seconds else ""
        cells = f"{result.milliseconds():.3g} | {speed_up:.2f}x | {np.mean(errors):.1e} | {max(errors):.1e} | {built}"
        print(f"| {folder.name} | {name} | {cells} |", flush=True)
        points.append(Point(name, max(errors), speed_up))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="the trained models are kept in its folder `trained`")
    parser.add_argument("names", nargs="*", default=list(trained.MODELS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--budgets", type=float, nargs="*", default=BUDGETS)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    os.environ["FERRULE_CACHE_DIR"] = ""
    folders = [trained.make(args.zoo / "trained", name) for name in args.names]
    print("| Model | Setting | ms | Over the best peer's f32 | Mean error | Worst error | Build, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    panels = {}
    for folder in folders:
        with tempfile.TemporaryDirectory() as bundles:
            panels[folder.name] = measure(folder, Path(bundles), args)
    if args.chart:
        write_scatter(args.chart, panels)


if __name__ == "__main__":
    main()

"""Times detectors and a warp beside ONNX Runtime and OpenVINO. A detector gets another image in each run."""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
from contest import Contestant, Feed, Opened, Outputs, Result, contest, parse_contest

NAMES = ["faster_rcnn", "faster_rcnn_mobile", "mask_rcnn", "ssdlite", "box_head", "warp"]
TOLERANCE = 1e-4
# Rounding may reorder detections with nearly equal scores, or move one across a threshold.
LEAST_MATCHED = 0.95


class Streaming(Contestant):
    """Shifts the image further in each timed run, so that the numbers of boxes differ as they do in service."""

    def open(self, model: Path, threads: int, feed: Feed) -> Opened:
        whole, runs = super().open(model, threads, feed), itertools.count()

        def run(request: Feed) -> Outputs:
            if request is not feed or "image" not in feed:
                return whole.run(request)
            turn = next(runs)
            return whole.run({"image": np.roll(feed["image"], (37 * turn, 91 * turn), (1, 2))})

        return Opened(run, whole.settle)


def matched_share(ours: Result, theirs: Result) -> float:
    """Of ONNX Runtime's detections in the other image, the share that Ferrule has too, with every output alike."""
    got, expected = (result.answers[len(result.answers) // 2 :] for result in (ours, theirs))
    if not len(got[0]) or not len(expected[0]):
        return float(len(got[0]) == len(expected[0]))
    matched = 0
    for wanted in zip(*expected, strict=True):
        nearest = np.argmin(
            sum(np.abs(a - b).reshape(len(a), -1).max(1) for a, b in zip(got[:3], wanted, strict=False))
        )
        matched += all(np.allclose(a[nearest], b, rtol=1e-3, atol=1e-2) for a, b in zip(got, wanted, strict=True))
    return matched / max(len(got[0]), len(expected[0]))


def measure(folder: Path, threads: int, rounds: int) -> None:
    contestants: dict[str, Contestant] = {name: Streaming(name) for name in ("ferrule", "onnxruntime", "openvino")}
    ours, ort, openvino = contest(contestants, folder, threads, rounds).values()
    if "image" not in np.load(folder / "inputs.npz"):
        if (error := ours.error(ort)) > TOLERANCE:
            sys.exit(f"{folder.name}: the answer is off by {error:.0e}")
    elif (share := matched_share(ours, ort)) < LEAST_MATCHED:
        sys.exit(f"{folder.name}: only {share:.0%} of the detections are ONNX Runtime's")
    cells = [folder.name, f"{ours.milliseconds():.4g}", *(f"{ours.speed_up(peer):.2f}x" for peer in (ort, openvino))]
    print(f"| {' | '.join(cells)} | {ours.peak_mib:.0f} ({ort.peak_mib:.0f}) |", flush=True)


def export(folder: Path) -> None:
    import detectors

    detectors.export(folder, detectors.MODELS[folder.name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(names=NAMES)
    args = parse_contest(parser)
    print("| Model | Ferrule ms | Over ONNX Runtime | Over OpenVINO | Peak MiB (ONNX Runtime) |\n|---|--:|--:|--:|--:|")
    for name in args.names:
        folder = args.zoo / "detection" / name
        if not (folder / "inputs.npz").exists():
            export(folder)
        measure(folder, args.threads, args.rounds)


if __name__ == "__main__":
    main()

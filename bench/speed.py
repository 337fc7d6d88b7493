"""Times Ferrule beside ONNX Runtime and OpenVINO in float32, and checks its answers against ONNX Runtime's."""

import argparse
import os
import statistics
import sys
from pathlib import Path

from chart import write_chart
from contest import Contestant, contest

TOLERANCES = {"f32": 1e-4, "f16": 2e-3}
OPENVINO_ISAS = {"avx2": "AVX2", "avx512": "AVX512_CORE"}
COLUMNS = [
    "Model",
    "Ferrule ms",
    "ONNX Runtime ms",
    "OpenVINO ms",
    "Over ONNX Runtime",
    "Over OpenVINO",
    "First answer ms (ONNX Runtime)",
    "Peak MiB (ONNX Runtime)",
]


def contestants(isa: str | None, precision: str = "f32") -> dict[str, Contestant]:
    capped = {"ONEDNN_MAX_CPU_ISA": OPENVINO_ISAS[isa]} if isa else {}
    options: dict[str, object] = {"backends": ["cpu"], "precision": precision}
    return {
        "ferrule": Contestant("ferrule", options | ({"cpu_isa": isa} if isa else {})),
        "onnxruntime": Contestant("onnxruntime"),
        "openvino": Contestant("openvino", environment=capped),
        "openvino-static": Contestant("openvino", environment=capped, static=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="a folder that export.py filled")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--isa", choices=OPENVINO_ISAS, help="hold Ferrule and OpenVINO (not ONNX Runtime) to this")
    parser.add_argument("--precision", choices=TOLERANCES, default="f32", help="Ferrule's; the peers keep float32")
    parser.add_argument("--chart", type=Path, help="write the speed-ups as an SVG file")
    parser.add_argument("--leave-out", action="append", default=[], metavar="NAME", help="a model not in the means")
    args = parser.parse_args()

    print(f"| {' | '.join(COLUMNS)} |\n|---|{'--:|' * (len(COLUMNS) - 1)}")
    speed_ups: dict[str, tuple[float, float]] = {}
    counted = []
    for name in args.names or sorted(path.parent.name for path in args.zoo.glob("*/inputs.npz")):
        results = contest(contestants(args.isa, args.precision), args.zoo / name, args.threads, args.rounds)
        ours, ort = results["ferrule"], results["onnxruntime"]
        if (error := ours.error(ort)) > TOLERANCES[args.precision]:
            sys.exit(f"{name}: the answer is off by {error:.0e}")
        openvino = min(results["openvino"], results["openvino-static"], key=ours.speed_up)
        speed_ups[name] = ours.speed_up(ort), ours.speed_up(openvino)
        if name not in args.leave_out and ort.milliseconds() >= 1:  # anything quicker times Python's call
            counted.append(speed_ups[name])
        cells = [name, *(f"{each.milliseconds():.3g}" for each in (ours, ort, openvino))]
        cells += [f"{ratio:.2f}x" for ratio in speed_ups[name]]
        cells += [f"{1e3 * ours.first_seconds:.0f} ({1e3 * ort.first_seconds:.0f})"]
        cells += [f"{ours.peak_mib:.0f} ({ort.peak_mib:.0f})"]
        print(f"| {' | '.join(cells)} |", flush=True)
    if counted:
        means = [statistics.geometric_mean(column) for column in (*zip(*counted, strict=True), map(min, counted))]
        print("\nGeometric mean: {:.2f}x ONNX Runtime, {:.2f}x OpenVINO, {:.2f}x the faster of them".format(*means))
    if args.chart:
        write_chart(args.chart, f"Speed-up on {args.threads} thread{'s' * (args.threads > 1)}", speed_ups)


if __name__ == "__main__":
    main()

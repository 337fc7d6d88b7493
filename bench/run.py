"""Exports the models that are missing, then runs one benchmark or several. This is what `make bench` calls."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
# Each script's name, and whether it takes the folder of models.
BENCHMARKS = {
    "speed": True,
    "padding": True,
    "detection": True,
    "generate": False,
    "quantised": True,
    "precision": True,
    "tabular": False,
    "shapes": True,
    "startup": True,
    "vendors": True,
    "plugin": True,
    "torch_compile": True,
    "operators": False,
    "growth": False,
    "partition_overhead": False,
    "threads": True,
    "load": True,
    "soak": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", default="all", choices=[*BENCHMARKS, "all"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the benchmark")
    args = parser.parse_args()
    zoo = os.environ.get("FERRULE_ZOO", HERE.parent / "build" / "zoo")
    chosen = list(BENCHMARKS) if args.benchmark == "all" else [args.benchmark]
    if any(BENCHMARKS[name] for name in chosen):
        subprocess.run([sys.executable, HERE / "export.py", zoo], check=True)
    failed = []
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        folder = [zoo] if BENCHMARKS[name] else []
        if subprocess.run([sys.executable, HERE / f"{name}.py", *folder, *args.arguments], check=False).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

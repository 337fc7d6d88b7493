"""Times torch.compile's backends beside eager PyTorch in float32, and checks their answers against its.

Inductor and Ferrule each run as they come, when they see every change to a weight, and with freezing.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contest import Contestant, Feed, Opened, Outputs, contest
from export import make_classifier, make_text_encoder

TOLERANCE = 1e-4
MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "resnet50": partial(make_classifier, "resnet50"),
    "minilm_1x16": partial(make_text_encoder, 384, 6),
    "minilm_8x128": partial(make_text_encoder, 384, 6),
}
WHOLE = {"require_full": True, "compile_mode": "strict"}
# The arguments of torch.compile.
COMPILERS: dict[str, dict[str, Any]] = {
    "Eager": {"disable": True},
    "Inductor": {},
    "Inductor, freezing": {},
    "Ferrule": {"backend": "ferrule", "options": WHOLE},
    "Ferrule, freezing": {"backend": "ferrule", "options": WHOLE | {"freezing": True}},
}
# Each column holds one of Ferrule's modes against a rival that makes the same promise.
SPEED_UPS = {
    "Over Eager": ("Ferrule", "Eager"),
    "Over Inductor": ("Ferrule", "Inductor"),
    "Over Inductor, both freezing": ("Ferrule, freezing", "Inductor, freezing"),
}


class Compiled(Contestant):
    def open(self, model: Path, threads: int, feed: Feed) -> Opened:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        compiled = torch.compile(MODELS[model.parent.name]().eval(), **self.options)

        def run(feed: Feed) -> Outputs:
            with torch.inference_mode():
                return [compiled(*map(torch.from_numpy, feed.values())).numpy()]

        return Opened(run)


def contestants(cache: Path) -> dict[str, Contestant]:
    return {
        name: Compiled(
            "torch",
            arguments,
            {
                "TORCHINDUCTOR_FREEZING": str(int(name == "Inductor, freezing")),
                "TORCHINDUCTOR_CACHE_DIR": str(cache / str(index)),
                "TORCHINDUCTOR_COMPILE_THREADS": "1",  # so that no helper process outlives a contestant
            },
            static=True,
        )
        for index, (name, arguments) in enumerate(COMPILERS.items())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path, help="a folder that export.py filled, for its inputs")
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    columns = ["Model", *(f"{name} ms" for name in COMPILERS), *SPEED_UPS]
    columns += ["Error", "First answer s (Inductor)"]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for name in args.names:
        with tempfile.TemporaryDirectory() as cache:
            results = contest(contestants(Path(cache)), args.zoo / name, args.threads, args.rounds)
        errors = {compiler: result.error(results["Eager"]) for compiler, result in results.items()}
        for compiler, error in errors.items():
            if error > TOLERANCE:
                sys.exit(f"{name}: {compiler}'s answer is off by {error:.0e}")
        ours = results["Ferrule"]
        cells = [name, *(f"{result.milliseconds():.3g}" for result in results.values())]
        cells += [f"{results[mode].speed_up(results[rival]):.2f}x" for mode, rival in SPEED_UPS.values()]
        cells += [f"{errors['Ferrule']:.0e}", f"{ours.first_seconds:.0f} ({results['Inductor'].first_seconds:.0f})"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

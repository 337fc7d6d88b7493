"""Reads a folder of handwritten digits on a Ray cluster, with workers that share one bundle. See docs/ray.md.

python examples/ray_data.py digits.ferrule IMAGES --workers 2
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import ferrule

Batch = dict[str, NDArray[Any]]
CPUS_FOR_A_WORKER = 1
BATCH = 64


class Classifier:
    def __init__(self, session: ferrule.InferenceSession) -> None:
        self.session = session  # it came as a path and options, and was opened again in this process

    def __call__(self, batch: Batch) -> Batch:
        images = batch["image"][:, None].astype(np.float32) / 255
        (probabilities,) = self.session.run(None, {"image": images})
        return {"path": batch["path"], "digit": probabilities.argmax(1), "probability": probabilities.max(1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="at a path that every node can read")
    parser.add_argument("images", type=Path, help="a folder, likewise")
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()

    # Ray counts CPUs but does not fence them off, so a session has to be told its share.
    session = ferrule.InferenceSession(args.bundle, threads=CPUS_FOR_A_WORKER)
    ray.init(address="auto")
    images = ray.data.read_images(str(args.images.absolute()), size=(8, 8), mode="L", include_paths=True)
    results = images.map_batches(
        Classifier,
        fn_constructor_args=[session],
        batch_size=BATCH,
        num_cpus=CPUS_FOR_A_WORKER,
        compute=ray.data.ActorPoolStrategy(size=args.workers),
    )
    for row in results.iter_rows():
        print(f"{row['path']}\t{row['digit']}\t{row['probability']:.6f}")


if __name__ == "__main__":
    main()

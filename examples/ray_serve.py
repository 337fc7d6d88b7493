"""Serves the reader of handwritten digits on a Ray cluster, with replicas that share one bundle. See docs/ray.md.

python examples/ray_serve.py digits.ferrule --replicas 2
curl --data-binary @examples/digits/seven.png http://127.0.0.1:8000/
"""

import argparse
import asyncio
import io
from pathlib import Path
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from PIL import Image
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import ferrule

CPUS_FOR_A_REPLICA = 1
BATCH = 64


class Classifier:
    def __init__(self, session: ferrule.InferenceSession) -> None:
        self.session = session  # it came as a path and options, and was opened again in this process

    @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0.002)  # type: ignore[untyped-decorator]
    async def classify(self, images: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Called with one image at a time. `submit` leaves the event loop free to gather the next batch."""
        (probabilities,) = await asyncio.wrap_future(self.session.submit(None, {"image": np.stack(images)}))
        return list(probabilities)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            image = Image.open(io.BytesIO(await request.body()), formats=["PNG", "JPEG"]).convert("L").resize((8, 8))
        except (OSError, Image.DecompressionBombError):
            return JSONResponse({"error": "the body must be a PNG or JPEG image of a digit"}, status_code=400)
        probabilities = await self.classify(np.asarray(image, np.float32)[None] / 255)
        return JSONResponse({"digit": int(probabilities.argmax()), "probability": float(probabilities.max())})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="at a path that every node can read")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()

    # Ray counts CPUs but does not fence them off, so a session has to be told its share.
    session = ferrule.InferenceSession(args.bundle, threads=CPUS_FOR_A_REPLICA)
    ray.init(address="auto")
    serve.start(http_options={"host": "127.0.0.1", "port": args.port})
    deployment = serve.deployment(
        Classifier,
        num_replicas=args.replicas,
        max_ongoing_requests=2 * BATCH,
        ray_actor_options={"num_cpus": CPUS_FOR_A_REPLICA},
    )
    serve.run(deployment.bind(session))
    print(f"serving on http://127.0.0.1:{args.port}/ until the cluster stops")


if __name__ == "__main__":
    main()

"""The Ray examples, and workers that share a bundle, on a cluster that talks to nothing but the loopback address."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import manual
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from support import ROOT, assert_close, make_model, missing, node, random, run_cli, run_onnxruntime

import ferrule

MODEL = ROOT / "examples" / "digits" / "digits.onnx"


def tolerate_a_busy_machine(patch, folder):
    """Serve kills a proxy that takes 15 s to start, which it can when a build runs beside these tests."""
    patch.setenv("RAY_worker_niceness", "0")  # at Ray's 15, a worker gets a thirtieth of a compiler's share of a core
    # Ray is installed without bytecode. Let its first process compile it for the others.
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    patch.setenv("PYTHONPYCACHEPREFIX", str(Path(folder, "bytecode")))
    patch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    patch.setenv("RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S", "60")


@pytest.fixture(scope="module")
def ray():
    # Serve's replicas listen on every interface, and no setting stops that.
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        missing("Ray is started only where there is no network: use scripts/loopback-only.sh, as the Makefile does")
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as folder:
        # Without this file Ray asks three clouds' metadata services where it is, even with usage reporting off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        patch.setenv("HOME", folder)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # On any system, this makes Ray use the loopback address rather than find the one that faces the internet.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("no_proxy", "*")
        tolerate_a_busy_machine(patch, folder)
        import ray

        cluster = ray.init(
            address="local",
            num_cpus=3,
            num_gpus=0,
            resources={"TPU": 0},  # whose details would come from a metadata service too
            include_dashboard=False,
            object_store_memory=200 << 20,
            _temp_dir=folder,
        )
        try:
            assert cluster.address_info["gcs_address"].startswith("127.0.0.1:")
            patch.setenv("RAY_ADDRESS", cluster.address_info["gcs_address"])
            yield ray
        finally:
            ray.shutdown()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundle") / "digits.ferrule"
    run_cli("build", MODEL, "--range", "image=1x1x8x8:64x1x8x8:64x1x8x8", "-o", path)
    return path


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Each file, and the probabilities that ONNX Runtime gives for it."""
    folder, pixels = tmp_path_factory.mktemp("images"), np.round(load_digits().images[:150] / 16 * 255).astype(np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{index}.png")
    (expected,) = run_onnxruntime(MODEL, {"image": pixels[:, None].astype(np.float32) / 255})
    return {folder / f"{index}.png": row for index, row in enumerate(expected)}


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_workers_compile_nothing_and_map_one_copy_of_the_weights(ray, tmp_path):
    weights, x = random(1536, 1024), random(4, 1536)
    builder = ferrule.InferenceSession(make_model([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": weights}))
    builder.build({"x": x})
    builder.save(tmp_path / "model.ferrule")
    session = ferrule.InferenceSession(tmp_path / "model.ferrule", threads=1, cache_dir=tmp_path / "cache")

    @ray.remote(num_cpus=1)
    class Worker:
        def __init__(self, session):
            self.session = session

        def run(self, x):
            self.session.run(None, {"x": x})
            self.session.wait()
            (y,) = self.session.run(None, {"x": x})
            maps = Path("/proc/self/maps").read_text().splitlines()
            return y, self.session.stats(), os.getpid(), {line.split()[4] for line in maps if ".weights" in line}

    workers = [Worker.remote(session) for _ in range(2)]
    answers, stats, processes, inodes = zip(*(ray.get(worker.run.remote(x)) for worker in workers), strict=True)
    assert_close(list(answers), [x.astype(np.float64) @ weights] * 2)
    assert [(each["compiles"], each["stand_in_runs"]) for each in stats] == [(0, 0)] * 2
    assert len(set(processes)) == 2
    assert inodes[0] == inodes[1] != set()


def test_batch_inference(ray, bundle, images):
    output = run_example("ray_data.py", bundle, next(iter(images)).parent, "--workers", 2)
    rows = [line.split("\t") for line in output.splitlines() if line.count("\t") == 2]
    assert sorted(Path(path) for path, _, _ in rows) == sorted(images)
    for path, digit, probability in rows:
        expected = images[Path(path)]
        assert (int(digit), float(probability)) == (expected.argmax(), pytest.approx(expected.max(), abs=1e-5))


def test_service(ray, bundle, images):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    run_example("ray_serve.py", bundle, "--replicas", 2, "--port", port)

    def post(body):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/", body, timeout=120) as response:
            return json.load(response)

    with pytest.raises(urllib.error.HTTPError, match="400"):
        post(b"not an image")
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(post, map(Path.read_bytes, images)))
    assert answers == [
        {"digit": expected.argmax(), "probability": pytest.approx(expected.max(), abs=1e-5)}
        for expected in images.values()
    ]


@pytest.mark.parametrize("page", manual.pages_needing("ray"), ids=lambda page: page.name)
def test_the_manuals_examples(ray, page, tmp_path):
    manual.run_page(page, tmp_path, "ray")

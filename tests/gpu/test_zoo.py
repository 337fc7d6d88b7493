"""Whole models from the benchmarks against ONNX Runtime."""

import os
from pathlib import Path

import numpy as np
import pytest
from gpu_support import GPU, open_on_gpu
from support import ROOT, assert_close, run_onnxruntime

ZOO = Path(os.environ.get("FERRULE_ZOO", ROOT / "build" / "zoo"))
# The most launches and library calls that each may take on opencl.
MOST_STEPS = {
    "mlp": 3,
    "mobilenet_v3": 81,
    "resnet50": 56,
    "minilm_1x16": 70,
    "vit_small": 136,
    "distilgpt2_decode": 69,
}


@pytest.mark.parametrize("name", MOST_STEPS)
def test_model(name):
    if not (ZOO / name / "inputs.npz").exists():
        from export import export

        export(ZOO, name)
    model = ZOO / name / "model.onnx"
    session = open_on_gpu(model, backends=[GPU, "cpu"], require_full=False)
    for request in ("other.npz", "inputs.npz"):
        feed = dict(np.load(ZOO / name / request))
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 1e-4)
    assert session.stats()["stand_in_runs"] == 0
    segments = session.report()["segments"]
    assert sum(each["flops"] for each in segments if each["backend"] == GPU) >= 0.95 * sum(
        each["flops"] for each in segments
    )
    assert GPU != "opencl" or len(session.trace(feed)) <= MOST_STEPS[name]

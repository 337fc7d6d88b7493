"""Whole models from the benchmarks against ONNX Runtime, and the large products that go to CLBlast."""

import os
from pathlib import Path

import numpy as np
import pytest
from cpu_support import ints
from gpu_support import GPU, check, open_on_gpu
from support import ROOT, assert_close, node, random, run_onnxruntime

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


@pytest.mark.parametrize("clblast", ["", "off"])
def test_products_that_clblast_can_take(clblast):
    """The left operand is part of a wider matrix, and the right is transposed, for one matrix or each of a batch."""
    if GPU != "opencl":
        pytest.skip("only opencl uses CLBlast")
    nodes = [
        node("Slice", "a start end axis", "left"),
        node("Transpose", "b", "right", perm=[0, 2, 1]),
        node("MatMul", "left right", "y"),
    ]
    feeds = [{"a": random(a, 37, 140), "b": random(b, 133, 130)} for a, b in [(3, 3), (3, 1), (1, 3)]]
    weights = {"start": ints(3), "end": ints(133), "axis": ints(2)}
    session = check(nodes, feeds, weights, **{"opencl.clblast": clblast})
    for feed in feeds:
        assert [step["kind"] for step in session.trace(feed)] == ["product" if clblast else "library product"]

"""Has the C test of failed allocations go through random graphs, which reach most of `cpu`'s converters.

FERRULE_FAILING_GRAPHS=FIRST:END picks the seeds.
"""

import os
import subprocess

import onnx
import pytest
from random_graphs import random_graph
from support import BUILD

SEEDS = range(*map(int, os.environ.get("FERRULE_FAILING_GRAPHS", "0:4").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_each_allocation_may_fail(seed, tmp_path):
    graph = random_graph(seed, quantises=False)
    model = graph.model()
    for port in model.graph.input:  # the C test can make up only floats, and only of a declared shape
        array = graph.feed[port.name]
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(port.type.tensor_type.elem_type, array.shape))
        if array.dtype.kind != "f":
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, port.name))
    onnx.save(model, tmp_path / "model.onnx")
    environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=1", "FERRULE_CACHE_DIR": ""}
    result = subprocess.run(
        [BUILD / "test_failures", tmp_path / "model.onnx"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr

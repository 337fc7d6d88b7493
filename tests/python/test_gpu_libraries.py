"""What `cuda` hands to cuBLASLt and cuDNN, against ONNX Runtime: on the test double, or on a GPU in gpu-check."""

import numpy as np
import pytest
from cuda_double import double_or_gpu
from support import assert_close, make_model, node, open_session, random, run_onnxruntime

TOLERANCES = {"f32": 1e-5, "tf32": 2e-3, "f16": 2e-3, "bf16": 1.5e-2}


@pytest.fixture
def check(monkeypatch):
    def run(nodes, feed, weights, precision="f32"):
        model = make_model(nodes, feed, "y", weights)
        session = open_session(model, device="cuda", require_full=True, precision=precision)
        for scale in range(1, 5):  # the last runs replay a graph
            scaled = {name: array * scale for name, array in feed.items()}
            assert_close(session.run(None, scaled), run_onnxruntime(model, scaled), TOLERANCES[precision])
        if double:
            assert double.calls("cublasLtMatmul") + double.calls("cudnnSetStream") > 0

    with double_or_gpu(monkeypatch) as double:
        yield run


def with_epilogue(first, epilogue, bias_shape, shape, feed, weights):
    nodes = [first]
    if "bias" in epilogue:
        weights["bias"] = random(*bias_shape, seed=3)
        nodes.append(node("Add", [nodes[-1].output[0], "bias"], "biased"))
    if "residual" in epilogue:
        feed["skip"] = random(*shape, seed=4)
        nodes.append(node("Add", [nodes[-1].output[0], "skip"], "joined"))
    nodes.append(node("Relu" if "relu" in epilogue else "Identity", nodes[-1].output, "y"))
    return nodes, feed, weights


EPILOGUES = ["", "bias", "relu", "residual", "bias relu", "bias residual", "residual relu", "bias residual relu"]


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues_of_a_product(check, epilogue):
    first = node("MatMul", "a b", "c")
    check(*with_epilogue(first, epilogue, [70], [33, 70], {"a": random(33, 45)}, {"b": random(45, 70)}))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_epilogues_of_a_convolution(check, epilogue, size):
    first = node("Conv", "x w", "c", pads=[size // 2] * 4)
    feed, weights = {"x": random(2, 16, 5, 6)}, {"w": random(24, 16, size, size)}
    check(*with_epilogue(first, epilogue, [24, 1, 1], [2, 24, 5, 6], feed, weights))


@pytest.mark.parametrize("flip_a", [0, 1])
@pytest.mark.parametrize("flip_b", [0, 1])
def test_transposed_operands(check, flip_a, flip_b):
    a, b = random(*[(33, 45), (45, 33)][flip_a]), random(*[(45, 70), (70, 45)][flip_b])
    check([node("Gemm", "a b c", "y", transA=flip_a, transB=flip_b, alpha=0.5)], {"a": a, "b": b}, {"c": random(70)})


@pytest.mark.parametrize(("a", "b"), [((3, 33, 45), (3, 45, 35)), ((33, 45), (3, 45, 35)), ((2, 2, 33, 45), (45, 35))])
def test_batches_whose_matrices_are_not_aligned(check, a, b):
    check([node("MatMul", "a b", "y")], {"a": random(*a), "b": random(*b)}, {})


def test_operands_that_are_parts_of_larger_matrices(check):
    nodes = [node("Slice", "x starts ends", "a"), node("MatMul", "a b", "y")]
    check(nodes, {"x": random(40, 50)}, {"b": random(45, 70), "starts": np.array([2, 3]), "ends": np.array([35, 48])})


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((2, 16, 30), (24, 16, 5), {"strides": [2], "pads": [2, 2]}),
        ((1, 16, 11, 9), (24, 16, 3, 2), {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 0]}),
        ((2, 32, 7, 6), (48, 16, 3, 3), {"group": 2}),
        ((1, 16, 4, 5, 6), (24, 16, 2, 3, 1), {"strides": [1, 2, 3], "pads": [1, 0, 2, 1, 0, 2]}),
    ],
)
def test_kinds_of_convolution(check, x, w, attributes):
    check([node("Conv", "x w b", "y", **attributes)], {"x": random(*x)}, {"w": random(*w), "b": random(w[0])})


@pytest.mark.parametrize("precision", TOLERANCES)
def test_precisions(check, precision):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("MatMul", "c m", "y")]
    check(nodes, {"x": random(1, 32, 4, 32)}, {"w": random(32, 32, 3, 3), "m": random(32, 64)}, precision)

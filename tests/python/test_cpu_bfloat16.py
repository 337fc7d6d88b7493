"""bfloat16 models on `cpu`, against float64 NumPy and ml_dtypes' rounding."""

import numpy as np
import pytest
from cpu_support import run_cpu
from ml_dtypes import bfloat16
from onnx import TensorProto
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

ROUNDING = 2.0**-9  # of one result; nothing before it is rounded

pytestmark = pytest.mark.parametrize("isa", CPU_ISAS)


def test_casts_round_to_the_nearest_even(isa):
    """Every bfloat16 number, and the float32 numbers round the tie above it."""
    codes = np.arange(1 << 16, dtype=np.uint32)
    x = (codes[:, None] << 16 | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001])).ravel()[:-3].view(np.float32)
    nodes = [node("Cast", "x", "narrow", to=TensorProto.BFLOAT16), node("Cast", "narrow", "wide", to=TensorProto.FLOAT)]
    (narrow, wide), kinds = run_cpu(make_model(nodes, {"x": x}, "narrow wide"), {"x": x}, isa)
    assert set(kinds) == {"elementwise"}
    with np.errstate(invalid="ignore"):
        expected = x.astype(bfloat16).astype(np.float32)
    np.testing.assert_array_equal(narrow.astype(np.float32), expected)
    np.testing.assert_array_equal(wide, expected)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_a_dense_layer_is_fused_and_keeps_its_weights_in_16_bits(isa, rows):
    x, w, b = (random(*shape, dtype=bfloat16) for shape in ((rows, 300), (300, 267), (267,)))
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "s"), node("Relu", "s", "y")]
    model = make_model(nodes, {"x": x}, "y", {"w": w, "b": b})
    (y,), kinds = run_cpu(model, {"x": x}, isa)
    assert y.dtype == bfloat16
    assert [kind for kind in kinds if kind != "elementwise"] == ["dense"]
    assert_close(y, np.maximum(x.astype(np.float64) @ w.astype(np.float64) + b.astype(np.float64), 0), ROUNDING)
    session = open_session(model, cpu_isa=isa)
    session.run(None, {"x": x})
    assert session.stats()["prepared_bytes"] < (2.3 if isa == "portable" else 1.2) * w.nbytes


@pytest.mark.parametrize("cached", [False, True])
def test_attention_is_one_step(isa, cached):
    feed = {name: random(1, 2, 20, 16, seed=i, dtype=bfloat16) for i, name in enumerate(["q", "k", "v", "pk", "pv"])}
    names = ["q", "k", "v", "", "pk", "pv"] if cached else ["q", "k", "v"]
    outputs = ["y", "keys", "values"] if cached else ["y"]
    feed = {name: feed[name] for name in names if name}
    wide = {name: array.astype(np.float32) for name, array in feed.items()}
    nodes = [node("Attention", names, outputs, is_causal=1)]
    got, kinds = run_cpu(make_model(nodes, feed, outputs, opset=23), feed, isa)
    assert [kind for kind in kinds if kind != "elementwise"] == ["attention"]
    assert_close(got, run_onnxruntime(make_model(nodes, wide, outputs, opset=23), wide), ROUNDING)

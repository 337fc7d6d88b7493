"""Quantised embedding tables on `cpu`, and tables that are tied to the output layer."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from cpu_support import ints, run_cpu
from lowbit_layers import Layer, packed
from single_op import MICROSOFT, integers, scales
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

import ferrule


def quantised_gather(inputs, **attributes):
    return node("GatherBlockQuantized", inputs, "y", domain=MICROSOFT, **attributes)


def prepared_bytes(model, feed):
    session = open_session(model)
    session.run(None, feed)
    return session.stats()["prepared_bytes"]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.uint8, 2), (np.uint8, 4), (np.uint8, 8), (ml_dtypes.uint4, 4), (ml_dtypes.int4, 4)]
)
def test_quantised_table(dtype, bits, has_zeros):
    limits, per_element = ml_dtypes.iinfo(dtype), 8 // bits if dtype == np.uint8 else 1
    table, zeros = (
        integers(np.int32, 30, -(-width // per_element), low=limits.min, high=limits.max).astype(dtype)
        for width in (72, 5)
    )
    weights = {"table": table, "scales": scales(30, 5)} | ({"zeros": zeros} if has_zeros else {})
    nodes = [quantised_gather(["table", "rows", "scales", "zeros" * has_zeros], bits=bits, block_size=16)]
    for feed in ({"rows": ints([0, 29, -30], [7, 30, -31])}, {"rows": np.array(-1, np.int32)}):
        model = make_model(nodes, feed, "y", weights)
        got, kinds = run_cpu(model, feed)
        assert kinds == ["low-bit gather"]
        np.testing.assert_array_equal(got, run_onnxruntime(model, feed))


def test_a_large_quantised_table_is_read_by_rows(tmp_path):
    levels, factors = integers(np.uint8, 8200, 8, 128, high=15), scales(8200, 8)
    weights = {"blocks": packed(levels, 4), "scales": factors, "shape": ints(8200, 512)}
    nodes, feed = (
        [node("Reshape", "blocks shape", "table"), quantised_gather("table rows scales")],
        {"rows": ints(5, -1)},
    )
    onnx.save(make_model(nodes, feed, "y", weights), tmp_path / "model.onnx", save_as_external_data=True)
    session = open_session(tmp_path / "model.onnx")
    expected = (levels[[5, -1]] - np.float32(8)) * factors[[5, -1], :, None]
    np.testing.assert_array_equal(session.run(None, feed)[0], expected.reshape(2, -1))
    assert session.stats()["prepared_bytes"] == factors.nbytes


def tied_model(head, dtype=np.float32, table_scales="logits_scales"):
    """The table is a reshape of the head's weights, as onnxruntime-genai's builder writes it."""
    weights = head.weights | {"shape": ints(len(head.levels), -1), "logits_scales": head.scales.astype(dtype)}
    weights["other_scales"] = 2 * head.scales
    inputs = ["table", "rows", table_scales, "logits_zeros" * (head.zeros is not None)]
    nodes = [
        node("Reshape", "logits_b shape", "table"),
        quantised_gather(inputs, bits=head.bits, block_size=head.block),
        head.node,
    ]
    feed = {"rows": ints(0, 33, -1, 1100), "a": random(1, head.depth, dtype=dtype)}
    return make_model(nodes, feed, "y logits", weights), feed


@pytest.mark.parametrize(("bits", "level", "zeros"), [(4, 4, False), (4, 0, True), (8, 4, True)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tied_quantised_table_is_held_once(bits, level, zeros, dtype):
    head = Layer("logits", 96, 1100, bits, level=level, zeros=zeros, scales=dtype)
    model, feed = tied_model(head, dtype)
    for isa in CPU_ISAS:
        (rows, _), kinds = run_cpu(model, feed, isa)
        assert "tied low-bit gather" in kinds
        np.testing.assert_array_equal(rows[:3], head.matrix[[0, 33, -1]].astype(np.float32).astype(dtype))
        assert not rows[3].any()
    assert prepared_bytes(model, feed) == prepared_bytes(head.model(random(1, 96)), {"a": random(1, 96)})


def test_a_table_with_scales_of_its_own_is_not_tied():
    head = Layer("logits", 96, 1100)
    (rows, _), kinds = run_cpu(*tied_model(head, table_scales="other_scales"))
    assert "low-bit gather" in kinds
    assert_close(rows[:3], 2 * head.matrix[[0, 33, -1]])


TIED_FORMS = {
    "transposed table": [node("Transpose", "w", "table"), node("MatMul", "a w", "logits")],
    "transposed head": [node("Transpose", "table", "w"), node("MatMul", "a w", "logits")],
    "gemm": [node("Gemm", "a table", "logits", transB=1)],
}


@pytest.mark.parametrize("form", TIED_FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_tied_float_table_is_held_once(form, dtype):
    table, feed = random(1013, 48, dtype=dtype), {"rows": ints([0, 70], [-1, 1012]), "a": random(2, 48, dtype=dtype)}
    tolerance = {np.float32: 1e-5, np.float16: 1e-3, ml_dtypes.bfloat16: 2e-3}[dtype]
    weights = {"w": table.T.copy()} if form == "transposed table" else {"table": table}
    model = make_model([*TIED_FORMS[form], node("Gather", "table rows", "y")], feed, "y logits", weights)
    for isa in CPU_ISAS:
        (rows, logits), kinds = run_cpu(model, feed, isa)
        assert "tied gather" in kinds
        np.testing.assert_array_equal(rows, table[feed["rows"]])
        assert_close(logits, feed["a"].astype(np.float64) @ table.T.astype(np.float64), tolerance)
    assert prepared_bytes(model, feed) < 1.1 * table.astype(np.float32 if len(CPU_ISAS) == 1 else dtype).nbytes
    with pytest.raises(ferrule.Error, match="1013"):
        open_session(model).run(None, feed | {"rows": ints([0, 1], [1013, 2])})


def test_a_square_table_is_not_taken_for_its_transpose():
    table, feed = random(80, 80), {"rows": ints(3, 5), "a": random(2, 80)}
    nodes = [node("Gather", "table rows", "y"), node("MatMul", "a table", "logits")]
    (rows, _), _ = run_cpu(make_model(nodes, feed, "y logits", {"table": table}), feed)
    np.testing.assert_array_equal(rows, table[[3, 5]])


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_table_of_bfloat16_numbers_is_held_in_half_the_bytes(is_exact, tmp_path):
    """It is inside the model's file, which may be overwritten, so it cannot be read as rows are needed."""
    table = random(4099, 257).astype(ml_dtypes.bfloat16).astype(np.float32)
    table[1, :4] = np.nan, -np.inf, -0.0, 2.0**-130
    table[-1, -1] = 1 if is_exact else 1 + 2**-23
    feed = {"rows": ints([1, 0], [-1, 2000])}
    onnx.save(make_model([node("Gather", "table rows", "y")], feed, "y", {"table": table}), tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    assert session.run(None, feed)[0].tobytes() == table[feed["rows"]].tobytes()
    assert round(table.nbytes / session.stats()["prepared_bytes"], 2) == 1 + is_exact
    (tmp_path / "model.onnx").write_bytes(b"gone")
    np.testing.assert_array_equal(session.run(None, {"rows": ints([7, 8], [9, 10])})[0].reshape(4, -1), table[7:11])
    with pytest.raises(ferrule.Error, match="4099"):
        session.run(None, {"rows": ints([0, 1], [4099, 2])})

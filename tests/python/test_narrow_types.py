"""The 6-bit floats wherever a tensor can go, and casts to the integers that are narrower than a byte."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import make_model, node, open_session, random, run_cli, run_ferrule
from test_operators import evaluate
from test_opset_29 import by_onnx

import ferrule

six_bits = pytest.mark.parametrize("dtype", [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn])


def number_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def codes(count, dtype):
    return (np.arange(count) * 7 % 64).astype(np.uint8).view(dtype)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@six_bits
def test_casts_round_and_saturate_as_ml_dtypes_does(dtype):
    x = np.concatenate([np.arange(-40, 40, 1 / 64), [-0.0, -1e-9, np.inf, -np.inf]]).astype(np.float32)
    for saturate in 0, 1:
        assert_same_bits(evaluate("Cast", x, opset=28, to=number_of(dtype), saturate=saturate), x.astype(dtype))
    assert_same_bits(evaluate("Cast", codes(64, dtype), opset=28, to=1), codes(64, dtype).astype(np.float32))


@six_bits
def test_quantisation_by_blocks(dtype):
    x, scale = 9 * random(3, 10), np.abs(random(3, 3)) + np.float32(0.5)
    layout = {"axis": 1, "block_size": 4}
    levels = by_onnx("QuantizeLinear", x, scale, output_dtype=number_of(dtype), **layout)
    got = evaluate("QuantizeLinear", x, scale, opset=28, output_dtype=number_of(dtype), **layout)
    np.testing.assert_array_equal(got, levels, strict=True)
    got = evaluate("DequantizeLinear", levels, scale, opset=28, **layout)
    np.testing.assert_array_equal(got, by_onnx("DequantizeLinear", levels, scale, **layout), strict=True)


@six_bits
@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 2051])
@pytest.mark.parametrize("stored", ["raw", "listed", "external"])
def test_weights_are_read_in_every_form_and_kept_by_a_bundle(dtype, count, stored, tmp_path):
    weight = codes(count, dtype)
    model = make_model([node("Identity", "w", "y")], {}, "y", {"w": weight}, opset=28)
    if stored == "listed":
        model.graph.initializer[0].ClearField("raw_data")
        model.graph.initializer[0].int32_data.extend(weight.view(np.uint8).tolist())
        assert_same_bits(numpy_helper.to_array(model.graph.initializer[0]), weight)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=stored == "external", size_threshold=0)
    session = open_session(tmp_path / "model.onnx")
    assert_same_bits(session.run(None, {})[0], weight)
    session.save(tmp_path / "model.ferrule")
    assert_same_bits(run_ferrule(tmp_path / "model.ferrule", {})[0], weight)


@six_bits
def test_rows_of_a_table_may_start_within_a_byte(dtype):
    table, feed = codes(3003, dtype).reshape(-1, 3), {"rows": np.array([0, 1, 2, 3, 501, 1000])}
    model = make_model([node("Gather", "table rows", "y")], feed, "y", {"table": table}, opset=28)
    for backend in "reference", "cpu":
        assert_same_bits(run_ferrule(model, feed, backends=[backend])[0], table[feed["rows"]])


def test_a_weight_that_is_cut_short_is_refused():
    model = make_model([node("Identity", "w", "y")], {}, "y", {"w": codes(5, ml_dtypes.float6_e2m3fn)}, opset=28)
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-1]
    with pytest.raises(ferrule.InvalidModelError, match="does not match its shape"):
        open_session(model)


@six_bits
def test_python_and_the_command_line_pass_them_through(dtype, tmp_path):
    x = codes(64, dtype)
    model = make_model([node("Identity", "x", "y")], {"x": x}, {"y": x}, opset=28)
    session = open_session(model)
    assert session.get_inputs()[0].type == f"tensor({onnx.TensorProto.DataType.Name(number_of(dtype)).lower()})"
    assert_same_bits(session.run(None, {"x": (x.view(np.uint8) | 0xC0).view(dtype)})[0], x)
    onnx.save(model, tmp_path / "model.onnx")
    for stored in x, x.astype(np.float32):
        np.save(tmp_path / "x.npy", stored)
        run_cli("run", "model.onnx", "-i", "x.npy", "-o", "out.npz", cwd=tmp_path)
        assert_same_bits(np.load(tmp_path / "out.npz")["y"], x.astype(np.float32))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2])
def test_a_narrow_integer_wraps_an_integer_and_zeroes_a_real_that_is_out_of_range(dtype):
    whole = np.arange(-20, 20)
    for x in whole, np.append(whole + 0.5, [np.inf, np.nan]).astype(np.float32):
        with np.errstate(invalid="ignore"):
            assert_same_bits(evaluate("Cast", x, opset=25, to=number_of(dtype)), np.trunc(x).astype(dtype))

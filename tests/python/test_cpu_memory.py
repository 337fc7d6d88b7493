"""What `cpu` keeps between runs: prepared weights, the rows of lookup tables, and recycled outputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from cpu_support import ints
from single_op import integers
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

import ferrule


@pytest.mark.parametrize("isa", CPU_ISAS[1:])
@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Transpose"])
def test_float16_weights_stay_small(isa, op):
    x, w, bias = (random(*shape, dtype=np.float16) for shape in ((5, 320), (320, 320), (320,)))
    nodes = {
        "MatMul": [node("MatMul", "x w", "p"), node("Add", "p bias", "y")],
        "Gemm": [node("Gemm", "x w bias", "y", transB=1)],
        "Transpose": [node("Transpose", "w", "t"), node("Gemm", "x t bias", "y")],
    }[op]
    session = open_session(make_model(nodes, {"x": x}, "y", {"w": w, "bias": bias}), cpu_isa=isa)
    assert_close(session.run(None, {"x": x})[0], x.astype(float) @ (w if op == "MatMul" else w.T) + bias, 5e-4)
    assert w.nbytes <= session.stats()["prepared_bytes"] < 1.1 * w.nbytes


def test_one_weight_used_in_many_ways():
    nodes = [
        node("MatMul", "x w", "plain"),
        node("Gemm", "x w", "transposed", transB=1),
        node("Gemm", "x w", "doubled", alpha=2.0),
        node("Gemm", "x w", "tripled", alpha=3.0),
        node("MatMul", "w x", "left"),
        node("Add", "x w", "sum"),
        node("Reshape", "x image_shape", "image"),
        node("Reshape", "w filter_shape", "filters"),
        node("Conv", "image filters", "grouped", group=4),
        node("Conv", "image filters", "padded", group=4, pads=[1] * 4),
        node("Reshape", "x narrow_shape", "narrow"),
        node("Conv", "narrow filters", "whole"),
    ]
    feed = {"x": random(48, 48)}
    shapes = {"image_shape": ints(1, 64, 6, 6), "narrow_shape": ints(1, 16, 12, 12), "filter_shape": ints(16, 16, 3, 3)}
    outputs = "plain transposed doubled tripled left sum grouped padded whole"
    model = make_model(nodes, feed, outputs, {"w": random(48, 48, seed=1), **shapes})
    assert_close(open_session(model).run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
@pytest.mark.parametrize("scaling", ["Div", "BatchNormalization"])
def test_a_factor_that_follows_the_shape_packs_no_more_weights(op, scaling):
    nodes = [
        node(op, "x w", "p"),
        node("Shape", "x", "size", end=1),
        node("Cast", "size", "rows", to=1),
        node("Mul", "rows ones", "factors"),
        node(scaling, "p rows" if scaling == "Div" else "p factors ones ones ones", "y"),
    ]
    last = (1,) * (op == "Conv")
    weights = {"w": random(64, 64, *last), "ones": np.ones(64, np.float32)}
    model = make_model(nodes, {"x": (np.float32, ["rows", 64, *last])}, "y", weights)
    session, sizes = open_session(model), set()
    for rows in range(2, 7):
        feed = {"x": random(rows, 64, *last)}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        sizes.add(session.stats()["prepared_bytes"])
    assert len(sizes) == 1


def table_session(folder, nodes, table):
    model = make_model(nodes, {"ids": (np.int64, None)}, "y", {"table": table})
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights")
    return open_session(folder / "model.onnx", threads=2, require_full=True)


@pytest.mark.parametrize("kind", ["Gather", "GatherND", "float16", "bytes"])
def test_table_is_read_by_rows_from_several_threads(tmp_path, kind):
    table = {"float16": random(9000, 257, dtype=np.float16), "bytes": integers(np.uint8, 9000, 3, 171)}.get(kind)
    table = random(9000, 129) if table is None else table
    nodes = [node("GatherND" if kind == "GatherND" else "Gather", "table ids", "y")]
    if kind == "float16":
        nodes = [node("Cast", "table", "wide", to=1), node("Gather", "wide ids", "y")]
    session = table_session(tmp_path, nodes, table)

    def look_up(seed):
        ids = integers(np.int64, 300 + seed % 3, 1, low=-9000, high=8999, seed=seed // 2)
        ids[:2, 0] = -9000, 8999
        expected = table[ids[:, 0] if kind == "GatherND" else ids]
        np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(look_up, range(24)))
    assert session.stats()["prepared_bytes"] < table.nbytes / 4
    with pytest.raises(ferrule.Error, match="9000"):
        session.run(None, {"ids": ints(0, 9000)[:, None]})


def test_table_whose_file_was_cut_short(tmp_path):
    table = random(9000, 129)
    session = table_session(tmp_path, [node("Gather", "table ids", "y")], table)
    session.run(None, {"ids": ints(1)})
    with (tmp_path / "weights").open("r+b") as file:
        file.truncate(table.nbytes // 2)
    for _ in range(2):
        with pytest.raises(ferrule.Error, match="weights"):
            session.run(None, {"ids": ints(8000)})


def test_outputs_of_earlier_runs_are_never_overwritten():
    nodes = [node("Neg", "x", "y"), node("Identity", "x", "same"), node("Flatten", "y", "flat")]
    session = open_session(make_model(nodes, {"x": (np.float32, ["n"])}, "y same flat"))

    def run_many(thread):
        kept = []
        for turn in range(60):
            value = 100 * thread + turn
            y, same, flat = session.run(None, {"x": np.full(8000 + 300 * (turn % 5), value, np.float32)})
            kept.append([(y, -value), (same[::2], value), (flat.T, -value)][turn % 3])
            if turn % 4 == 0:
                del kept[len(kept) // 2]
        return kept

    with ThreadPoolExecutor(3) as threads:
        kept = [each for some in threads.map(run_many, range(3)) for each in some]
    assert all((array == value).all() for array, value in kept)

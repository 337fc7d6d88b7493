"""Operators that only move or pick elements, on `cpu`, against NumPy."""

import numpy as np
import pytest
from cpu_support import check, ints, laid_out, run_cpu
from onnx import numpy_helper
from support import CPU_ISAS, make_model, node, open_session, random, run_onnxruntime, run_whole

import ferrule

DTYPES = [np.float32, np.uint8, np.float16, np.int64]


def counting(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape)) % 2003).astype(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", [*DTYPES, np.complex128])
def test_random_copies(dtype):
    rng = np.random.default_rng(2)
    for trial in range(60):
        shape = rng.choice([1, 2, 3, 4, 7, 16, 33], rng.integers(1, 4)).tolist()
        shape.insert(rng.integers(len(shape) + 1), rng.choice([5, 150] if np.prod(shape) > 99 else [70, 9000]))
        x, order = counting(*shape, dtype=dtype), rng.permutation(len(shape)).tolist()
        layout = rng.choice(["row_major", "scrambled"])
        model, feed = laid_out([node("Transpose", "x", "y", perm=order)], {"x": x}, "y", {}, layout, 21, trial)
        [got], _ = run_cpu(model, feed, CPU_ISAS[trial % len(CPU_ISAS)], 1 + trial % 2)
        assert np.array_equal(got, x.transpose(order))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64])
@pytest.mark.parametrize("channels", [3, 5, 8, 15, 17])
def test_channels_to_and_from_planes(channels, dtype):
    for trial, shape in enumerate([(channels, 9001), (9001, channels), (channels, 64), (64, channels)] * 2):
        x = counting(*shape, dtype=dtype)
        model = make_model([node("Transpose", "x", "y")], {"x": x}, "y")
        [got], _ = run_cpu(model, {"x": x}, CPU_ISAS[trial % len(CPU_ISAS)], 1 + trial % 2)
        assert np.array_equal(got, x.T)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat(axis):
    parts = {
        name: np.take(random(3, 19, 4, 5, seed=size), range(size), axis)
        for name, size in [("a", 2), ("b", 0), ("c", 3)]
    }
    a, b, c = parts.values()
    nodes = [node("Neg", "a", "n"), node("Concat", "n b c n", "y", axis=axis)]
    check(nodes, parts, expected=[np.concatenate([-a, b, c, -a], axis)], tolerance=0)


def test_producers_write_into_a_concat():
    nodes = [node("Relu", "x", "a"), node("MaxPool", "x", "b", kernel_shape=[3, 3], pads=[1] * 4)]
    nodes += [node("Concat", "a b", "c", axis=1), node("Transpose", "c", "y", perm=[0, 2, 3, 1])]
    model, feed = laid_out(nodes, {"x": random(2, 8, 5, 5)}, "y", {}, "channels_last", 21)
    assert [step["kind"] for step in open_session(model).trace(feed)] == ["elementwise", "pool"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_gather(dtype):
    x = counting(4, 19, 3, 7, dtype=dtype)
    for axis, indices in enumerate([ints(3, 0, -1), np.int32([[18, -19], [2, 2]]), np.array(1), ints(6, 0, 1)]):
        nodes = [node("Gather", "x i", "y", axis=axis)]
        check(nodes, {"x": x, "i": indices}, expected=[np.take(x, indices, axis)], kinds=["gather"], tolerance=0)


@pytest.mark.parametrize(
    ("indices", "kinds"), [(-2, []), ([[5, 3], [1, -8]], ["gather"]), ([[6, 4], [2, 0]], []), ([1, 1], [])]
)
def test_evenly_spaced_indices_make_a_view(indices, kinds):
    x = counting(2, 8, 5)
    nodes = [node("Gather", "x i", "y", axis=1)]
    check(nodes, {"x": x}, {"i": np.array(indices)}, expected=[np.take(x, indices, 1)], kinds=kinds)


def test_a_float16_table_stays_small():
    table, feed = random(500, 64, dtype=np.float16), {"i": ints(499, 0, 7)}
    model = make_model(
        [node("Cast", "table", "wide", to=1), node("Gather", "wide i", "y")], feed, "y", {"table": table}
    )
    session = open_session(model)
    np.testing.assert_array_equal(session.run(None, feed)[0], table[feed["i"]].astype(np.float32), strict=True)
    assert session.stats()["prepared_bytes"] <= table.nbytes


def test_gather_and_scatter_by_elements_and_tuples():
    rng = np.random.default_rng(0)
    x = counting(3, 9, 4, 5)
    for axis in range(4):
        order = np.argsort(rng.random(x.shape), axis)[:2, :7, :3, :4]
        feed = {"x": x, "i": np.where(order % 2, order, order - x.shape[axis])}
        check([node("GatherElements", "x i", "y", axis=axis)], feed, kinds=["gather"])
        check([node("ScatterElements", "x i u", "y", axis=axis)], feed | {"u": random(2, 7, 3, 4)}, kinds=["scatter"])
    for batch, depth in [(0, 1), (0, 4), (1, 2), (2, 1)]:
        indices = rng.integers(-3, 3, (*x.shape[:batch], 6, depth))
        check([node("GatherND", "x i", "y", batch_dims=batch)], {"x": x, "i": indices}, kinds=["gather"])
    check([node("ScatterND", "x i u", "y")], {"x": x, "i": np.array([[2, 8], [0, -1]]), "u": random(2, 4, 5)})


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [4, -5, 2**62, -(2**63)])
def test_a_bad_index_names_the_node(op, index):
    feed = {"x": counting(4, 1), "i": np.array([[1], [index]])}
    session = open_session(make_model([node(op, "x i", "y", name="lookup")], feed, "y"), require_full=True)
    with pytest.raises(ferrule.InvalidArgumentError, match=f"lookup.*{index}"):
        session.run(None, feed)
    assert session.run(None, feed | {"i": np.array([[1], [-4]])})[0].ravel().tolist() == [1, 0]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_pad(mode, dtype):
    x = counting(2, 19, 6, 7, dtype=dtype)
    for pads in [(0, 0, 1, 2, 0, 0, 3, 0), (1, 3, -2, 6, 1, -1, 3, 6), (0, -1, 0, 0, 0, 0, 0, -2)]:
        pairs = list(zip(pads[:4], pads[4:], strict=True))
        cropped = x[tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in pairs)]
        y = np.pad(cropped, np.maximum(pairs, 0), mode, **({"constant_values": 7} if mode == "constant" else {}))
        weights = {"pads": ints(*pads), "value": dtype(7)}
        check([node("Pad", "x pads value", "y", mode=mode)], {"x": x}, weights, expected=[y], kinds=[])


def test_tile_and_blocks():
    x = counting(2, 12, 4, 6)
    check([node("Tile", "x r", "y")], {"x": x}, {"r": ints(2, 1, 3, 2)}, kinds=[])
    check([node("Tile", "x r", "y")], {"x": x[:, :1]}, {"r": ints(1, 5, 1, 1)}, kinds=[])
    check([node("SpaceToDepth", "x", "y", blocksize=2)], {"x": x}, kinds=[])
    for mode in ["DCR", "CRD"]:
        check([node("DepthToSpace", "x", "y", blocksize=2, mode=mode)], {"x": x}, kinds=[])


def test_tensors_that_follow_from_shapes():
    nodes = [
        node("Shape", "x", "shape"),
        node("ConstantOfShape", "shape", "filled", value=numpy_helper.from_array(np.float32([2.5]))),
        node("Trilu", "filled k", "upper"),
        node("Trilu", "x", "lower", upper=0),
        node("Add", "upper lower", "y"),
        node("Size", "x", "size"),
        node("Range", "k size step", "counted"),
    ]
    check(nodes, {"x": random(2, 190, 201)}, {"k": np.int64(-3), "step": np.int64(1)}, "y counted")


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
def test_running_sums(dtype):
    for axis, exclusive, reverse in [(0, 0, 0), (1, 1, 0), (2, 0, 1), (-1, 1, 1)]:
        nodes = [node("CumSum", "x axis", "y", exclusive=exclusive, reverse=reverse)]
        check(nodes, {"x": counting(3, 19, 21, dtype=dtype)}, {"axis": np.int64(axis)}, kinds=["running_sum"])


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k(largest):
    x = np.round(random(3, 50, 21) * 3)
    x[0, 7, 3] = x[0, 45, 3] = np.nan
    for axis, k in [(1, 1), (1, 9), (2, 21)]:
        ranks = np.nan_to_num(x, nan=99)
        order = np.take(np.argsort(-ranks if largest else ranks, axis, kind="stable"), range(k), axis)
        nodes = [node("TopK", "x k", "y i", axis=axis, largest=largest)]
        check(
            nodes,
            {"x": x},
            {"k": ints(k)},
            "y i",
            expected=[np.take_along_axis(x, order, axis), order],
            kinds=["top_k"],
        )


@pytest.mark.parametrize(
    ("op", "second", "attributes"),
    [
        ("Tile", [1, 2, 1, 3], {}),
        ("GatherElements", [[[[1, 0], [0, 0]]]], {"axis": 3}),
        ("GatherND", [[0, 3], [0, 1]], {}),
        ("DepthToSpace", None, {"blocksize": 2}),
        ("SpaceToDepth", None, {"blocksize": 2}),
    ],
)
def test_float16_is_moved_as_it_is_and_widened_afterwards(op, second, attributes):
    feed, weights = {"x": random(1, 4, 2, 2)}, {"second": np.array(second)} if second else {}
    nodes = [node(op, ["x", *weights], "moved", **attributes), node("Neg", "moved", "y")]
    narrow = {"x": feed["x"].astype(np.float16)}
    (expected,) = run_onnxruntime(make_model(nodes, feed, "y", weights), feed)
    (got,) = run_whole("cpu", make_model(nodes, narrow, "y", weights), narrow)
    np.testing.assert_array_equal(got, expected.astype(np.float16), strict=True)


@pytest.mark.parametrize("data, indices", [((3, 5, 7), (1, 5, 9)), ((3, 5, 7), (2, 4, 1)), ((6,), (20,))])
def test_gather_elements_within_rows(data, indices):
    shape = [2, *indices[1:-1], 9] if len(data) > 1 else [20]
    feed = {"x": random(*data), "i": np.random.default_rng(0).integers(-data[-1], data[-1], indices)}
    nodes = [node("Expand", "i shape", "all"), node("GatherElements", "x all", "y", axis=-1)]
    check(nodes, feed, {"shape": np.array(shape)})
    for bad in data[-1], -data[-1] - 1:
        feed["i"].flat[-1] = bad
        with pytest.raises(ValueError, match=f"index {bad} is out of range"):
            run_cpu(make_model(nodes, feed, "y", {"shape": np.array(shape)}), feed)

"""Operators whose outputs' shapes depend on data, on `cpu`."""

import numpy as np
import pytest
from cpu_support import ints, run_cpu
from support import CPU_ISAS, make_model, node, open_session, random, run_onnxruntime

DTYPES = ["bool", "int8", "uint16", "int32", "int64", "uint64", "float16", "float32", "float64"]


def assert_gives(model, feed, expected):
    for isa in CPU_ISAS:
        for got, wanted in zip(run_cpu(model, feed, isa, threads=3)[0], expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def few_values(dtype, *shape):
    whole = np.random.default_rng(shape).integers(-3, 4, shape)
    if not dtype.startswith("float"):
        return whole.astype(dtype)
    return np.array([0, -0.0, np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal, -2], dtype)[whole]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(0, 3), (63,), (70001,), (3, 9000), (50, 1, 7, 41, 3)])
def test_non_zero(dtype, shape):
    feed = {"x": few_values(dtype, *shape)}
    assert_gives(make_model([node("NonZero", "x", "y")], feed, "y"), feed, [np.array(np.nonzero(feed["x"]))])


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128"])
@pytest.mark.parametrize(("axis", "length"), [(None, 50000), (0, 0), (0, 9), (1, 1111), (-1, 3)])
def test_compress(dtype, axis, length):
    feed = {"x": (50 * np.abs(random(11, 1111, 5))).astype(dtype), "c": random(length) > 0}
    model = make_model([node("Compress", "x c", "y", axis=axis)], feed, "y")
    assert_gives(model, feed, [np.compress(feed["c"], feed["x"], axis)])


def assert_unique(x, axis=None):
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.argsort(firsts)
    as_they_come = values.take(order, axis), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]
    for is_sorted, expected in enumerate([as_they_come, (values, firsts, inverse.ravel(), counts)]):
        model = make_model([node("Unique", "x", "y f i c", axis=axis, sorted=is_sorted)], {"x": x}, "y f i c")
        assert_gives(model, {"x": x}, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_unique_elements(dtype):
    assert_unique(few_values(dtype, 30, 50))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_unique_slices(axis):
    assert_unique(np.moveaxis(few_values("int32", 900, 2, 2) % 4 - 1, 0, axis).copy(), axis)


def test_unique_sorts_any_distribution():
    for x in (
        random(0),
        random(20000),
        np.exp(20 * random(9000, dtype=float)),
        np.arange(5000) << 40,
        2 ** np.arange(62),
    ):
        assert_unique(np.random.default_rng(0).permutation(np.tile(x, 2)))


def crowded_boxes(batch, count, regions, seed):
    """On a grid, so that some overlaps are exactly the limit, and with some that are flipped, empty or not finite."""
    rng = np.random.default_rng(seed)
    low = rng.integers(0, 40, (batch, count, 2)) + 100 * rng.integers(0, regions, (batch, count, 1))
    boxes = np.concatenate([low, low + rng.integers(-4, 24, low.shape)], -1).astype(np.float32)
    for odd in np.nan, np.inf, -np.inf, 1e30, -5000:
        boxes.flat[rng.integers(0, boxes.size, count // 200)] = odd
    return boxes


@pytest.mark.parametrize(
    ("batch", "classes", "count", "regions", "most", "limit", "least"),
    [
        (1, 1, 0, 1, 5, 0.5, None),
        (2, 3, 37, 1, 0, 0.5, None),
        (2, 3, 37, 1, 100, 0.5, 0.0),
        (2, 40, 900, 1, 20, 0.25, 1.0),
        (1, 2, 6000, 1, 10, 0.5, None),  # the first band is enough
        (1, 2, 6000, 1, 90, 0.0, -1.0),  # it is not
        (1, 1, 4000, 30, 2**63 - 1, 0.5, None),  # many strips
        (1, 1, 1500, 3, 400, 1.0, -np.inf),
    ],
)
@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("levels", [2, 1e6])
def test_suppression_keeps_the_same_boxes_in_the_same_order(
    batch, classes, count, regions, most, limit, least, centred, levels
):
    boxes = crowded_boxes(batch, count, regions, seed=count)
    if centred:
        with np.errstate(invalid="ignore"):
            boxes[..., 2:] -= boxes[..., :2]
    scores = np.round(random(batch, classes, count) * np.float32(levels)) / np.float32(levels)  # ties, and both zeros
    scores.flat[::97], scores.flat[1::211] = -np.inf, np.inf
    feed = {"boxes": boxes, "scores": scores, "most": ints(most), "limit": np.float32([limit])}
    if least is not None:
        feed["least"] = np.float32([least])
        scores.flat[2::101] = np.nan
    model = make_model([node("NonMaxSuppression", list(feed), "y", center_point_box=centred)], feed, "y")
    assert_gives(model, feed, run_onnxruntime(model, feed))


def test_one_engine_serves_every_shape():
    session = open_session(make_model([node("NonZero", "x", "y")], {"x": (np.float32, ["n"])}, "y"), require_full=True)
    for count in range(20):
        x = random(count).round()
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.nonzero(x))
    assert session.stats()["compiles"] == 1


@pytest.mark.parametrize("outputs", [None, ["size"], ["counts", "kept"]])
def test_chains_shapes_and_constants(outputs):
    """Nodes that read each other's results, a shape and a weight, with outputs that nothing reads."""
    nodes = [
        node("NonZero", "x", "places"),
        node("Unique", "places", "unread firsts inverse counts"),
        node("Shape", "places", "size"),
        node("Shape", "x", "shape"),
        node("NonZero", "shape", "axes"),
        node("Greater", "inverse zero", "later"),
        node("Compress", "table later", "kept"),
    ]
    model = make_model(
        nodes, {"x": (np.float32, ["n", "m"])}, "size counts kept axes", {"zero": ints(0), "table": random(999)}
    )
    session = open_session(model, require_full=True)
    for x in random(5, 7).round(), np.zeros((2, 2), np.float32), random(9, 3).round():
        expected = dict(zip(["size", "counts", "kept", "axes"], run_onnxruntime(model, {"x": x}), strict=True))
        for name, got in zip(outputs or expected, session.run(outputs, {"x": x}), strict=True):
            np.testing.assert_array_equal(got, expected[name], strict=True)

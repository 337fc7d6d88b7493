"""Gathers, scatters and OneHot on `cpu`, against NumPy."""

import numpy as np
import pytest
from cpu_support import check, ints, run_cpu
from support import CPU_ISAS, make_model, node, open_session, run_onnxruntime

import ferrule

NUMBERS = ["float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
rng = np.random.default_rng(0)


def values(dtype, *shape):
    generator = np.random.default_rng(shape)
    return (
        generator.integers(0, 2, shape).astype(bool)
        if dtype == "bool"
        else generator.integers(-99, 99, shape).astype(dtype)
    )


def indices(size, *shape, dtype=np.int64, negative=True):
    return np.random.default_rng([size, *shape]).integers(-size * negative, size, shape).astype(dtype)


def along(index, axis):
    """The places that an index of GatherElements or ScatterElements names."""
    places = list(np.indices(index.shape))
    places[axis] = index
    return tuple(places)


def scattered(data, places, updates, reduction):
    result = data.copy()
    if reduction == "none":
        result[places] = updates  # the last of equal indices wins
    else:
        with np.errstate(all="ignore"):
            UFUNCS[reduction].at(result, places, updates)
    return result


def assert_gives(nodes, feed, expected, weights=None, opset=21):
    model = make_model(nodes, feed, "y", weights, opset)
    for isa in CPU_ISAS:
        np.testing.assert_array_equal(run_cpu(model, feed, isa, threads=3)[0][0], expected, strict=True)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64", "complex128"])
@pytest.mark.parametrize(
    ("shape", "index_shape", "axis"),
    [((40, 700), (40, 1500), 1), ((9, 50, 5), (7, 300, 5), 1), ((30, 70), (900, 66), 0), ((3000, 3), (3000, 1), 1)],
)
def test_elements(dtype, shape, index_shape, axis):
    data, updates = values(dtype, *shape), values(dtype, *index_shape)
    for index in indices(shape[axis], *index_shape, negative=False), indices(shape[axis], *index_shape, dtype=np.int32):
        places, feed = along(index, axis), {"x": data, "i": index}
        assert_gives([node("GatherElements", "x i", "y", axis=axis)], feed, data[places])
        scatter = node("ScatterElements", "x i u", "y", axis=axis)
        assert_gives([scatter], feed | {"u": updates}, scattered(data, places, updates, "none"))


@pytest.mark.parametrize("width", [1, 2, 3, 4, 7, 8, 9, 15, 16, 31, 32, 33, 200])
def test_slices_of_any_length(width):
    data, index = values("uint8", 6, 40, width), np.stack([indices(6, 1500), indices(40, 1500)], -1)
    updates, places = values("uint8", 1500, width), tuple(index.T)
    assert_gives([node("Gather", "x i", "y", axis=1)], {"x": data, "i": places[1].copy()}, data[:, places[1]])
    assert_gives([node("GatherND", "x i", "y")], {"x": data, "i": index}, data[places])
    feed = {"x": data, "i": index, "u": updates}
    assert_gives([node("ScatterND", "x i u", "y")], feed, scattered(data, places, updates, "none"))


@pytest.mark.parametrize("dtype", [*NUMBERS, "bool"])
@pytest.mark.parametrize("reduction", UFUNCS)
def test_reductions_apply_in_order(dtype, reduction):
    for width in 1, 131:
        data, index, updates = values(dtype, 300, width), indices(300, 700, 1), values(dtype, 700, width)
        if dtype.startswith("float"):
            data, updates = data / 7, updates / 9
            data[::17], updates[::23] = np.nan, np.nan
        expected = scattered(data, index[:, 0], updates, reduction)
        assert_gives(
            [node("ScatterND", "x i u", "y", reduction=reduction)], {"x": data, "i": index, "u": updates}, expected
        )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint64"])
def test_mean(dtype):
    data, index, updates = values(dtype, 40, 33), indices(40, 50, 33), values(dtype, 50, 33)
    wide = float if dtype.startswith("float") else object
    sums = scattered(data.astype(wide), along(index, 0), updates.astype(wide), "add")
    counts = scattered(np.ones(data.shape, wide), along(index, 0), 1, "add")
    expected = (sums / counts if wide is float else sums // counts).astype(dtype)
    feed = {"x": data, "i": index, "u": updates}
    assert_gives([node("ScatterElements", "x i u", "y", reduction="mean")], feed, expected, opset=29)


def test_strided_operands():
    data, index = values("float32", 5, 6, 20), indices(5, 4, 3, 20)
    check([node("GatherElements", "x i", "y")], {"x": data, "i": index})
    check(
        [node("ScatterElements", "x i u", "y", reduction="add")],
        {"x": data, "i": index, "u": values("float32", 4, 3, 20)},
    )
    check([node("GatherND", "x i", "y", batch_dims=1)], {"x": data, "i": indices(6, 5, 30, 2)})
    check([node("Gather", "x i", "y", axis=1)], {"x": data, "i": index})


@pytest.mark.parametrize("counts", [(4, 3, 2), (0, 5, 0), (3, 0, 4)])
@pytest.mark.parametrize("outputs", ["y", "y x1", "y x2 x0"])
def test_chain_of_scatters_with_expanded_indices(counts, outputs):
    """As torchvision merges the levels of a feature pyramid. Only memory that nothing else reads is reused."""
    nodes, weights, feed = [node("Neg", "x", "x0")], {}, {"x": values("float32", 9, 8, 3, 3)}
    for k, count in enumerate(counts):
        feed |= {f"i{k}": rng.permutation(9)[:count].reshape(-1, 1, 1, 1), f"u{k}": values("float32", count, 8, 3, 3)}
        weights[f"shape{k}"] = ints(count, 8, 3, 3)
        nodes += [node("Expand", f"i{k} shape{k}", f"e{k}"), node("ScatterElements", f"x{k} e{k} u{k}", f"x{k + 1}")]
    check([*nodes, node("Add", "x3 x0", "y")], feed, weights, outputs)


@pytest.mark.parametrize("bad", [50, -51, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("shape", [(3, 2), (300, 200)])
@pytest.mark.parametrize("op", ["GatherElements", "ScatterElements", "Gather"])
def test_bad_index_is_named(op, shape, bad):
    feed = {"x": values("float32", shape[0], 50), "i": indices(50, *shape, negative=False)}
    feed["i"][-1, 1] = bad
    if op == "ScatterElements":
        feed["u"] = values("float32", *shape)
    session = open_session(make_model([node(op, list(feed), "y", axis=1)], feed, "y"), threads=2)
    with pytest.raises(ferrule.Error, match=f"index {bad} is out of range for size 50"):
        session.run(None, feed)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("index_type", "dtype"), [("int64", "float32"), ("int64", "int64"), ("float32", "float32"), ("int32", "float32")]
)
def test_one_hot(axis, index_type, dtype):
    feed = {"i": indices(9, 70, 90).astype(index_type), "v": np.array([2, 5], dtype)}
    weights, nodes = {"depth": np.array(7, index_type)}, [node("OneHot", "i depth v", "y", axis=axis)]
    assert_gives(nodes, feed, run_onnxruntime(make_model(nodes, feed, "y", weights), feed)[0], weights)

"""Pooling, resizing and transposed convolution on `cpu`."""

import numpy as np
import pytest
from cpu_support import check, ints, run_cpu
from support import make_model, node, random, run_onnxruntime, run_whole

import ferrule


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_random_pools(op):
    rng = np.random.default_rng(len(op))
    for _ in range(20):
        rank = int(rng.choice([1, 2, 2, 3]))
        kernel, dilations = rng.integers(1, 5, rank), rng.choice([1, 1, 2], rank)
        sizes = (kernel - 1) * dilations + rng.choice([1, 2, 7, [3000, 70, 9][rank - 1]], rank)
        attributes = {
            "kernel_shape": kernel.tolist(),
            "dilations": dilations.tolist(),
            "strides": rng.integers(1, 4, rank).tolist(),
            "pads": rng.integers(np.tile((kernel + 1) // 2, 2)).tolist(),
            "ceil_mode": int(rng.integers(2)),
        }
        if op == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        x = random(rng.integers(1, 3), rng.choice([1, 3, 16, 83]), *sizes)
        is_global = (sizes == kernel).all() and (dilations == 1).all() and not any(attributes["pads"])
        check(
            [node(op, "x", "y", **attributes)], {"x": x}, kinds=["reduce" if is_global else "pool"], threads=2, opset=22
        )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_max_pool_of_bytes(dtype):
    x = (random(2, 70, 9, 11) * 70).astype(int).astype(dtype)
    check([node("MaxPool", "x", "y", kernel_shape=[3, 2], strides=[2, 1], pads=[1] * 4)], {"x": x}, kinds=["pool"])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_window_that_holds_only_padding_gives_the_lowest_byte(dtype):
    feed = {"x": np.full((1, 1, 1), 5, dtype)}
    model = make_model([node("MaxPool", "x", "y", kernel_shape=[2], dilations=[2], pads=[1, 1])], feed, "y")
    for backend in ["cpu", "reference"]:
        assert run_whole(backend, model, feed)[0].item() == np.iinfo(dtype).min


def random_window(rng, rank):
    kernel, dilations = rng.integers(1, 4, rank), rng.choice([1, 1, 2], rank)
    sizes = (kernel - 1) * dilations + rng.choice([1, 2, 7, [1500, 40, 9][rank - 1]], rank)
    pads = rng.integers(np.tile((kernel + 1) // 2, 2))
    return sizes, {"kernel_shape": kernel, "dilations": dilations, "strides": rng.integers(1, 4, rank), "pads": pads}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint8])
def test_max_pool_with_and_without_indices(dtype):
    rng = np.random.default_rng(list(dtype.__name__.encode()))
    for rank in [1, 2, 2, 2, 3]:
        sizes, window = random_window(rng, rank)
        x = (20 * random(2, rng.choice([1, 3, 21]), *sizes)).astype(int).astype(dtype)  # with ties
        x = np.maximum(x, 1) if dtype == np.uint8 else x  # ONNX Runtime finds no index among the lowest values
        nodes = [node("MaxPool", "x", "y i", storage_order=rng.integers(2), **window)]
        check(nodes, {"x": x}, outputs="y i", kinds=["tap pool"], threads=2)
        check([node("MaxPool", "x", "y", **window)], {"x": x}, layouts=["row_major", "gaps"], threads=2)


def test_index_of_nan_and_of_the_lowest_value():
    x = np.float32([[[1, np.nan, np.nan, -np.inf, -np.inf, -np.inf, 2, 5, 5] * 20]])
    nodes = [node("MaxPool", "x", "y i", kernel_shape=[3], strides=[3])]
    windows = x.reshape(1, 1, -1, 3)
    check(nodes, {"x": x}, outputs="y i", expected=[windows.max(3), windows.argmax(3) + np.arange(0, 180, 3)])


@pytest.mark.parametrize("p", [1, 2, 3, 4])
def test_lp_pool(p):
    rng = np.random.default_rng(p)
    for rank in [1, 2, 3]:
        sizes, window = random_window(rng, rank)
        nodes, x = [node("LpPool", "x", "y", p=p, **window)], random(2, rng.choice([1, 21]), *sizes)
        (y,) = run_onnxruntime(make_model(nodes, {"x": x}, "y"), {"x": x})
        check(nodes, {"x": x * 1e30}, expected=[y * 1e30], kinds=["tap pool"], threads=2)


@pytest.mark.parametrize("counts_padding", [0, 1])
def test_average_pool_in_float64(counts_padding):
    sizes, window = random_window(np.random.default_rng(counts_padding), 2)
    nodes = [node("AveragePool", "x", "y", count_include_pad=counts_padding, **window)]
    x = random(2, 9, *sizes + 20)
    (y,) = run_onnxruntime(make_model(nodes, {"x": x}, "y"), {"x": x})
    check(nodes, {"x": x.astype(np.float64)}, expected=[y.astype(np.float64)], kinds=["tap pool"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_max_unpool(dtype):
    rng, x = np.random.default_rng(0), random(2, 9, 20, 31, dtype=dtype)
    nodes = [node("MaxUnpool", "x i", "y", kernel_shape=[2, 2], strides=[2, 2])]
    in_their_planes = 4 * np.arange(x.size) + rng.integers(4, size=x.size)
    for indices in [in_their_planes, rng.integers(4 * x.size, size=x.size)]:
        y = np.zeros((2, 9, 40, 62), dtype)
        y.put(indices, x)
        check(nodes, {"x": x, "i": indices.reshape(x.shape)}, expected=[y], kinds=["unpool"], threads=2, tolerance=0)
    for bad in [-1, 4 * x.size]:
        feed = {"x": x, "i": np.append(in_their_planes[:-1], bad).reshape(x.shape)}
        with pytest.raises(ferrule.Error, match=f"index {bad} is outside"):
            run_cpu(make_model(nodes, feed, "y"), feed)


def test_random_col2im():
    """ONNX Runtime is wrong with dilations in one and three dimensions, so NumPy gives the answer."""
    rng = np.random.default_rng(4)
    for case, rank in enumerate([1, 2, 3, 2] * 2):
        sizes, window = random_window(rng, rank)
        kernel, (before, after) = window.pop("kernel_shape"), window["pads"].reshape(2, -1)
        blocks = (before + sizes + after - (kernel - 1) * window["dilations"] - 1) // window["strides"] + 1
        x = random(2, 5, kernel.prod(), *blocks, dtype=np.float64 if case % 3 == 0 else np.float32)
        padded = np.zeros((2, 5, *before + sizes + after), x.dtype)
        for i, start in enumerate(np.array(list(np.ndindex(*kernel))) * window["dilations"]):
            padded[..., *map(slice, start, start + blocks * window["strides"], window["strides"])] += x[:, :, i]
        y = padded[..., *map(slice, before, before + sizes)]
        nodes, weights = [node("Col2Im", "x image block", "y", **window)], {"image": sizes, "block": kernel}
        check(nodes, {"x": x.reshape(2, -1, blocks.prod())}, weights, expected=[y], kinds=["col2im"], threads=2)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_window_of_the_whole_image_is_a_reduction(op):
    check([node(op, "x", "y", kernel_shape=[7, 5])], {"x": random(2, 70, 7, 5)}, kinds=["reduce"])


def test_max_pool_keeps_nan():
    x = random(1, 3, 6, 6)
    x[0, 0, 0, 0] = x[0, 1, 3, 3] = np.nan
    y = x.reshape(1, 3, 3, 2, 3, 2).max((3, 5))
    check([node("MaxPool", "x", "y", kernel_shape=[2, 2], strides=[2, 2])], {"x": x}, expected=[y])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pools(op):
    for shape in [(2, 130, 7, 7), (1, 24, 56, 57), (3, 1, 9), (2, 5, 1, 1)]:
        check([node(op, "x", "y")], {"x": random(*shape)}, kinds=["reduce"], threads=2)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, transform):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    for shape, sizes in [((2, 19, 5, 7), (10, 21)), ((1, 3, 33, 9), (12, 151)), ((1, 40, 16, 17), (16, 5))]:
        nodes = [node("Resize", ["x", "", "", "sizes"], "y", **attributes)]
        check(nodes, {"x": random(*shape)}, {"sizes": ints(*shape[:2], *sizes)}, threads=2)


def test_resize_with_antialiasing_and_in_three_dimensions():
    nodes = [node("Resize", ["x", "", "scales"], "y", mode="linear", antialias=1)]
    check(nodes, {"x": random(1, 5, 30, 40)}, {"scales": np.float32([1, 1, 0.3, 0.25])}, kinds=["resize"] * 2)
    nodes = [node("Resize", ["x", "", "scales"], "y", mode="linear")]
    check(nodes, {"x": random(1, 5, 3, 4, 5)}, {"scales": np.float32([1, 1, 2, 2, 2])}, kinds=["resize"] * 3)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_crop_that_reaches_outside(mode):
    attributes = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    weights = {"roi": np.float32([0, 0, -0.21, 0.13, 1, 1, 1.37, 1.2]), "sizes": ints(2, 5, 14, 23)}
    check([node("Resize", ["x", "roi", "", "sizes"], "y", **attributes)], {"x": random(2, 5, 9, 11)}, weights)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bytes_are_halved(dtype):
    x = np.random.default_rng(0).integers(256, size=(1, 3, 10, 70)).astype(dtype)
    y = x.reshape(1, 3, 5, 2, 35, 2).mean((3, 5)).round().astype(dtype)
    check([node("Resize", ["x", "", "", "s"], "y", mode="linear")], {"x": x}, {"s": ints(*y.shape)}, expected=[y])


def test_whole_factors_of_nearest_are_a_copy():
    nodes = [
        node("Resize", ["x", "", "scales"], "y", nearest_mode="floor", coordinate_transformation_mode="asymmetric")
    ]
    weights = {"scales": np.float32([1, 1, 2, 3])}
    check(nodes, {"x": random(2, 19, 5, 7)}, weights, kinds=[], layouts=["channels_last", "gaps"])
    x = np.arange(60, dtype=np.uint8).reshape(1, 3, 4, 5)
    check(nodes, {"x": x}, weights, kinds=[], layouts=["channels_last", "gaps"])


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_, np.float16, np.int32, np.int64])
def test_nearest_in_other_types(dtype):
    attributes = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    nodes = [node("Resize", ["x", "", "", "sizes"], "y", **attributes)]
    for channels, height, width in [(1, 16, 32), (3, 4, 64), (5, 32, 8)]:
        x = (3 * random(2, channels, 10, 16)).astype(int).astype(dtype)
        y = x[:, :, np.arange(height) * 10 // height][..., np.arange(width) * 16 // width]
        check(nodes, {"x": x}, {"sizes": ints(*y.shape)}, expected=[y], tolerance=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int32, np.int64, np.float64])
def test_interpolation_in_other_types(dtype):
    """Doubling has weights of a few bits, so the sums are exact. A cubic overshoots the type's range."""
    limits = np.iinfo(np.int32 if dtype == np.float64 else dtype)
    x = np.random.default_rng(0).choice(np.array([limits.min, limits.max, 0, 1, 100], limits.dtype), (2, 3, 5, 19))
    feed, weights = {"x": (x >> 32 << 32 if dtype == np.int64 else x).astype(dtype)}, {"s": np.float32([1, 1, 2, 2])}
    for mode in ["linear", "cubic"]:
        nodes = [node("Resize", ["x", "", "s"], "y", mode=mode, coordinate_transformation_mode="asymmetric")]
        expected = run_whole("reference", make_model(nodes, feed, "y", weights), feed)
        check(nodes, feed, weights, expected=expected, tolerance=0)


def test_random_transposed_convolutions():
    rng = np.random.default_rng(5)
    for _ in range(40):
        rank = int(rng.choice([1, 2, 2, 3]))
        kernel, strides = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
        groups, inputs, outputs = [(1, 5, 1), (1, 8, 70), (3, 4, 5), (19, 1, 1), (1, 16, 16)][rng.integers(5)]
        attributes = {
            "group": groups,
            "strides": strides.tolist(),
            "dilations": rng.choice([1, 1, 2], rank).tolist(),
            "pads": rng.integers(np.tile((kernel + 1) // 2, 2)).tolist(),
            "output_padding": rng.integers(strides).tolist(),
        }
        x = random(rng.integers(1, 4), groups * inputs, *rng.choice([1, 4, [1500, 30, 7][rank - 1]], rank))
        weights = {"w": random(groups * inputs, outputs, *kernel), "b": random(groups * outputs)}
        weights["scale"] = random(groups * outputs, *[1] * rank)
        nodes = [node("ConvTranspose", "x w b", "a", **attributes), node("Mul", "a scale", "c"), node("Tanh", "c", "y")]
        check(nodes, {"x": x}, weights, kinds=["conv_transpose"], layouts=["row_major", "gaps"], threads=2)


@pytest.mark.parametrize("sizes", [(700,), (41, 23)])
def test_transposed_convolution_in_bands_with_a_residual(sizes):
    rank = len(sizes)
    nodes = [node("ConvTranspose", "x w", "a", strides=[2] * rank, pads=[2] * 2 * rank), node("Add", "a skip", "y")]
    feed = {"x": random(2, 3, *sizes), "skip": random(2, 70, *(2 * size for size in sizes))}
    check(nodes, feed, {"w": random(3, 70, *[6] * rank)}, kinds=["conv_transpose"], layouts=["channels_last", "gaps"])

"""GridSample, AffineGrid and DeformConv on `cpu`."""

import numpy as np
import pytest
from cpu_support import LAYOUTS, check, ints
from support import make_model, node, random, run_onnxruntime, run_whole

MODES, PADDINGS = ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"]
ODD_PLACES = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -70001.3, 5e7, -1, 0, 1, -0.0])


def plain(nodes, feed, weights=None, opset=21):
    return run_whole("reference", make_model(nodes, feed, "y", weights, opset), feed)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_random_grid_samples(mode, padding):
    rng = np.random.default_rng([MODES.index(mode), PADDINGS.index(padding)])
    for channels in [1, 2, 3, 4, 7, 16, 77]:
        rank = 2 if mode == "cubic" else rng.choice([2, 2, 3])
        x = random(rng.integers(1, 3), channels, *rng.choice([2, 5, 16], rank))
        grid = rng.uniform(-1.4, 1.4, (len(x), *rng.choice([1, 3, 11], rank), rank)).astype(np.float32)
        nodes = [node("GridSample", "x grid", "y", mode=mode, padding_mode=padding, align_corners=rng.integers(2))]
        check(nodes, {"x": x, "grid": grid}, kinds=["grid_sample"], layouts=rng.permutation(LAYOUTS)[:2], threads=2)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_odd_coordinates_give_the_plain_answer(mode, padding):
    rng = np.random.default_rng(1)
    cases = [(np.float32, 2, (1, 6)), (np.float32, 20, (4, 7)), (np.float32, 600, (5,)), (np.float64, 3, (3, 2, 4))]
    for align, (dtype, channels, sizes) in enumerate([*cases, (np.float64, 21, (6, 5))]):
        x, shape = random(1, channels, *sizes, dtype=dtype), (1, *[1] * (len(sizes) - 1), 200, len(sizes))
        x[0, 1].flat[0] = np.nan
        grid = np.where(rng.random(shape) < 0.3, rng.choice(ODD_PLACES, shape), rng.normal(0, 2, shape))
        nodes = [node("GridSample", "x grid", "y", mode=mode, padding_mode=padding, align_corners=align % 2)]
        feed = {"x": x, "grid": grid.astype(dtype)}
        tolerance = 1e-6 if dtype == np.float32 else 1e-14
        check(nodes, feed, expected=plain(nodes, feed), layouts=["row_major"], tolerance=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("align", [0, 1])
def test_affine_grid(align, dtype):
    for sizes in [(5, 37), (1, 1), (3, 4, 21)]:
        theta = random(2, len(sizes), len(sizes) + 1, dtype=dtype)
        axes = [np.linspace(-1, 1, n) if align else (2 * np.arange(n) + 1) / n - 1 for n in sizes]
        points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(sizes)], -1)
        y = np.einsum("...k,ndk->n...d", points, theta).astype(dtype)
        nodes = [node("AffineGrid", "theta size", "y", align_corners=align)]
        tolerance = 10 * np.finfo(dtype).eps
        check(nodes, {"theta": theta}, {"size": ints(2, 3, *sizes)}, expected=[y], tolerance=tolerance)


def random_deform_conv(rng, rank):
    groups, offset_groups = rng.choice([1, 1, 2, 3], 2)
    channels, results = groups * offset_groups * rng.choice([1, 5, 16]), groups * rng.choice([1, 7, 70])
    kernel, strides, dilations = (rng.integers(1, top, rank) for top in (4, 3, 3))
    pads, sizes = rng.integers(0, 2, 2 * rank), (kernel - 1) * dilations + rng.choice([1, 4, 36 // rank], rank)
    pixels = (sizes + pads[:rank] + pads[rank:] - (kernel - 1) * dilations - 1) // strides + 1
    batch, taps = rng.integers(1, 3), offset_groups * kernel.prod()
    feed = {"x": random(batch, channels, *sizes), "offsets": 2 * random(batch, taps * rank, *pixels)}
    feed |= {"mask": random(batch, taps, *pixels, seed=1)} if rng.integers(2) else {}
    weights = {"scale": random(results, *[1] * rank)}
    (feed if rng.integers(3) == 0 else weights).update(
        w=random(results, channels // groups, *kernel), b=random(results)
    )
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    inputs = "x w offsets b" + " mask" * ("mask" in feed)
    conv = node("DeformConv", inputs, "a", group=groups, offset_group=offset_groups, **attributes)
    return [conv, node("Mul", "a scale", "c"), node("Relu", "c", "y")], feed, weights


def test_random_deform_convs():
    rng = np.random.default_rng(2)
    for _ in range(16):
        nodes, feed, weights = random_deform_conv(rng, 2)
        expected = run_onnxruntime(make_model(nodes, feed, "y", weights, 22), feed)
        check(nodes, feed, weights, expected=expected, layouts=[rng.choice(LAYOUTS)], threads=2, opset=22)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_deform_conv_with_odd_offsets_gives_the_plain_answer(rank):
    rng = np.random.default_rng(rank)
    for _ in range(3):
        nodes, feed, weights = random_deform_conv(rng, rank)
        shape = feed["offsets"].shape
        feed["offsets"] = np.where(rng.random(shape) < 0.1, rng.choice(ODD_PLACES, shape), feed["offsets"])
        check(nodes, feed, weights, expected=plain(nodes, feed, weights), layouts=["row_major"])

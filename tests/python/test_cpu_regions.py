"""RoiAlign and MaxRoiPool on `cpu`, and the dense layer after them."""

import numpy as np
import pytest
from cpu_support import LAYOUTS, check, ints, run_cpu
from support import make_model, node, open_session, random, run_whole

import ferrule

ODD_PLACES = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e9, -1, 0, 9])


def boxes_in(rng, count, height, width):
    """Some reach outside the image."""
    corners = rng.uniform(-0.2, 1.2, (count, 2, 2)) * [width, height]
    return np.sort(corners, 1).reshape(count, 4).astype(np.float32)


def random_features(rng, dtype=np.float32):
    channels, (height, width) = rng.choice([1, 3, 16, 70, 200]), rng.choice([1, 5, 12, 31], 2)
    return random(rng.integers(1, 3), channels, height, width, dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_random_roi_align(mode, dtype):
    rng = np.random.default_rng(len(mode + dtype.__name__))
    for _ in range(7):
        x, count, scale = random_features(rng, dtype), rng.choice([1, 6]), rng.choice([1, 0.25])
        attributes = {
            "output_height": rng.choice([1, 2, 7, 14]),
            "output_width": rng.choice([1, 3, 7]),
            "sampling_ratio": rng.choice([0, 0, 1, 2, 5]),
            "spatial_scale": scale,
            "coordinate_transformation_mode": rng.choice(["half_pixel", "output_half_pixel"]),
        }
        boxes = (boxes_in(rng, count, *x.shape[2:]) / scale).astype(dtype)
        feed = {"x": x, "boxes": boxes, "images": rng.integers(len(x), size=count)}
        nodes = [node("RoiAlign", "x boxes images", "y", mode=mode, **attributes)]
        check(
            nodes, feed, kinds=["roi_align"], layouts=rng.permutation(LAYOUTS)[:2], threads=2, opset=16, tolerance=2e-5
        )


def test_random_max_roi_pool():
    rng = np.random.default_rng(3)
    for _ in range(10):
        x, count = random_features(rng), rng.choice([1, 6])
        boxes = np.hstack([rng.integers(len(x), size=(count, 1)), 2 * boxes_in(rng, count, *x.shape[2:])])
        nodes = [node("MaxRoiPool", "x boxes", "y", pooled_shape=rng.choice([1, 3, 7], 2).tolist(), spatial_scale=0.5)]
        check(
            nodes,
            {"x": x, "boxes": boxes.astype(np.float32)},
            kinds=["roi_pool"],
            layouts=rng.permutation(LAYOUTS)[:2],
            threads=2,
        )


@pytest.mark.parametrize("mode", ["avg", "max", "pool"])
def test_odd_boxes_and_pixels_give_the_plain_answer(mode):
    rng = np.random.default_rng(0)
    x, boxes = random(1, 20, 9, 9), boxes_in(rng, 200, 9, 9)[:, [2, 1, 0, 3]]  # x runs backwards
    x[0, :, 0, 0] = x[0, 3, 4, 4] = np.nan
    boxes = np.where(rng.random(boxes.shape) < 0.2, rng.choice(ODD_PLACES, boxes.shape), boxes)
    if mode == "pool":
        nodes = [node("MaxRoiPool", "x boxes", "y", pooled_shape=[2, 3])]
        feed = {"x": x, "boxes": np.pad(boxes, [(0, 0), (1, 0)])}
    else:
        nodes = [node("RoiAlign", "x boxes images", "y", mode=mode, output_height=2, output_width=3, sampling_ratio=3)]
        feed = {"x": x, "boxes": boxes, "images": np.zeros(200, np.int64)}
    check(nodes, feed, expected=run_whole("reference", make_model(nodes, feed, "y"), feed))


@pytest.mark.parametrize(("corner", "image", "message"), [(1, 1, "batch index 1"), (np.inf, 0, "too large")])
def test_bad_regions_are_errors(corner, image, message):
    feed = {"x": random(1, 2, 4, 4), "boxes": np.float32([[0, 0, 1, corner]]), "images": ints(image)}
    with pytest.raises(ferrule.Error, match=message):
        run_cpu(make_model([node("RoiAlign", "x boxes images", "y")], feed, "y"), feed)


@pytest.mark.parametrize("form", ["Gemm", "transposed", "MatMul"])
def test_dense_layer_reads_flattened_regions_in_place(form):
    rng = np.random.default_rng(1)
    feed = {"x": random(1, 70, 9, 9), "boxes": boxes_in(rng, 70, 9, 9), "images": np.zeros(70, np.int64)}
    transposed, w = form == "transposed", random(70 * 15, 250)
    nodes = [
        node("RoiAlign", "x boxes images", "bins", output_height=5, output_width=3),
        node("Flatten", "bins", "rows"),
        node("Gemm", "rows w", "y", transB=1) if transposed else node(form, "rows w", "y"),
    ]
    weights = {"w": w.T.copy() if transposed else w}
    check(nodes, feed, weights, layouts=["row_major"], threads=2)
    steps = open_session(make_model(nodes, feed, "y", weights)).trace(feed)
    assert [step["kind"] for step in steps][-2:] == ["roi_align", "dense"]

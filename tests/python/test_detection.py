"""The tail of a detector as torchvision exports it, and what the runtime does for each of its parts."""

import itertools

import numpy as np
import pytest
from cpu_support import ints
from support import (
    assert_close,
    make_graph,
    make_model,
    node,
    open_onnxruntime,
    open_session,
    random,
    run_cli,
    run_onnxruntime,
)

import ferrule

FLOATS, FLAG, COUNT = (np.float32, None), (bool, []), (np.int64, [])
NUMBERS = {"zero": ints(0), "one": ints(1), "two": ints(2), "all": ints(2**63 - 1), "half": np.float32([0.5])}


def suppression(boxes, scores, kept):
    """`torchvision.ops.batched_nms` without its offsets: the If guards against no boxes."""
    some = [
        node("Unsqueeze", [boxes, "zero"], "batch"),
        node("Reshape", [scores, "row"], "classes"),
        node("NonMaxSuppression", "batch classes all half", "triples"),
        node("Gather", "triples two", "column", axis=1),
        node("Squeeze", "column one", "some"),
    ]
    branches = {
        "then_branch": make_graph([node("Identity", "nothing", "none")], {}, "none", {"nothing": ints()}),
        "else_branch": make_graph(some, {}, "some", {"row": ints(1, 1, -1)}),
    }
    empty = [node("Size", scores, "count"), node("Equal", "count zero", "is_empty")]
    return [*empty, node("If", "is_empty", kept, **branches)]


def scored_boxes(count, seed):
    low = np.random.default_rng(seed).uniform(0, 20, (count, 2))
    boxes = np.hstack([low, low + np.abs(6 * random(count, 2, seed=seed)) + 1]).astype(np.float32)
    return {"boxes": boxes, "scores": random(count, seed=seed)}


def detector():
    """Picks boxes, pools each from one of two feature maps, makes masks, and pastes those in a Loop."""
    nodes = [
        node("Conv", "image w", "map0", pads=[1] * 4),
        node("Conv", "image w", "map1", strides=[2, 2]),
        node("Greater", "scores half", "passes"),
        node("NonZero", "passes", "found"),
        node("Transpose", "found", "places"),
        node("GatherND", "boxes places", "good_boxes"),
        node("GatherND", "scores places", "good_scores"),
        *suppression("good_boxes", "good_scores", "kept"),
        node("Slice", "kept zero most", "best"),
        node("Gather", "good_boxes best", "chosen"),
        node("Shape", "best", "n"),
        node("Concat", "n sizes", "shape", axis=0),
        node("ConstantOfShape", "shape", "merged0"),
        node("Mod", "best two", "levels"),
    ]
    for k, level in enumerate(["zero", "one"]):
        nodes += [
            node("Equal", ["levels", level], f"is{k}"),
            node("NonZero", f"is{k}", f"found{k}"),
            node("Squeeze", f"found{k} zero", f"rows{k}"),
            node("Gather", f"chosen rows{k}", f"rois{k}"),
            node("Mul", f"rows{k} zero", f"images{k}"),
            node(
                "RoiAlign", f"map{k} rois{k} images{k}", f"pooled{k}", output_height=4, output_width=4, sampling_ratio=2
            ),
            node("Reshape", f"rows{k} tall", f"tall{k}"),
            node("Shape", f"pooled{k}", f"shape{k}"),
            node("Expand", f"tall{k} shape{k}", f"index{k}"),
            node("ScatterElements", f"merged{k} index{k} pooled{k}", f"merged{k + 1}"),
        ]
    paste = [
        node("Gather", "masks trip", "mask"),
        node("Concat", "before mask", "after", axis=0),
        node("Identity", "going", "still"),
    ]
    body = make_graph(paste, {"trip": COUNT, "going": FLAG, "before": FLOATS}, {"still": FLAG, "after": FLOATS})
    nodes += [
        node("Conv", "merged2 head", "masks"),
        node("Loop", ["n", "", "no_masks"], "pasted", body=body),
    ]
    weights = NUMBERS | {"w": random(16, 3, 3, 3), "head": random(2, 16, 1, 1), "no_masks": random(0, 4, 4)}
    weights |= {"most": ints(12), "sizes": ints(16, 4, 4), "tall": ints(-1, 1, 1, 1)}
    inputs = {"image": random(1, 3, 28, 28), "boxes": (np.float32, ["n", 4]), "scores": (np.float32, ["n"])}
    return make_model(nodes, inputs, "chosen pasted", weights)


@pytest.mark.parametrize("options", [{"require_full": True}, {"compile_mode": "background", "threads": 2}])
def test_a_stream_of_images_gives_onnx_runtime_s_detections(options):
    model = detector()
    ours, theirs = open_session(model, **options), open_onnxruntime(model)
    counts = set()
    for seed, boxes in enumerate([300, 0, 20, 3, 300, 9]):
        feed = scored_boxes(boxes, seed) | {"image": random(1, 3, 28, 28, seed=seed)}
        expected = theirs.run(None, feed)
        assert_close(ours.run(None, feed), expected)
        counts.add(len(expected[0]))
    assert {0, 12} < counts


def test_a_recorded_detector_needs_no_compiling_in_a_frozen_bundle(tmp_path):
    model, feed = detector(), scored_boxes(300, 0) | {"image": random(1, 3, 28, 28)}
    session = open_session(model)
    session.record(True)
    session.run(None, feed)
    session.record(False)
    session.build()
    session.save(tmp_path / "detector.ferrule")
    frozen = open_session(tmp_path / "detector.ferrule", compile_mode="frozen")
    assert_close(frozen.run(None, feed), run_onnxruntime(model, feed))
    assert frozen.stats()["stand_in_runs"] == 0
    other = feed | scored_boxes(20, 2)
    assert_close(frozen.run(None, other), run_onnxruntime(model, other))


def test_feature_maps_are_not_copied_on_their_way_to_roi_align():
    feed = scored_boxes(300, 0) | {"image": random(1, 3, 28, 28)}
    steps = open_session(detector()).trace(feed)
    assert {step["backend"] for step in steps} == {"cpu"}
    smaller_map = 16 * 13 * 13 * 4
    assert sum(step["kind"] == "copy" and step["bytes"] / 2 in (smaller_map, 16 * 28 * 28 * 4) for step in steps) == 0


@pytest.mark.parametrize(
    ("start", "end", "step", "outputs", "is_limited"),
    [
        (0, 7, 1, "y", True),
        (2, 7, 2, "y", True),
        (0, 7, 1, "y kept", False),
        (0, -7, 1, "y", False),
        (-9, 7, 1, "y", False),
        (20, 7, -1, "y", False),
    ],
)
def test_suppression_stops_at_the_boxes_that_are_read(tmp_path, start, end, step, outputs, is_limited):
    feed = scored_boxes(200, 0)
    nodes = [*suppression("boxes", "scores", "kept"), node("Slice", "kept start end zero step", "y")]
    inputs = {"boxes": (np.float32, ["n", 4]), "scores": (np.float32, ["n"])}
    model = make_model(nodes, inputs, outputs, NUMBERS | {"start": ints(start), "end": ints(end), "step": ints(step)})
    assert_close(open_session(model).run(None, feed), run_onnxruntime(model, feed))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    dump = run_cli("explain", tmp_path / "model.onnx", "--dump", "limit_suppression").stdout
    assert (str(2**63 - 1) not in dump) == is_limited


def test_suppression_is_not_limited_by_a_default_that_is_fed():
    feed = scored_boxes(200, 0)
    nodes = [*suppression("boxes", "scores", "kept"), node("Slice", "kept zero end", "y")]
    model = make_model(nodes, feed | {"end": ints(3)}, "y", NUMBERS | {"end": ints(3)})
    session = open_session(model)
    for fed in feed, feed | {"end": ints(30)}:
        assert_close(session.run(None, fed), run_onnxruntime(model, fed))


def growing_loop(joined="before piece", after="after", more=(), axis=1):
    """Each trip appends a longer piece to one state, and doubles another."""
    steps = [
        node("Unsqueeze", "trip zero", "length"),
        node("Slice", "x zero length one", "piece"),
        node("Concat", joined, "after", axis=axis),
        node("Add", "total total", "doubled"),
        node("Identity", "going", "still"),
        *more,
    ]
    inputs = {"trip": COUNT, "going": FLAG, "total": FLOATS, "before": FLOATS}
    body = make_graph(steps, inputs, {"still": FLAG, "doubled": FLOATS, after: FLOATS})
    loop = node("Loop", ["trips", "", "x", "x"], "sum y", body=body)
    return make_model([loop], {"trips": COUNT, "x": random(2, 5)}, "sum y", NUMBERS)


@pytest.mark.parametrize(
    "model",
    [
        growing_loop(),
        growing_loop(axis=-1, joined="before total"),
        growing_loop("piece before"),
        growing_loop("before before"),
        growing_loop(after="negated", more=[node("Neg", "after", "negated")]),
    ],
)
def test_loop_state_that_grows(model):
    session = open_session(model)
    for trips in 0, 1, 6:
        feed = {"trips": np.array(trips), "x": random(2, 5)}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def test_growing_state_is_no_part_of_the_body_s_signature():
    session = open_session(growing_loop("before total"))
    session.run(None, {"trips": np.array(50), "x": random(2, 5)})
    assert session.stats()["compiles"] == 1


def test_pieces_that_do_not_fit_are_an_error():
    with pytest.raises(ferrule.Error, match="Concat"):
        open_session(growing_loop(axis=0)).run(None, {"trips": np.array(3), "x": random(2, 5)})


def test_a_stand_in_uses_the_filters_that_an_engine_has_transformed():
    """A mask head sees another number of boxes with each image."""
    nodes, weights = [node("Conv", "x w", "y", pads=[1] * 4)], {"w": random(64, 64, 3, 3)}
    model = make_model(nodes, {"x": (np.float32, ["n", 64, 14, 14])}, "y", weights)
    session = open_session(model, compile_mode="background", cache_dir="")

    def uses_winograd(boxes):
        return any("winograd" in step["kind"] for step in session.trace({"x": random(boxes, 64, 14, 14)}))

    assert not uses_winograd(9)
    session.wait()
    assert uses_winograd(10)
    feed = {"x": random(11, 64, 14, 14)}
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats()["stand_in_runs"] == 3


@pytest.mark.parametrize("outputs", ["y", "y pasted", "y flat"])
@pytest.mark.parametrize("trips", [0, 3])
def test_a_reshaped_result_is_copied_only_if_it_would_share_memory(outputs, trips):
    steps = [node("Neg", "before", "after"), node("Identity", "going", "still")]
    body = make_graph(steps, {"trip": COUNT, "going": FLAG, "before": FLOATS}, {"still": FLAG, "after": FLOATS})
    nodes = [
        node("Loop", ["trips", "", "x"], "pasted", body=body),
        node("Unsqueeze", "pasted one", "y"),
        node("Flatten", "pasted", "flat"),
    ]
    feed = {"trips": np.array(trips), "x": random(3, 200, 200)}
    model = make_model(nodes, feed, outputs, NUMBERS)
    session = open_session(model)
    assert "pass" in [step["kind"] for step in session.trace(feed)]
    got = session.run(None, feed)
    assert_close(got, run_onnxruntime(model, feed))
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([feed["x"], *got], 2))

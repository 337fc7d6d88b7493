"""The generated kernels, at sizes that cross their tiles and groups, and what is fused into them.

tests/gpu has each operator's own cases. A new kernel takes PoCL a third of a second, and a new shape nothing.
"""

import numpy as np
import pytest
from cpu_support import ints
from gpu_support import GPU, any_shapes, check, open_on_gpu, step_kinds
from support import assert_close, node, random

import ferrule

F32 = np.float32


def feeds(*shapes):
    return [{"x": random(*shape)} for shape in shapes]


def softmax(x, axis=-1):
    raised = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return raised / raised.sum(axis, keepdims=True)


# ---- Fusion ----


def test_a_chain_with_broadcasts_and_layout_changes_is_one_kernel():
    nodes = [
        node("Transpose", "x", "t", perm=[2, 0, 1]),
        node("Slice", "t start end axes step", "s"),
        node("Mul", "s column", "m"),
        node("Flatten", "m", "f", axis=2),
        node("Pad", "f pads", "p", mode="reflect"),
        node("Tanh", "p", "g"),
        node("Mul", "g p", "q"),
        node("Concat", "q q", "y", axis=1),
    ]
    weights = {"start": ints(-1), "end": ints(0), "axes": ints(0), "step": ints(-2), "pads": ints(1, 2, 0, 1)}
    check(
        [*nodes[:-1], node("Neg", "q", "y")],
        feeds((3, 37, 11), (3, 300, 8)),
        weights | {"column": random(3, 1)},
        kinds=["elements"],
    )
    check(nodes, feeds((3, 5, 7)), weights | {"column": random(3, 1)}, kinds=["elements"] * 2)


def test_more_inputs_and_nodes_than_a_kernel_holds():
    feed = {f"x{i}": random(5, 7, seed=i) for i in range(40)}
    nodes = [node("Sum", list(feed), "v0"), *(node("Max", f"v{i} x0", f"v{i + 1}") for i in range(150))]
    session = check(nodes, feed, outputs="v150")
    assert 3 <= len(session.trace(feed)) <= 10


def test_many_parts_are_joined_in_place():
    feed = {f"x{i}": random(3, i, 5) for i in range(7)}
    check([node("Concat", list(feed), "y", axis=1)], feed, kinds=["elements"] * 6)


def test_outputs_that_are_inputs_weights_shapes_or_each_other():
    nodes = [
        node("Neg", "x", "y"),
        node("Identity", "y", "same"),
        node("Shape", "x", "shape"),
        node("Flatten", "y", "flat", axis=0),
    ]
    w = random(40, 40)
    check(
        nodes,
        feeds((2, 3), (0, 3)),
        {"w": w},
        "y same shape flat x w",
        expected=lambda x: [-x, -x, x.shape, -x.reshape(1, -1), x, w],
        require_full=False,
    )


def test_text_from_a_model_never_reaches_a_kernel(tmp_path):
    name = '*/ #error "\\\n'
    nodes = [node("Neg", ["x"], [name], name=name), node("Add", [name, "needle"], ["y"])]
    check(nodes, feeds((3,)), {"needle": F32(123.25)}, **{f"{GPU}.dump_kernels": tmp_path})
    (source,) = (file.read_text() for file in tmp_path.iterdir())
    assert not [text for text in ("#error", "needle", "123.25") if text in source]


# ---- Numbers ----


def test_integers_wrap_and_never_trap():
    low, high = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    feed = {"a": ints(low, high, 7, -7, 2**53 + 1, 5), "b": ints(-1, 2, -2, 2, 1, 0)}
    nodes = [
        node("Div", "a b", "q"),
        node("Mod", "a b", "r"),
        node("Mul", "a b", "p"),
        node("Concat", "q r p", "y", axis=0),
    ]
    quotients, rests = [low, high // 2, -3, -3, 2**53 + 1, 0], [0, 1, -1, 1, 0, 0]
    check(nodes, feed, expected=lambda a, b: [ints(*quotients, *rests, *(a * b))])


@pytest.mark.parametrize(("form", "value"), [("none", -0.158655), ("tanh", -0.158808)])
def test_gelu(form, value):
    check(
        [node("Gelu", "x", "y", approximate=form)],
        {"x": F32([-1, 30, -30])},
        expected=lambda x: [[value, 30, 0]],
        tolerance=1e-7,
    )


def test_float16_is_stored_narrow_and_summed_wide():
    x, w = np.ones((1, 4096), np.float16), np.ones((4096, 3), np.float16)
    check([node("MatMul", "x w", "y")], {"x": x}, {"w": w}, expected=lambda x: [np.full((1, 3), 4096)], tolerance=0)


# ---- Rows ----

ROWS = [(5, 3, 1), (1, 1, 1), (300, 33, 1), (2, 1000, 1), (3, 70, 19), (1, 3000, 2), (1, 70000, 1), (1, 40000, 17)]


@pytest.mark.parametrize(("op", "answer"), [("ReduceMean", np.mean), ("ReduceMax", np.max), ("ArgMin", np.argmin)])
def test_reductions(op, answer):
    axes = {"axis": 1} if op == "ArgMin" else {"axes": [1]}
    check(
        [node(op, "x", "y", keepdims=0, **axes)],
        feeds(*ROWS),
        expected=lambda x: [answer(x.astype(np.float64), 1)],
        opset=13,
    )


def test_a_reduction_over_axes_apart_takes_in_what_comes_before_and_after():
    nodes = [node("Exp", "x", "e"), node("ReduceSum", "e axes", "s"), node("Sqrt", "s", "y")]
    check(
        nodes,
        feeds((4, 5, 6, 7), (1, 5, 6, 1), (0, 2, 3, 4)),
        {"axes": ints(0, 2)},
        kinds=["reduction"],
        expected=lambda x: [np.sqrt(np.exp(x).sum((0, 2), keepdims=True))],
    )


def test_a_long_sum_keeps_its_accuracy():
    x = np.full(1 << 23, 0.1, F32)
    check([node("ReduceSum", "x", "y")], {"x": x}, expected=lambda x: [[x.sum(dtype=np.float64)]])


def test_softmax():
    masked = random(4, 9, 1)
    masked[0], masked[1, 3:], masked[2, 4] = -np.inf, -np.inf, np.nan
    check(
        [node("Softmax", "x", "y", axis=1)],
        [*feeds(*ROWS[:-1]), {"x": masked}],
        kinds=["softmax"],
        expected=lambda x: [softmax(x, 1)],
    )


@pytest.mark.parametrize("width", [8, 1000, 40000])
def test_layer_norm_with_a_residual(width):
    scale, bias = random(width, seed=1), random(width, seed=2)
    nodes = [node("Add", "x skip", "sum"), node("LayerNormalization", "sum scale bias", "y")]
    x = np.stack([np.full(width, 1234.1, F32), 1000 + random(width), random(width)])
    feed = {"x": x, "skip": np.zeros_like(x)}
    session = open_on_gpu(any_shapes(nodes, feed, {"scale": scale, "bias": bias}))
    (y,) = session.run(None, feed)
    centred = x - x.mean(1, np.float64, keepdims=True)
    wanted = centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * scale + bias
    np.testing.assert_array_equal(y[0], bias)
    assert_close(y[1], wanted[1], 1e-4)
    assert_close(y[2], wanted[2])
    assert width > 1000 or step_kinds(session, feed) == ["normalisation"]


# ---- Products ----


def test_products_of_any_shape():
    shapes = [
        ((70, 33), (33, 131)),
        ((3, 1), (1, 3)),
        ((2, 1, 65, 17), (3, 17, 5)),
        ((4, 9, 16), (16, 64)),
        ((1, 300), (300, 70)),
        ((40,), (3, 40, 7)),
        ((5, 40), (40,)),
        ((3, 0), (0, 4)),
    ]
    check(
        [node("MatMul", "a b", "y")],
        [{"a": random(*a), "b": random(*b, seed=1)} for a, b in shapes],
        expected=lambda a, b: [a.astype(np.float64) @ b],
    )


def test_a_product_takes_in_its_bias_activation_and_residual():
    nodes = [
        node("Gemm", "x w b", "p", alpha=0.5),
        node("Sigmoid", "p", "g"),
        node("Mul", "g p", "s"),
        node("Add", "s x", "y"),
    ]
    session = check(nodes, feeds((1, 50), (37, 50)), {"w": random(50, 50), "b": random(50)}, kinds=["thin product"])
    assert step_kinds(session, {"x": random(37, 50)}) in (
        ["product"],
        ["product", "elements"],
    )  # the second by a library


def test_products_of_one_value_are_merged():
    weights = {f"w{i}": random(40, width, seed=i) for i, width in enumerate([30, 30, 60])} | {
        "b0": random(30),
        "b2": random(60),
    }
    nodes = [
        *(node("MatMul", f"x w{i}", f"p{i}") for i in range(3)),
        node("Add", "p0 b0", "q"),
        node("Add", "b2 p2", "v"),
        node("Concat", "p1 q", "joined", axis=-1),
        node("Mul", "joined v", "y"),
    ]
    check(nodes, feeds((2, 9, 40), (40,)), weights, kinds=["product", "elements"])


# ---- Attention ----


def attention(q, k, v, mask, guarded):
    weights = softmax(q.astype(np.float64) @ k.swapaxes(-1, -2) * 0.25 + mask)
    return [((np.nan_to_num(weights) if guarded else weights) @ v).transpose(0, 2, 1, 3)]


@pytest.mark.parametrize(("guarded", "group_size"), [(False, None), (True, None), (True, 32)])
def test_attention(guarded, group_size):
    guard = [node("IsNaN", "p", "bad"), node("Where", "bad zero p", "w")] if guarded else [node("Identity", "p", "w")]
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("Mul", "half q", "qs"),
        node("MatMul", "qs kt", "s"),
        node("Div", "s two", "scaled"),
        node("Add", "scaled mask", "masked"),
        node("Softmax", "masked", "p"),
        *guard,
        node("MatMul", "w v", "o"),
        node("Transpose", "o", "y", perm=[0, 2, 1, 3]),
    ]
    cases = []
    for heads, queries, keys, depth, width in [
        (3, 19, 150, 16, 16),
        (3, 70, 64, 80, 72),
        (3, 5, 3, 4, 3),
        (1, 1, 70, 8, 8),
    ]:
        mask = np.where(random(2, 1, queries, keys) > 0.5, -np.inf, 0).astype(F32)
        mask[1, 0, -1] = [0, *[-10000] * (keys - 1)]
        mask[0, 0, 0], mask[1, 0, 0, :-1] = -np.inf, -np.inf  # every key, and all but the last
        sizes = {"q": (heads, queries, depth), "k": (1, keys, depth), "v": (heads, keys, width)}
        cases.append({name: random(2, *size, seed=ord(name)) for name, size in sizes.items()} | {"mask": mask})
    options = {"opencl.group_size": group_size} if group_size and GPU == "opencl" else {}
    weights = {"half": F32(0.5), "two": F32(2), "zero": F32(0)}
    check(
        nodes,
        cases[: 3 if group_size else 4],
        weights,
        kinds=["attention"],
        expected=lambda **feed: attention(**feed, guarded=guarded),
        **options,
    )


# ---- Windows ----


@pytest.mark.parametrize(
    ("op", "w", "attributes", "kind"),
    [
        ("Conv", (20, 6, 3, 2), {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}, "product"),
        ("Conv", (18, 3, 3, 3), {"group": 2, "pads": [0, 1, 1, 1]}, "product"),
        ("Conv", (12, 1, 3, 3), {"group": 6, "strides": [2, 2], "pads": [1, 1, 1, 1]}, "elements"),
        ("ConvTranspose", (6, 9, 3, 4), {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 2]}, "product"),
    ],
)
def test_a_convolution_takes_in_its_bias_and_activation(op, w, attributes, kind):
    nodes = [node(op, "x w b", "c", **attributes), node("HardSwish", "c", "y")]
    channels = w[0] if op == "Conv" else 2 * w[1]
    check(nodes, feeds((2, 6, 17, 13), (1, 6, 9, 20)), {"w": random(*w), "b": random(channels)}, kinds=[kind])


# ---- Indices from data ----


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND", "ScatterND"])
def test_an_index_out_of_range_is_an_error_and_the_next_run_is_right(op):
    def feed(index):
        updates = {"updates": random(2, 1, seed=1)} if op == "ScatterND" else {}
        return {"x": random(5, 1), "at": ints(-4, index).reshape(2, 1)} | updates

    session = check([node(op, list(feed(0)), "y", name="pick")], feed(4))
    right = session.run(None, feed(4))
    for index in (5, -6, 2**32 + 1, -(2**63)):
        with pytest.raises(ferrule.InvalidArgumentError, match=f"'pick'.*index {index} is out of range for size 5"):
            session.run(None, feed(index))
        assert_close(session.run(None, feed(4)), right, 0)


def test_no_index_is_in_range_of_nothing():
    feed = {"x": random(0, 3), "at": ints(0)}
    with pytest.raises(ferrule.InvalidArgumentError, match="index 0 is out of range for size 0"):
        open_on_gpu(any_shapes([node("Gather", "x at", "y")], feed)).run(None, feed)

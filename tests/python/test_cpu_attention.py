"""Attention on `cpu`, as different exporters spell it, against ONNX Runtime's unfused graph or float64 NumPy."""

import itertools

import numpy as np
import pytest
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

pytestmark = pytest.mark.parametrize("isa", CPU_ISAS)

CONSTANTS = {"root": np.float32(0.6), "four": np.float32(4), "zero": np.float32(0), "low": np.float32(-1e4)}
SCORES = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2]), node("MatMul", "q kt", "s")]
WEIGH = [node("Softmax", "t", "p", axis=-1), node("MatMul", "p v", "y")]


def check(nodes, feed, isa, weights=None, outputs="y"):
    """Compares with ONNX Runtime, and returns the kinds of step that ran."""
    model = make_model(nodes, feed, outputs, CONSTANTS | (weights or {}))
    session = open_session(model, cpu_isa=isa, threads=2)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    return [step["kind"] for step in session.trace(feed)]


def heads(rows=9, keys=21, depth=12, width=16, shared=4):
    return {
        "q": random(2, 4, rows, depth),
        "k": random(2, shared, keys, depth, seed=1),
        "v": random(2, shared, keys, width, seed=2),
    }


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (1, 129, 64, 64), (17, 16, 5, 80), (101, 70, 32, 33), (50, 1100, 8, 8), (790, 270, 3, 5)]
)
def test_sizes(isa, sizes):
    assert check([*SCORES, node("Div", "s four", "t"), *WEIGH], heads(*sizes), isa) == ["attention"]


@pytest.mark.parametrize("shape", [(), (21,), (9, 1), (2, 1, 1, 21), (4, 9, 21)])
@pytest.mark.parametrize("form", ["add", "keep", "fill"])
def test_masks(isa, shape, form):
    masking = {
        "add": node("Add", "mask u", "t"),
        "keep": node("Where", "mask u low", "t"),
        "fill": node("Where", "mask low u", "t"),
    }[form]
    mask = np.asarray(random(*shape) if form == "add" else random(*shape) > 0)
    assert check([*SCORES, node("Mul", "s root", "u"), masking, *WEIGH], heads() | {"mask": mask}, isa) == ["attention"]


def test_heads_split_and_joined_without_copies(isa):
    nodes = [node("Reshape", f"{name}0 split", f"{name}1") for name in "qkv"]
    nodes += [node("Transpose", f"{name}1", name, perm=[0, 2, 1, 3]) for name in "qkv"]
    nodes += [
        node("Reshape", "k stacked", "k3"),
        node("Transpose", "k3", "k4", perm=[0, 2, 1]),
        node("Reshape", "k4 turned", "kt"),
        node("Mul", "q root", "qs"),
        node("Mul", "kt root", "ks"),
        node("MatMul", "qs ks", "t"),
        node("Softmax", "t", "p"),
        node("IsNaN", "p", "nan"),
        node("Where", "nan zero p", "guarded"),
        node("MatMul", "guarded v", "o"),
        node("Transpose", "o", "ot", perm=[0, 2, 1, 3]),
        node("Reshape", "ot joined", "y"),
    ]
    shapes = {"split": [2, 7, 3, 8], "stacked": [6, 7, 8], "turned": [2, 3, 8, 7], "joined": [2, 7, 24]}
    feed = {f"{name}0": random(2, 7, 24, seed=i) for i, name in enumerate("qkv")}
    assert check(nodes, feed, isa, {name: np.array(shape) for name, shape in shapes.items()}) == ["attention"]


def test_grouped_heads_are_not_copied(isa):
    nodes = []
    for name in "kv":
        nodes += [
            node("Unsqueeze", f"{name}0 two", f"{name}1"),
            node("Expand", f"{name}1 repeats", f"{name}2"),
            node("Reshape", f"{name}2 full", name),
        ]
    shapes = {"two": np.array([2]), "repeats": np.array([1, 1, 2, 1, 1]), "full": np.array([2, 4, 21, 16])}
    feed = {name + "0" * (name != "q"): value for name, value in heads(depth=16, shared=2).items()}
    assert check([*nodes, *SCORES, node("Mul", "s root", "t"), *WEIGH], feed, isa, shapes) == ["attention"]


def test_one_head_broadcast_to_all(isa):
    assert check([*SCORES, node("Mul", "s root", "t"), *WEIGH], heads(shared=1), isa) == ["attention"]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ([node("Mul", "s root", "t"), *WEIGH], "y p"),
        ([node("Mul", "s root", "t"), *WEIGH], "y s"),
        ([node("Div", "four s", "t"), *WEIGH], "y"),
        ([node("Softmax", "s", "p", axis=2), WEIGH[1]], "y"),
    ],
)
def test_near_misses_are_not_fused(isa, nodes, outputs):
    feed = {name: abs(value) for name, value in heads().items()}
    assert "attention" not in check([*SCORES, *nodes], feed, isa, outputs=outputs)


def test_scales_whose_product_would_overflow(isa):
    names = ["s", *(f"s{i}" for i in range(7)), "t"]
    nodes = [node("Mul", [name, "large"], [result]) for name, result in itertools.pairwise(names)]
    feed = {name: value * np.float32(1 if name == "v" else 1e-19) for name, value in heads().items()}
    feed["q"], feed["k"] = abs(feed["q"]) + np.float32(2e-19), abs(feed["k"]) + np.float32(2e-19)
    check([*SCORES, *nodes, *WEIGH], feed, isa, {"large": np.float32(2**17)})


@pytest.mark.parametrize("axes", ["bh{}d", "b{}hd"])
def test_spelled_with_einsum(axes, isa):
    rows, others = axes.format("i"), axes.format("j")
    nodes = [
        node("Einsum", "q k", "s", equation=f"{rows},{others}->bhij"),
        node("Div", "s four", "t"),
        node("Softmax", "t", "p", axis=-1),
        node("Einsum", "p v", "y", equation=f"bhij,{others}->{rows}"),
    ]
    feed = {name: random(2, 5, 9, 16, seed=seed) for seed, name in enumerate("qkv")}
    assert "attention" in check(nodes, feed, isa)


LOWEST = np.finfo(np.float32).min


def in_float64(q, k, v, mask):
    """Adds the mask in float32, where a huge one swallows the score as it does in the graph."""
    with np.errstate(invalid="ignore", over="ignore"):
        scores = ((q.astype(np.float64) @ k.swapaxes(2, 3)).astype(np.float32) + mask).astype(np.float64)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = (weights / weights.sum(-1, keepdims=True)).astype(np.float32).astype(np.float64)
        return (weights[..., None] * v[:, :, None]).sum(-2)


def run_masked(feed, isa, threads=2):
    model = make_model([*SCORES, node("Add", "s mask", "t"), *WEIGH], feed, "y")
    return open_session(model, cpu_isa=isa, threads=threads).run(None, feed)[0]


def causal_feed(low, padding=0, length=200):
    seen = np.tri(length, dtype=bool) & (np.arange(length) >= padding)
    feed = {name: random(1, 2, length, 8, seed=seed) for seed, name in enumerate("qkv")}
    return feed | {"mask": np.where(seen, 0, low).astype(np.float32)}


@pytest.mark.parametrize("low", [-np.inf, LOWEST, -1e9])
@pytest.mark.parametrize("padding", [0, 70, 200])
def test_masked_blocks_keep_their_meaning(isa, low, padding):
    """The padding's own queries see no key, so they give NaN or an average over all keys, later ones included."""
    feed = causal_feed(low, padding)
    assert_close(run_masked(feed, isa), in_float64(**feed))


def test_a_long_causal_mask(isa):
    """Late rows weigh their first keys without a running maximum, and the keys under the mask's edge with one."""
    feed = causal_feed(LOWEST, length=600)
    assert_close(run_masked(feed, isa), in_float64(**feed))


@pytest.mark.parametrize("low", [-np.inf, LOWEST])
@pytest.mark.parametrize(("name", "value"), [("k", np.nan), ("k", np.inf), ("v", np.nan), ("v", np.inf)])
def test_a_masked_block_lets_strange_numbers_through(isa, low, name, value):
    feed = causal_feed(low)
    feed[name][0, 1, 190, 3] = value
    y = run_masked(feed, isa)
    assert np.isnan(y[0, 1, :64]).any()
    assert_close(y, in_float64(**feed))


def test_a_huge_key_outweighs_a_finite_mask(isa):
    feed = causal_feed(-1e4)
    feed["q"], feed["k"][:, :, 190] = abs(feed["q"]), 1e5
    np.testing.assert_array_equal(run_masked(feed, isa)[:, :, 0], feed["v"][:, :, 190])


# The keys that each row of a batch keeps: padding on either side, short and long holes, one key, and none.
KEPT = [np.r_[:45], np.r_[263:300], np.r_[3:9, 12:70, 150:153, 290:297], np.r_[:300], np.r_[256:257], np.r_[:0]]


def padded_feed(low, mask_rows):
    mask = np.full((len(KEPT), 1, mask_rows, 300), low, np.float32)
    for row, kept in zip(mask, KEPT, strict=True):
        row[..., kept] = 0
    feed = {name: random(len(KEPT), 2, 300, 8, seed=seed) for seed, name in enumerate("kv")}
    return feed | {"q": random(len(KEPT), 2, 37, 8, seed=2), "mask": mask}


@pytest.mark.parametrize("low", [-np.inf, LOWEST, -1e9, -6])
@pytest.mark.parametrize("mask_rows", [1, 37])
def test_padded_keys_keep_their_meaning(isa, low, mask_rows):
    feed = padded_feed(low, mask_rows)
    assert_close(run_masked(feed, isa), in_float64(**feed))


@pytest.mark.parametrize("mask_rows", [1, 37])
@pytest.mark.parametrize(("name", "value"), [("k", np.nan), ("k", -np.inf), ("k", 1e12), ("v", np.inf), ("q", 1e12)])
def test_padded_keys_let_strange_numbers_through(isa, mask_rows, name, value):
    feed = padded_feed(-1e9, mask_rows)
    feed[name][:, 1, 20 if name == "q" else 100, 3] = value
    assert_close(run_masked(feed, isa), in_float64(**feed))


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("levels", [(0, 0, 0), (-25, 0, 25), (-60, -60, -60), (0, 100, 0), (20, -200, 75), (-90, 0, 0)])
def test_small_weights_survive_at_any_level_of_scores(isa, threads, levels):
    """Each third of the keys has its own level. The only value that is not 0 has a weight of about e^-90."""
    k, v = np.repeat(np.float32(levels), 512).reshape(1, 1, -1, 1), np.zeros((1, 1, 1536, 1), np.float32)
    k[0, 0, 5], v[0, 0, 5] = max(levels) - 85, 1e30
    feed = {"q": np.ones((1, 1, 30, 1), np.float32), "k": k, "v": v, "mask": np.zeros(1, np.float32)}
    weights = np.exp(k.astype(np.float64).ravel() - max(levels))
    np.testing.assert_allclose(run_masked(feed, isa, threads), 1e30 * weights[5] / weights.sum(), 1e-4)


@pytest.mark.parametrize("level", [0, -30, -60])
def test_a_weight_of_zero_hides_a_huge_value(isa, level):
    k, v = np.full((1, 1, 200, 1), level, np.float32), np.zeros((1, 1, 200, 1), np.float32)
    k[0, 0, 50:150], v[0, 0, 50:150] = -500, 3e38
    feed = {"q": np.ones((1, 1, 30, 1), np.float32), "k": k, "v": v, "mask": np.zeros(1, np.float32)}
    np.testing.assert_array_equal(run_masked(feed, isa), 0)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("threads", [1, 2, 16])
def test_scores_that_keep_rising_with_huge_values(isa, rows, threads):
    """Each block of keys rescales the sums before it, and unnormalised weights would make them overflow."""
    q, k = np.ones((1, 3, rows, 80), np.float32), np.zeros((1, 3, 1500, 80), np.float32)
    k[..., 0] = np.linspace(-100, 100, 1500)
    for size in (1, 1e37):
        feed = {"q": q, "k": k, "v": random(1, 3, 1500, 8) * np.float32(size), "mask": np.zeros(1, np.float32)}
        assert_close(run_masked(feed, isa, threads), in_float64(**feed))


@pytest.mark.parametrize("length", [3, 100])
def test_grouped_attention_keeps_a_nan_from_earlier_queries(isa, length):
    feed = {name: random(1, length, 32 if name == "q" else 16, seed=seed) for seed, name in enumerate("qkv")}
    feed |= {"last": np.int32([length - 1]), "total": np.int32([length])}
    inputs = ["q", "k", "v", "", "", "last", "total"]
    attention = node("GroupQueryAttention", inputs, "y pk pv", domain="com.microsoft", num_heads=2, kv_num_heads=1)
    model = make_model([attention], feed, "y pk pv")
    expected = run_onnxruntime(model, feed)[0]
    feed["v"][0, -1] = expected[0, -1] = np.nan
    assert_close(open_session(model, cpu_isa=isa).run(["y"], feed)[0], expected)

"""MatMulNBits on `cpu`: its input rounded to 8 bits at accuracy level 4, and nodes that share a step."""

import ml_dtypes
import numpy as np
import pytest
from cpu_support import laid_out, run_cpu
from lowbit_layers import Layer
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime, run_whole

# Each instruction set with its dot product, where the processor has one, and without.
MACHINES = [(isa, 1 + 2 * (not vnni), vnni) for isa in CPU_ISAS for vnni in (True, False) if vnni or isa != "portable"]
KINDS = {0: "low-bit dense", 4: "low-bit dense int8"}


def on_each_machine(model, feed, kinds=None):
    for isa, threads, vnni in MACHINES:
        got, used = run_cpu(model, feed, isa, threads, vnni=vnni)
        assert kinds is None or used == kinds, used
        yield got


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "block"),
    [(1, 96, 80, 32), (2, 70, 17, 16), (3, 5, 1, 16), (5, 700, 33, 256), (10, 130, 64, 64), (151, 300, 70, 128)],
)
def test_level_4_rounds_the_input_by_block(bits, zeros, rows, depth, columns, block):
    layer = Layer("y", depth, columns, bits, block, zeros=zeros, bias=rows % 2 == 1)
    a = random(rows, depth) * np.exp(random(1, depth, seed=1))
    model, feed = laid_out([layer.node], {"a": a}, "y", layer.weights, "gaps", 21)
    for got in [*on_each_machine(model, feed, [KINDS[4]]), run_whole("reference", model, feed)]:
        assert_close(got, [layer(a)], 2e-6)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [16, 32, 128])
def test_level_4_is_as_accurate_as_onnxruntime(bits, block):
    layer, a = Layer("y", 512, 96, bits, block), random(40, 512) ** 3
    (ours,), (theirs,) = run_cpu(layer.model(a), {"a": a})[0], run_onnxruntime(layer.model(a), {"a": a})
    exact = a @ layer.matrix.T
    assert 0 < np.linalg.norm(ours - exact) <= 1.01 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize(("bits", "level"), [(4, 0), (4, 15), (8, 0), (8, 255)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_saturate(bits, level, sign):
    layer, a = Layer("y", 512, 40, bits, 256), np.full((7, 512), sign * 127, np.float32)
    layer.levels[:], layer.scales[:] = level, 1
    for (got,) in on_each_machine(layer.model(a), {"a": a}):
        np.testing.assert_array_equal(got, np.full((7, 40), 512 * sign * 127 * (level - 2 ** (bits - 1))))


@pytest.mark.parametrize("bits", [4, 8])
def test_an_answer_depends_on_neither_the_dot_product_nor_the_other_rows(bits):
    layer, a = Layer("y", 200, 50, bits, 64, zeros=True), random(100, 200)
    for isa in CPU_ISAS:
        (all_rows,), _ = run_cpu(layer.model(a), {"a": a}, isa, 2)
        for rows in (1, 5):
            (few,), _ = run_cpu(layer.model(a[:rows]), {"a": a[:rows]}, isa, vnni=False)
            np.testing.assert_array_equal(few, all_rows[:rows])


@pytest.mark.parametrize("block", [16, 32, 128])
def test_a_nan_or_an_infinity_spoils_only_its_row(block):
    layer, a = Layer("y", 200, 40, block=block), random(9, 200)
    a[6], a[7], a[8, :128] = 1e-42, a[7] * 1e30, 0
    spoilt = a.copy()
    spoilt[0, 0], spoilt[2, 199], spoilt[3, 77], spoilt[5] = np.nan, np.inf, -np.inf, 0
    spoilt[5, 40] = np.nan
    model, feed = layer.model(a), {"a": spoilt}
    for (got,) in [*on_each_machine(model, feed), run_whole("reference", model, feed)]:
        assert np.isnan(got[[0, 2, 3, 5]]).all()
        assert np.abs(got[6]).max() < 1e-37
        for row in (1, 4, 7, 8):
            assert_close(got[row], layer(a[row : row + 1])[0], 2e-6)


@pytest.mark.parametrize("case", ["level 3", "float zero points", "long blocks"])
def test_the_input_is_not_rounded_otherwise(case):
    layer = Layer("y", 512, 20, block=512 if case == "long blocks" else 32, level=4 - (case == "level 3"), zeros=True)
    a, weights = random(3, 512), layer.weights
    if case == "float zero points":
        weights["y_zeros"] = layer.zeros.astype(np.float32)
    model = make_model([layer.node], {"a": a}, "y", weights)
    for got in (run_cpu(model, {"a": a})[0], run_whole("reference", model, {"a": a})):
        assert_close(got, [a @ layer.matrix.T], 2e-6)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("scales", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, 7, 20])
def test_scales_that_fit_in_16_bits(level, scales, rows):
    layer, a = Layer("y", 256, 70, level=level, zeros=True, scales=scales), random(rows, 256)
    for got in on_each_machine(layer.model(a), {"a": a}, [KINDS[level]]):
        assert_close(got, [layer(a)], 2e-6)


def test_scales_take_16_bits_only_if_all_of_them_fit():
    layer, a = Layer("y", 2048, 384, scales=ml_dtypes.bfloat16), random(1, 2048)
    sizes = []
    for last in (1, 1 + 2**-20):
        layer.scales[-1, -1] = last
        session = open_session(layer.model(a))
        assert_close(session.run(None, {"a": a}), [layer(a)], 2e-6)
        sizes.append(session.stats()["prepared_bytes"])
    assert sizes[1] - sizes[0] == 2 * layer.scales.size


def test_float16_model():
    layer, a = Layer("y", 2048, 40, bias=True, scales=np.float16), random(5, 2048, dtype=np.float16)
    layer.bias = layer.bias.astype(np.float16)
    weights = layer.weights | {"y_scales": layer.scales.astype(np.float16)}
    for (got,) in on_each_machine(make_model([layer.node], {"a": a}, "y", weights), {"a": a}):
        assert got.dtype == np.float16
        assert_close(got, layer(a), 1e-3)


def test_the_stand_in_shares_the_engine_s_weights_and_answer():
    layer, a = Layer("y", 256, 64), random(3, 256)
    strict, lazy = (open_session(layer.model(a), compile_mode=mode) for mode in ("strict", "frozen"))
    np.testing.assert_array_equal(lazy.run(None, {"a": a}), strict.run(None, {"a": a}))
    assert lazy.stats()["stand_in_runs"] == 1
    assert lazy.stats()["prepared_bytes"] == strict.stats()["prepared_bytes"]


# ---- Siblings ----


def check_layers(layers, nodes, feed, expected, kinds):
    weights = {name: array for layer in layers for name, array in layer.weights.items()}
    model = make_model([layer.node for layer in layers] + nodes, feed, list(expected), weights)
    for got in on_each_machine(model, feed, kinds):
        assert_close(got, list(expected.values()))


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("rows", [1, 8, 150])
def test_siblings_share_a_step(level, rows):
    q, k = Layer("q", 200, 530, level=level, bias=True), Layer("k", 200, 33, level=level, zeros=True)
    v = Layer("v", 200, 64, level=level, scales=np.float16)
    feed = {"a": random(rows, 200), "skip": random(rows, 64)}
    expected = {"q": q(feed["a"]), "k": k(feed["a"]), "y": v(feed["a"]) + feed["skip"]}
    check_layers([q, k, v], [node("Add", "v skip", "y")], feed, expected, [KINDS[level]])


def test_siblings_that_are_unlike_or_too_many_take_more_steps():
    unlike = [Layer("p", 64, 9, level=0), Layer("q", 64, 9, bits=8), Layer("r", 64, 9, block=16)]
    layers, a = [Layer(name, 64, 9) for name in "stuvw"] + unlike, random(2, 64)
    expected = {layer.name: layer(a) for layer in layers}
    check_layers(layers, [], {"a": a}, expected, [KINDS[level] for level in (4, 4, 0, 4, 4)])


def swish(x):
    return x / (1 + np.exp(-x))


SWISH = [node("Sigmoid", "gate", "sigmoid"), node("Mul", "gate sigmoid", "active")]


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("rows", "order"), [(1, 1), (7, -1), (150, 1)])
def test_a_gated_linear_unit_is_one_step(level, rows, order):
    gate, up, a = Layer("gate", 100, 210, level=level), Layer("up", 100, 210, level=level, bias=True), random(rows, 100)
    nodes = [*SWISH, node("Mul", ["active", "up"][::order], "y")]
    check_layers([gate, up][::order], nodes, {"a": a}, {"y": swish(gate(a)) * up(a)}, [KINDS[level]])


@pytest.mark.parametrize(("columns", "outputs"), [(40, ["y", "up"]), (40, ["y", "active"]), (1, ["y"])])
def test_a_factor_that_is_needed_or_broadcast_is_not_absorbed(columns, outputs):
    gate, up, a = Layer("gate", 64, 40), Layer("up", 64, columns), random(3, 64)
    values = {"y": swish(gate(a)) * up(a), "up": up(a), "active": swish(gate(a))}
    nodes = [*SWISH, node("Mul", "active up", "y")]
    check_layers([gate, up], nodes, {"a": a}, {name: values[name] for name in outputs}, [KINDS[4], "elementwise"])


def test_siblings_that_are_added_together():
    p, q, a = Layer("p", 64, 40), Layer("q", 64, 40), random(3, 64)
    check_layers([p, q], [node("Add", "p q", "y")], {"a": a}, {"y": p(a) + q(a)}, [KINDS[4], "elementwise"])


# ---- A norm before them ----

NORMS = {
    "rms": [node("RMSNormalization", "x gamma", "a", epsilon=1e-3)],
    "layer": [node("LayerNormalization", "x gamma beta", "a", epsilon=1e-3)],
    "spelled out": [
        node("Pow", "x two", "squares"),
        node("ReduceMean", "squares last", "mean"),
        node("Add", "mean epsilon", "variance"),
        node("Sqrt", "variance", "root"),
        node("Div", "x root", "unit"),
        node("Mul", "gamma unit", "a"),
    ],
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("rows", [1, 83])
def test_a_norm_is_part_of_the_step_that_rounds_its_result(norm, rows):
    p, q = Layer("p", 200, 300), Layer("q", 200, 20)
    weights = p.weights | q.weights | {"gamma": random(200), "beta": random(200, seed=1), "last": np.array([-1])}
    weights |= {"two": np.float32(2), "epsilon": np.float32(1e-3)}
    fused, apart = (
        laid_out([*NORMS[norm], p.node, q.node], {"x": random(1, rows, 200) + 1}, outputs, weights, "gaps", 23)
        for outputs in ("p q", "a p q")
    )
    for got, (a, *expected) in zip(on_each_machine(*fused, [KINDS[4]]), on_each_machine(*apart), strict=True):
        assert_close(got, expected, 0)
        assert_close(got, [p(a[0])[None], q(a[0])[None]])
    assert_close(a, run_onnxruntime(*apart)[0])


@pytest.mark.parametrize("other", [{"level": 0}, {"block": 64}])
def test_a_norm_with_unlike_readers_has_its_own_step(other):
    p, q, feed = Layer("p", 128, 30), Layer("q", 128, 20, **other), {"x": random(3, 128)}
    model = make_model([*NORMS["rms"], p.node, q.node], feed, "p q", p.weights | q.weights | {"gamma": random(128)}, 23)
    got, kinds = run_cpu(model, feed)
    assert kinds[0] == "rms_norm"
    assert_close(got, run_whole("reference", model, feed))

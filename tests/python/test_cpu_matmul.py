"""Matrix products on `cpu`: every tile shape, blocking, and what the epilogue may and may not absorb."""

import numpy as np
import pytest
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

pytestmark = pytest.mark.parametrize("isa", CPU_ISAS)


def check(nodes, feed, weights, isa, outputs="y", threads=1):
    """Compares with ONNX Runtime, and returns the kinds of step that ran."""
    model = make_model(nodes, feed, outputs, weights)
    session = open_session(model, cpu_isa=isa, threads=threads)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    return [step["kind"] for step in session.trace(feed)]


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


@pytest.mark.parametrize("columns", [1, 3, 8, 15, 16, 17, 33, 48, 64, 65, 80, 200])
def test_every_tile_is_exact_on_small_integers(isa, columns):
    w, bias = small_integers(37, columns), small_integers(columns)
    nodes = [node("MatMul", "x w", "p"), node("Add", "p bias", "y")]
    model = make_model(nodes, {"x": (np.float32, ["rows", 37])}, "y", {"w": w, "bias": bias})
    session = open_session(model, cpu_isa=isa)
    for rows in [*range(1, 19), 97, 400]:
        x = small_integers(rows, 37)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x.astype(np.float64) @ w + bias)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 2100, 700), (13, 2100, 130), (601, 70, 50), (290, 1100, 330)]
)
def test_blocked_product_finishes_once(isa, threads, rows, depth, columns):
    nodes = [node("Gemm", "x w b", "p", transB=1), node("Add", "p r", "s"), node("Relu", "s", "y")]
    feed = {"x": random(rows, depth), "r": random(rows, columns)}
    assert check(nodes, feed, {"w": random(columns, depth), "b": random(columns)}, isa, threads=threads) == ["dense"]


ACTIVATIONS = [
    ("Relu", {}),
    ("LeakyRelu", {"alpha": 0.3}),
    ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
    ("HardSwish", {}),
    ("Sigmoid", {}),
    ("Tanh", {}),
    ("Gelu", {}),
    ("Gelu", {"approximate": "tanh"}),
]


@pytest.mark.parametrize(("op", "attributes"), ACTIVATIONS)
@pytest.mark.parametrize("residual_first", [False, True])
def test_activation_and_residual_keep_their_order(isa, op, attributes, residual_first):
    nodes = [node("MatMul", "x w", "p"), node("Mul", "p scale", "q"), node("Sub", "q shift", "s")]
    if residual_first:
        nodes += [node("Add", "r s", "t"), node(op, "t", "y", **attributes)]
    else:
        nodes += [node(op, "s", "t", **attributes), node("Add", "t r", "y")]
    weights = {"w": random(9, 83), "scale": random(83), "shift": random(1, 83)}
    assert check(nodes, {"x": random(2, 7, 9), "r": random(2, 7, 83)}, weights, isa) == ["dense"]


@pytest.mark.parametrize(
    ("op", "operands", "shape"),
    [
        ("Add", "p c", (6, 1)),
        ("Add", "p c", (2, 1, 6)),
        ("Sub", "c p", (6,)),
        ("Div", "c p", (6,)),
        ("Mul", "p p", (1,)),
    ],
)
def test_near_misses_of_the_epilogue(isa, op, operands, shape):
    nodes = [node("MatMul", "x w", "p"), node(op, operands, "y")]
    assert len(check(nodes, {"x": random(6, 5)}, {"w": random(5, 6), "c": random(*shape)}, isa)) == 2


def test_an_exported_product_is_not_overwritten(isa):
    nodes = [node("MatMul", "x w", "p"), node("Relu", "p", "y")]
    check(nodes, {"x": random(6, 5)}, {"w": random(5, 6)}, isa, outputs="p y")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (3, 5, 7)),
        ((2, 3, 5), (5,)),
        ((2, 1, 4, 5), (3, 5, 32)),
        ((4, 5), (1, 1, 5, 7)),
        ((3, 200, 300), (3, 300, 70)),
        ((3, 1, 600), (600, 64)),
    ],
)
@pytest.mark.parametrize("constant", ["", "a", "b"])
def test_broadcast_and_vector_operands(isa, left, right, constant):
    values = {"a": random(*left), "b": random(*right, seed=1)}
    weights = {constant: values.pop(constant)} if constant else {}
    assert check([node("MatMul", "a b", "y")], values, weights, isa, threads=2) in (["dense"], ["matmul"])


@pytest.mark.parametrize("transposes", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("term", [(), (7,), (4, 1), (4, 7)])
@pytest.mark.parametrize("constant", [False, True])
def test_gemm_forms(isa, transposes, term, constant):
    a, b = random(4, 5), random(5, 7)
    feed = {"a": a.T.copy() if transposes[0] else a}
    rest = {"b": b.T.copy() if transposes[1] else b, "c": random(*term)}
    gemm = node("Gemm", "a b c", "y", transA=transposes[0], transB=transposes[1], alpha=0.5, beta=1.0 + constant)
    check([gemm], feed if constant else feed | rest, rest if constant else {}, isa)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_are_packed_through_transpose_and_cast(isa, dtype):
    nodes = [node("Cast", "w", "wide", to=1), node("Transpose", "wide", "t"), node("MatMul", "x t", "y")]
    assert check(nodes, {"x": random(9, 70)}, {"w": random(90, 70, dtype=dtype)}, isa) == ["dense"]


@pytest.mark.parametrize("form", ["MatMul", "Gemm"])
def test_a_long_product_of_constants_is_computed_once(isa, form):
    table, w, b, x = random(515, 490), random(490, 403, seed=1), random(403), random(3, 515)
    if form == "MatMul":
        nodes = [node("MatMul", "table w", "p"), node("Add", "p b", "keys")]
        weights, x = {"table": table[None], "w": w, "b": b}, x[None]
    else:
        nodes, weights = [node("Gemm", "table w b", "keys", transB=1)], {"table": table, "w": w.T.copy(), "b": b}
    model = make_model([*nodes, node("MatMul", "x keys", "y")], {"x": x}, "y", weights)
    for mode, kinds in {
        "frozen": ["elementwise", "matmul"],
        "strict": ["dense"],
    }.items():  # an engine keeps the sum too
        session = open_session(model, cpu_isa=isa, compile_mode=mode)
        assert_close(session.run(None, {"x": x})[0], x.astype(float) @ (table.astype(float) @ w + b))
        assert [step["kind"] for step in session.trace({"x": x})] == kinds


@pytest.mark.parametrize(
    "left, right", [((70, 3, 1, 9), (3, 9, 37)), ((5, 1, 1, 9), (3, 9, 1)), ((5, 3, 1, 1), (1, 1, 4))]
)
def test_single_rows_by_a_matrix_for_each_head(left, right, isa):
    feed = {"a": random(*left), "b": random(*right), "c": random(left[0], 3, 1, right[-1])}
    check([node("MatMul", "a b", "p"), node("Add", "p c", "y")], feed, {}, isa)


@pytest.mark.parametrize("perm", [[0, 1, 2, 3], [1, 0, 2, 3], [0, 2, 1, 3]], ids=str)
@pytest.mark.parametrize("right", [(9, 37), (5, 1, 9, 37), (1, 1, 9, 37)], ids=str)
@pytest.mark.parametrize("rows", [1, 3, 50])
def test_short_matrices_that_share_a_fed_operand(rows, right, perm, isa):
    stored = random(5, 6, rows, 9).transpose(np.argsort(perm)).copy()
    feed = {"stored": stored, "b": random(*right), "c": random(5, 6, rows, 37)}
    nodes = [node("Transpose", "stored", "a", perm=perm), node("MatMul", "a b", "p"), node("Add", "p c", "y")]
    check(nodes, feed, {}, isa, threads=2)


@pytest.mark.parametrize("rows", [1, 3])
def test_heads_that_share_a_repeated_operand(rows, isa):
    feed = {"a": random(2, 6, rows, 9), "b": random(2, 2, 1, 9, 37)}
    shapes = {"repeated": np.array([2, 2, 3, 9, 37]), "heads": np.array([2, 6, 9, 37])}
    nodes = [node("Expand", "b repeated", "c"), node("Reshape", "c heads", "d"), node("MatMul", "a d", "y")]
    check(nodes, feed, shapes, isa)

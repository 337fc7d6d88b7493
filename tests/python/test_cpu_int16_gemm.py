"""Dense layers at `precision=f16`: block-scaled int16 is at least as accurate as products of float16 operands."""

import ml_dtypes
import numpy as np
import pytest
from cpu_support import guarded, ints
from rounding_support import KERNELS, assert_each_is_near_float16, each_kernel, force, to_bits
from support import CPU_ISAS, make_model, node, open_session

X86 = [isa for isa in CPU_ISAS if isa.startswith("avx")]
M, K, N = 23, 400, 136


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def forced(model, **options):
    """A session whose layers take int16 even where that is not faster."""
    return force(open_session(model, require_full=True, **options), "f16")


def precisions(session, feed):
    return [step.get("precision") for step in session.trace(feed) if step["kind"] == "dense"]


def product(a, b, transposed=False):
    gemm = node("Gemm", "a b", "y", transB=int(transposed))
    return make_model([gemm], {"a": a}, "y", {"b": b.T.copy() if transposed else b})


def multiply(a, b, transposed=False, takes_int16=True, **options):
    session = forced(product(a, b, transposed), **options)
    assert takes_int16 is None or (precisions(session, {"a": a}) == ["f16"]) == takes_int16
    return session.run(None, guarded({"a": a}))[0]


def assert_as_good_as_float16(got, a, b, axes=(0, 1)):
    """In each row and in each column. A norm over few results is noisy, so those get a margin."""
    expected = a.astype(np.float64) @ b.astype(np.float64)
    ours, theirs = got - expected, to_bits(a, 11) @ to_bits(b, 11) - expected
    assert np.linalg.norm(ours) <= np.linalg.norm(theirs)
    terms = np.hypot(np.sqrt(a.astype(np.float64) ** 2 @ b.astype(np.float64) ** 2), expected)
    for axis in axes:
        margin = 1 + 4 / np.sqrt(got.shape[axis])
        assert (np.linalg.norm(ours, axis=axis) <= margin * 3e-4 * np.linalg.norm(terms, axis=axis)).all()


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_the_option_takes_int16_where_it_is_faster(isa):
    feed = {"a": normal(M, K)}
    model = product(feed["a"], normal(K, N))
    for precision in ("f32", "f16", "tf32", "bf16"):
        used = precisions(open_session(model, cpu_isa=isa, precision=precision), feed)
        assert (used == ["f16"]) == (precision != "f32" and isa in X86)


def test_int16_weights_take_half_the_memory_for_every_shape():
    b = normal(512, 256)
    session = forced(make_model([node("MatMul", "a b", "y")], {"a": (np.float32, ["rows", 512])}, "y", {"b": b}))
    for rows in (1, 40, 3):
        session.run(None, {"a": normal(rows, 512)})
    assert session.stats()["prepared_bytes"] < 0.54 * b.nbytes


@pytest.mark.parametrize("mode", ["background", "strict"])
def test_a_row_gets_the_same_answer_in_any_batch(mode):
    a, b = normal(50, K), normal(K, N)
    model = make_model([node("MatMul", "a b", "y")], {"a": (np.float32, ["rows", K])}, "y", {"b": b})
    session = forced(model, compile_mode=mode)
    whole = session.run(None, {"a": a})[0]
    for rows in (1, 5, 16):
        np.testing.assert_array_equal(session.run(None, {"a": a[:rows]})[0], whole[:rows])
    assert session.stats()["prepared_bytes"] < 0.6 * b.nbytes


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    rows = int(rng.choice([1, 2, rng.integers(3, 14), rng.integers(14, 90), rng.integers(90, 500)]))
    inner = int(rng.choice([rng.integers(1, 20), rng.integers(20, 300), 128, 384, rng.integers(1500, 4000)]))
    a, b = normal(rows, inner), normal(inner, int(rng.integers(17, 210)), seed=1)
    results = [multiply(a, b, seed % 2, threads=1 + seed % 3, **kernel) for kernel in KERNELS]
    assert_as_good_as_float16(results[0], a, b)
    for got in results[1:]:  # all instruction sets round alike
        assert np.linalg.norm(got - results[0]) <= 2e-5 * np.linalg.norm(got)


def scaled(x, index, factor):
    x = x.copy()
    x[index] *= np.float32(factor)
    return x


def powers(*shape, span):
    return 10 ** np.random.default_rng(5).uniform(-span, span, shape).astype(np.float32)


def kept(x, share):
    return x * (np.random.default_rng(x.shape).random(x.shape) < share)


A, B, WIDE = normal(M, K), normal(K, N), normal(K, 600)
FEW = np.s_[:, [3, 130, 131, 399]]
# The tests of int8 take these too.
COMMON_OPERANDS = {
    "after a ReLU": (np.maximum(A, 0), B),
    "sparse rows": (kept(A, 0.02), B),
    "one-hot rows": (np.eye(M, K, 120, np.float32) * 1.2345, B),
    "heavy tails": (A**5, B * np.abs(B) ** 0.5),
    "unequal rows": (A * powers(M, 1, span=28), B),
    "unequal columns": (A, B * powers(N, span=18)),
    "unequal features": (A / powers(K, span=4), B * powers(K, 1, span=4)),
    "unequal rows of weights": (A, B * powers(K, 1, span=3)),
    "tiny": (A * 1e-33, B * 1e10),
    "huge": (A * 1e35, B * 1e-30),
    "large means": (A + 1000, B + 30),
}
OPERANDS = {
    "outlying features": (scaled(A, FEW, 300), B),
    "outlying features with small weights": (scaled(A, FEW, 1e4), scaled(B.T, FEW, 1e-4).T),
    "outlying features with no weights": (scaled(A, FEW, 1e7), scaled(B.T, FEW, 0).T),
    "half the features outlying, with no weights": (scaled(A, np.s_[:, ::2], 1e3), scaled(B, np.s_[::2], 0)),
    "nearly all features outlying, with no weights": (scaled(A, np.s_[:, 20:], 1e6), scaled(B, np.s_[20:], 0)),
    "half the features outlying, which some columns ignore": (
        scaled(A, np.s_[:, ::2], 1e3),
        scaled(B, np.s_[::2, ::3], 0),
    ),
    "a row whose one weight is far from the first": (
        A,
        WIDE * (np.arange(K)[:, None] != 9) + np.eye(K, 600, 51, np.float32),
    ),
    "outlying features that some columns ignore": (scaled(A, FEW, 1e5), scaled(B, np.s_[FEW[1], ::3], 0)),
    **COMMON_OPERANDS,
    "pruned weights": (A, kept(B, 0.5)),
    "equal values, whose sums are the largest": (np.full_like(A, -1.0003), np.full_like(B, 1.0003)),
    "weights with outliers": (A, scaled(B, ([0, 7, 200, 399], [0, 70, 70, 135]), 1e4)),
    "a column in which a fifth of the weights drown the rest": (
        scaled(A, np.s_[:, ::5], 0),
        scaled(B, np.s_[::5, 40], 1e4),
    ),
    "outlying weights that meet zeros": (scaled(A, np.s_[:, [7, 399]], 0), scaled(B, ([7, 7, 399], [1, 99, 5]), 1e4)),
}


@pytest.mark.parametrize("case", OPERANDS)
def test_awkward_operands(case):
    a, b = OPERANDS[case]
    # A weight's error follows its block. Where a few features make up the results, a column is judged by a few weights.
    axes = [1] if case == "outlying features" else [0, 1]
    for i, kernel in enumerate(KERNELS):
        assert_as_good_as_float16(multiply(a, np.ascontiguousarray(b), i % 2, **kernel), a, b, axes)


@pytest.mark.parametrize("sentinel", [-9999, 1e7])
@pytest.mark.parametrize(
    ("features", "factor"),
    [([5], 1), ([399], 1e-4), ([3, 300], 1e-8), (range(130, 135), 1e-4), (range(128, 140), 1e-7), (range(120), 0)],
    ids=str,
)
def test_a_sentinel_spoils_no_result_that_hardly_depends_on_it(sentinel, features, factor):
    a, b = A.copy(), scaled(B, np.ix_(features, range(0, N, 31)), factor)
    a[::2, features] = sentinel
    for i, kernel in enumerate(KERNELS):
        got = multiply(a, b, i % 2, threads=1 + i % 3, **kernel)
        assert_each_is_near_float16(got, a.astype(np.float64) @ b, abs(a) @ abs(b))


@pytest.mark.parametrize("rows", [1, 23, 70])
def test_a_sentinel_finds_its_weights_in_every_slice_of_k(rows):
    a, b = normal(rows, 3900), scaled(normal(3900, 150), np.s_[[700, 3899], ::7], 1e-7)
    a[:, 700], a[::2, 3899] = 1e9, -1e9
    for kernel in KERNELS:
        assert_each_is_near_float16(multiply(a, b, **kernel), a.astype(np.float64) @ b, abs(a) @ abs(b))


@each_kernel
def test_values_that_are_not_finite_reach_only_their_own_results(kernel):
    a, b = A.copy(), scaled(scaled(B, ([5, 5, 5], [0, 1, 2]), [0, 1e-9, 1e3]), np.s_[1:5, 1], 1e-11)
    a[1, 5], a[2, 399], a[7, 128], a[8, [0, 300]] = np.inf, np.nan, -np.inf, np.inf
    got, spoiled = multiply(a, b, **kernel), [1, 2, 7, 8]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got[spoiled], np.einsum("ik,kj", a[spoiled], b))
    np.testing.assert_array_equal(np.delete(got, spoiled, 0), np.delete(multiply(A, b, **kernel), spoiled, 0))


UNSUITED = {
    "an infinity": scaled(B, (3, 4), np.inf),
    "a NaN": scaled(B, (399, 135), np.nan),
    "sparse": np.eye(K, N, dtype=np.float32),
    "huge": B * 1e30,
    "subnormal": B * np.float32(1e-40),
    "many outliers": B * np.where(kept(B, 0.02), 1000, 1).astype(np.float32),
}


@pytest.mark.parametrize("case", UNSUITED)
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_that_do_not_suit_stay_float32(case, transposed):
    b = UNSUITED[case]
    expected = open_session(product(A, b, transposed)).run(None, {"a": A})[0]
    np.testing.assert_array_equal(multiply(A, b, transposed, takes_int16=False), expected)


def test_weights_that_do_not_suit_are_held_only_as_float32():
    a, b = normal(1, 512), scaled(normal(512, 2100), (-1, -1), np.inf)
    session = open_session(product(a, b), precision="f16")
    session.run(None, {"a": a})
    assert session.stats()["prepared_bytes"] < 1.02 * b.nbytes


@pytest.mark.parametrize("inner", [96, 3600])
@pytest.mark.parametrize("order", ["Mul", "Relu", "Gelu", "HardSwish", "Add Relu", "Relu Add", "Gelu Add"])
def test_epilogues(order, inner):
    nodes = [node("Gemm", "a b bias", "y0")]
    for i, op in enumerate(order.split()):
        nodes.append(node(op, f"y{i} " + {"Add": "other", "Mul": "bias"}.get(op, ""), f"y{i + 1}"))
    feed = {"a": normal(17, inner), "other": normal(17, 70)}
    weights = {"b": scaled(normal(inner, 70) / inner**0.5, ([2, -1], [69, 0]), 200), "bias": normal(70)}
    model = make_model(nodes, feed, nodes[-1].output[0], weights)
    expected = open_session(model, device="reference").run(None, feed)[0]
    for kernel in KERNELS:
        session = forced(model, **kernel)
        assert [(step["kind"], step["precision"]) for step in session.trace(feed)] == [("dense", "f16")]
        assert np.linalg.norm(session.run(None, guarded(feed))[0] - expected) < 2e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_of_16_bits(dtype):
    b = B.astype(dtype)
    model = make_model([node("Cast", "b", "wide", to=1), node("MatMul", "a wide", "y")], {"a": A}, "y", {"b": b})
    assert_as_good_as_float16(forced(model).run(None, {"a": A})[0], A, b)


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_a_tied_table_is_held_once_and_is_as_accurate_as_float16(isa):
    table = scaled(normal(1013, 301) * powers(301, span=2), ([70, 70, 1012], [3, 300, 128]), 500)
    feed = {"rows": ints(0, 70, -1, 33), "a": normal(2, 301)}
    nodes = [node("Gemm", "a table", "logits", transB=1), node("Gather", "table rows", "y")]
    session = forced(make_model(nodes, feed, "y logits", {"table": table}), cpu_isa=isa)
    rows, logits = session.run(None, feed)
    assert_as_good_as_float16(logits, feed["a"], table.T, axes=[1])
    expected = table[feed["rows"]]
    assert (np.linalg.norm(rows - expected, axis=1) < 2.5e-4 * np.linalg.norm(expected, axis=1)).all()
    assert session.stats()["prepared_bytes"] < 0.55 * table.nbytes


def multiply_computed(a, b, after=(), constants=None, **options):
    feed = {"a": a, "b": b}
    nodes = [node("MatMul", "a b", "product"), *after]
    session = forced(make_model(nodes, feed, nodes[-1].output[0], constants), **options)
    assert [(step["kind"], step["precision"]) for step in session.trace(feed)] == [("matmul", "f16")]
    return session.run(None, guarded(feed))[0]


@pytest.mark.parametrize("shape", [(1, 1, 33, 17), (3, 40, 130, 70), (1, 9, 1100, 800), (2, 400, 520, 40)], ids=str)
def test_products_of_two_activations(shape):
    batch, rows, inner, columns = shape
    a, b = normal(batch, rows, inner) / powers(inner, span=2), normal(batch, inner, columns) * powers(inner, 1, span=2)
    for i, kernel in enumerate(KERNELS):
        for got, left, right in zip(multiply_computed(a, b, threads=1 + i % 3, **kernel), a, b, strict=True):
            assert_as_good_as_float16(got, left, right)


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_parts_of_a_computed_matrix_that_do_not_suit_take_float32(isa):
    a, b, bias = normal(2, 9, 600), normal(2, 600, 800), normal(800)
    b[0, 3, 5], b[1, 599, 799] = np.nan, np.inf
    for factor in (1, 3):
        after = [node("Mul", "product factor", "scaled"), node("Add", "scaled bias", "sum"), node("Relu", "sum", "y")]
        got = multiply_computed(a, b, after, {"factor": np.float32(factor), "bias": bias}, cpu_isa=isa)
        np.testing.assert_allclose(got, np.maximum(a.astype(np.float64) @ b * factor + bias, 0), atol=0.02 * factor)


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_only_large_products_of_two_activations_take_int16(isa):
    for rows in (16, 512):
        feed = {"a": normal(rows, 256), "b": normal(256, 256)}
        session = open_session(make_model([node("MatMul", "a b", "y")], feed, "y"), cpu_isa=isa, precision="f16")
        assert (session.trace(feed)[0].get("precision") == "f16") == (rows == 512 and isa in X86)

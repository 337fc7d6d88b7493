"""Dense layers at `precision=int8`: rotated blocks of bytes, whose error is about 1.2% of the size of a sum's terms."""

import numpy as np
import pytest
from cpu_support import guarded, ints
from rounding_support import force
from support import CPU_ISAS, make_model, node, open_session
from test_cpu_int16_gemm import COMMON_OPERANDS, FEW, A, B, K, M, N, kept, normal, powers, precisions, product, scaled

KERNELS = [{"cpu_isa": isa} for isa in CPU_ISAS] + [{"cpu_isa": isa, "vnni": False} for isa in CPU_ISAS[1:]]
# Rounding adds noise of 1 / sqrt(12) to elements whose standard deviations are about 45 in A and 35 in B.
NOISE = 0.013


def forced(model, **options):
    """A session whose layers take int8 even where that is not faster."""
    return force(open_session(model, require_full=True, **options), "int8")


def multiply(a, b, transposed=False, **options):
    session = forced(product(a, b, transposed), **options)
    assert precisions(session, {"a": a}) == ["int8"]
    return session.run(None, guarded({"a": a}))[0]


def assert_within_noise(got, a, b, noise=NOISE):
    """In each row and in each column. A norm over few results is noisy, so those get a margin."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    error, terms = got - a @ b, np.sqrt(a**2 @ b**2)
    for axis in (0, 1):
        margin = 1 + 4 / np.sqrt(got.shape[axis])
        assert (np.linalg.norm(error, axis=axis) <= margin * noise * np.linalg.norm(terms, axis=axis)).all()


def assert_all_kernels_agree(a, b, transposed=False, **options):
    """Returns the result. One sum that overflowed 16 bits would be far outside the tolerance."""
    first, *others = [multiply(a, b, transposed, **kernel, **options).astype(np.float64) for kernel in KERNELS]
    terms = np.sqrt(a.astype(np.float64) ** 2 @ b.astype(np.float64) ** 2)
    for got in others:
        assert np.linalg.norm(got - first) <= 1e-3 * np.linalg.norm(terms)
    return first


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_the_option_takes_int8_where_it_is_faster(isa):
    for inner, takes_int8 in [(K, isa != "portable"), (16, False)]:
        feed = {"a": normal(M, inner)}
        session = open_session(product(feed["a"], normal(inner, N)), cpu_isa=isa, precision="int8")
        assert (precisions(session, feed) == ["int8"]) == takes_int8


def test_int8_weights_take_about_a_quarter_of_the_memory_for_every_shape():
    b = normal(512, 256)
    session = forced(make_model([node("MatMul", "a b", "y")], {"a": (np.float32, ["rows", 512])}, "y", {"b": b}))
    for rows in (1, 40, 3):
        session.run(None, {"a": normal(rows, 512)})
    assert session.stats()["prepared_bytes"] < 0.28 * b.nbytes


@pytest.mark.parametrize("seed", range(15))
def test_random_shapes(seed):
    """Each kind of height meets three kinds of depth."""
    rng = np.random.default_rng(seed)
    rows = int([1, 2, rng.integers(3, 14), rng.integers(14, 90), rng.integers(90, 400)][seed % 5])
    depths = [rng.integers(20, 64), rng.integers(64, 300), 64, 384, rng.integers(1500, 9000)]
    inner = int(depths[(seed + 2 * (seed // 5)) % 5])
    a, b = normal(rows, inner), normal(inner, int(rng.integers(17, 210)), seed=1)
    assert_within_noise(assert_all_kernels_agree(a, b, seed % 2, threads=1 + seed % 3), a, b)


OPERANDS = {
    "outlying features": (scaled(A, FEW, 300), B),
    "outlying features with small weights": (scaled(A, FEW, 1e4), scaled(B.T, FEW, 1e-4).T),
    "outlying features with no weights": (scaled(A, FEW, 100), scaled(B.T, FEW, 0).T),
    "half the features outlying, with no weights": (scaled(A, np.s_[:, ::2], 30), scaled(B, np.s_[::2], 0)),
    **COMMON_OPERANDS,
    "pruned weights": (A, kept(B, 0.8)),
}


@pytest.mark.parametrize("case", OPERANDS)
def test_awkward_operands(case):
    """The error follows the norms of whole blocks. Where few terms make up a sum, that can be more than their size."""
    a, b = OPERANDS[case]
    b = np.ascontiguousarray(b)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    terms = np.sqrt(a.astype(np.float64) ** 2 @ b.astype(np.float64) ** 2)
    for i, kernel in enumerate(KERNELS):
        got = multiply(a, b, i % 2, **kernel)
        errors = (got - expected) / (terms if case.startswith("unequal") else np.linalg.norm(terms, axis=1)[:, None])
        size = np.sqrt(np.mean(errors**2, axis=1) * (1 if case.startswith("unequal") else N))
        assert size.max() < (0.1 if case == "large means" else 2 * NOISE)


@pytest.mark.parametrize("period", [1, 2, 4, 8, 16, 32, 64, 128])
def test_no_sum_overflows_when_a_row_equals_a_column(period):
    """Such a sum is as large as the norms allow. With few elements that are not 0, the rotated ones are all alike, or
    are gathered in a few places."""
    rng = np.random.default_rng(period)
    a = rng.choice(np.float32([-1, 1]), (200, 256)) * (np.arange(256) % period == 0)
    a[100:] = rng.choice(np.float32([-1, 1]), (100, 256)) * (np.arange(256) % 128 < 128 // period)
    a += rng.choice(np.float32([-1e-2, 1e-2]), a.shape)
    b = np.concatenate([a, rng.choice(np.float32([-1, 1]), (600, 256))]).T.copy()
    got = assert_all_kernels_agree(a, b)
    np.testing.assert_allclose(np.diag(got), (a * a).sum(1), rtol=0.03)


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_huge_values_do_not_drown_the_results_that_ignore_them(kernel):
    a, b = scaled(A, FEW, 1e20), scaled(B, np.s_[FEW[1], ::3], 0)
    a[0] = 0
    a[0, 3] = 1e9
    got = multiply(a, b, **kernel)
    assert_within_noise(got[:, ::3], a, b[:, ::3])
    assert np.linalg.norm(got - a @ b.astype(np.float64)) < 2 * NOISE * np.linalg.norm(got.astype(np.float64))


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_values_that_are_not_finite_reach_only_their_own_results(kernel):
    """A weight within the noise of 0 may lose its sign, so there are none such here."""
    a, b = A.copy(), scaled(B + np.sign(B) / 4, (5, [0, 77]), 0)
    a[1, 5], a[2, 399], a[7, 128], a[8, [0, 300]] = np.inf, np.nan, -np.inf, np.inf
    got, spoiled = multiply(a, b, **kernel), [1, 2, 7, 8]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got[spoiled], np.einsum("ik,kj", a[spoiled], b))
    np.testing.assert_array_equal(np.delete(got, spoiled, 0), np.delete(multiply(A, b, **kernel), spoiled, 0))


def test_a_calibration_lowers_the_error_and_a_wrong_one_does_bounded_harm():
    a = scaled(A, FEW, 30)
    session = open_session(product(a, B), require_full=True)
    layers = {name: {"precision": "int8", "forced": True} for name in session.choices()["layers"]}

    def error_with(rms):
        sizes = {"lowest": (-4 * rms).tolist(), "highest": (4 * rms).tolist(), "mean": [0] * K, "rms": rms.tolist()}
        session.set_choices({"layers": layers, "calibration": [{"value": "a", "axis": -1, **sizes}]})
        return np.linalg.norm(session.run(None, {"a": a})[0] - a @ B) / np.linalg.norm(a @ B)

    true_sizes = np.sqrt(np.mean(a**2, axis=0))
    plain = error_with(np.zeros(K))
    assert plain < NOISE
    assert error_with(true_sizes) < 0.6 * plain
    assert error_with(1 / true_sizes) < 2 * plain
    assert error_with(powers(K, span=8)) < 4 * plain


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e35])
def test_weights_that_do_not_suit_stay_float32(value):
    model = product(A, scaled(B, (399, 135), value))
    np.testing.assert_array_equal(forced(model).run(None, {"a": A})[0], open_session(model).run(None, {"a": A})[0])


@pytest.mark.parametrize("order", ["Mul", "Relu", "Gelu", "Add Gelu", "Relu Add", "Gelu Add"])
def test_epilogues(order):
    nodes = [node("Gemm", "a b bias", "y0")]
    for i, op in enumerate(order.split()):
        nodes.append(node(op, f"y{i} " + {"Add": "other", "Mul": "bias"}.get(op, ""), f"y{i + 1}"))
    feed = {"a": normal(17, 200), "other": normal(17, 70)}
    model = make_model(nodes, feed, nodes[-1].output[0], {"b": normal(200, 70) / 14, "bias": normal(70)})
    expected = open_session(model, device="reference").run(None, feed)[0]
    for kernel in KERNELS:
        session = forced(model, **kernel)
        assert [(step["kind"], step["precision"]) for step in session.trace(feed)] == [("dense", "int8")]
        assert np.linalg.norm(session.run(None, guarded(feed))[0] - expected) < NOISE * np.linalg.norm(expected)


@pytest.mark.parametrize("form", ["none", "tanh"])
@pytest.mark.parametrize("isa", CPU_ISAS)
def test_gelu_is_within_2e_4(form, isa):
    """The input is 0, so the sums are exactly the bias."""
    bias = np.concatenate([np.linspace(-12, 12, 1001), [-1e30, 1e30, np.inf, np.nan]]).astype(np.float32)
    feed = {"a": np.zeros((7, 64), np.float32), "bias": np.tile(bias, (7, 1))}
    nodes = [node("Gemm", "a b bias", "sum"), node("Gelu", "sum", "y", approximate=form)]
    model = make_model(nodes, feed, "y", {"b": normal(64, bias.size)})
    expected = open_session(model, device="reference").run(None, feed)[0]
    np.testing.assert_allclose(forced(model, cpu_isa=isa).run(None, feed)[0], expected, rtol=0, atol=2e-4)


def test_a_tied_table_is_looked_up_as_accurately_as_float16():
    table = normal(1013, 301)
    feed = {"rows": ints(0, 70, -1, 33), "a": normal(2, 301)}
    nodes = [node("Gemm", "a table", "logits", transB=1), node("Gather", "table rows", "y")]
    session = forced(make_model(nodes, feed, "y logits", {"table": table}))
    rows, logits = session.run(None, feed)
    assert precisions(session, feed) == ["int8"]
    assert_within_noise(logits, feed["a"], table.T)
    assert np.linalg.norm(rows - table[feed["rows"]]) < 2.5e-4 * np.linalg.norm(rows)
    assert session.stats()["prepared_bytes"] < 0.85 * table.nbytes


@pytest.mark.parametrize("order", ["Mul", "Relu", "Gelu", "Sigmoid", "Add Gelu", "Relu Add"])
def test_large_layers_give_the_same_answer_on_every_kernel(order):
    """Some have a loop of their own for whole tiles, which must hand over a tile that has a remainder."""
    nodes = [node("Gemm", "a b bias", "y0")]
    for i, op in enumerate(order.split()):
        nodes.append(node(op, f"y{i} " + {"Add": "other", "Mul": "bias"}.get(op, ""), f"y{i + 1}"))
    feed = {"a": scaled(normal(100, 256), ([7, 50], [3, 255]), 1e33), "other": normal(100, 128)}
    weights = {"b": scaled(normal(256, 128) / 16, np.s_[[3, 255], ::2], 0), "bias": normal(128)}
    model = make_model(nodes, feed, nodes[-1].output[0], weights)
    expected = open_session(model, device="reference").run(None, feed)[0][:, ::2]
    first, *others = [forced(model, **kernel).run(None, guarded(feed))[0] for kernel in KERNELS]
    assert np.linalg.norm(first[:, ::2] - expected) < NOISE * np.linalg.norm(expected)
    for got in others:
        np.testing.assert_allclose(got, first, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("key_columns", "chosen_steps"), [(128, 1), (64, 3)])
def test_queries_keys_and_values_share_a_step(key_columns, chosen_steps):
    """A search chooses layers of unequal shapes apart, and must find a step for each."""
    feed, nodes, weights = {"a": normal(20, 128)}, [], {"heads": ints(20, 4, -1)}
    for seed, (name, columns) in enumerate({"q": 128, "k": key_columns, "v": key_columns}.items(), 1):
        weights |= {f"w{name}": normal(128, columns, seed=seed), f"b{name}": normal(columns, seed=seed)}
        nodes += [node("MatMul", f"a w{name}", f"{name}0"), node("Add", f"{name}0 b{name}", f"{name}1")]
        nodes.append(node("Reshape", f"{name}1 heads", name))
    model = make_model(nodes, feed, "q k v", weights)
    merged, chosen = open_session(model, precision="int8"), open_session(model)
    chosen.set_choices({"layers": dict.fromkeys(chosen.choices()["layers"], "int8")})
    for session, steps in [(merged, 1), (chosen, chosen_steps), (forced(model, precision="int8"), 1)]:
        assert precisions(session, feed) == ["int8"] * steps
        for name, got in zip("qkv", session.run(None, feed), strict=True):
            assert_within_noise(got.reshape(20, -1) - weights[f"b{name}"], feed["a"], weights[f"w{name}"])


CONVOLUTIONS = {
    "pointwise": (192, 70, 1, {}),
    "strided pointwise": (40, 64, 1, {"strides": [2, 2]}),
    "padded": (64, 64, 3, {"pads": [1, 1, 1, 1]}),
    "dilated": (150, 33, 3, {"pads": [2, 0, 1, 2], "dilations": [2, 1]}),
    "grouped": (96, 40, 3, {"pads": [1, 1, 1, 1], "group": 2}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions_need_no_calibration(case):
    channels, filters, size, attributes = CONVOLUTIONS[case]
    x = scaled(normal(2, channels, 9, 11), np.s_[:, 5], 20)
    weights = {"w": normal(filters, channels // attributes.get("group", 1), size, size), "bias": normal(filters)}
    model = make_model([node("Conv", "x w bias", "y", **attributes)], {"x": x}, "y", weights)
    spoiled = x.copy()
    spoiled[1, 3, 4, 4] = np.inf
    expected, unspoiled = (open_session(model, device="reference").run(None, {"x": v})[0] for v in (x, spoiled))
    unspoiled = np.isfinite(unspoiled)
    for kernel in KERNELS:
        session = forced(model, **kernel)
        assert "int8" in [step.get("precision") for step in session.trace({"x": x})]
        got = session.run(None, guarded({"x": x}))[0]
        assert np.linalg.norm(got - expected) < NOISE * np.linalg.norm(expected)
        other = session.run(None, {"x": spoiled})[0]
        np.testing.assert_array_equal(np.isfinite(other), unspoiled)
        np.testing.assert_array_equal(other[unspoiled], got[unspoiled])

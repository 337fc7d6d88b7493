"""Attention on `cpu` at less than float32, against float64 and the error of rounding the operands of its products."""

import numpy as np
import pytest
from cpu_support import guarded
from padded_models import HOLES, MASK, Net, Run
from rounding_support import KERNELS, each_kernel, force, to_bits
from support import CPU_ISAS, make_model, node, open_session, relative_error

LOWEST = np.finfo(np.float32).min
LIMITS = {"f16": 3e-4, "bf16": 5e-3}  # on the error with normal operands
MARGINS = {"f16": 1, "bf16": 1.4}  # over NumPy's error, which in bfloat16 is another draw of the same
each_precision = pytest.mark.parametrize("precision", LIMITS)
NODES = [
    node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
    node("MatMul", "q kt", "s", name="scores"),
    node("Add", "s mask", "t"),
    node("Softmax", "t", "p", axis=-1),
    node("MatMul", "p v", "y", name="sums"),
]


def run(feed, kernel, precision="f16", threads=1):
    session = force(open_session(make_model(NODES, feed, "y"), threads=threads, **kernel), precision)
    return session.run(None, guarded(feed))[0]


def attend(feed, bits=53):
    q, k, v = (to_bits(feed[name].astype(np.float64), bits) for name in "qkv")
    with np.errstate(invalid="ignore", over="ignore"):
        scores = q @ k.swapaxes(2, 3)
        scores = np.where(abs(feed["mask"]) > 1e30, scores.astype(np.float32) + feed["mask"], scores + feed["mask"])
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return to_bits(weights / weights.sum(-1, keepdims=True), bits) @ v


def normal_feed(rng, rows=70, keys=300, size=64, width=64):
    shapes = {"q": (1, 2, rows, size), "k": (1, 2, keys, size), "v": (1, 2, keys, width)}
    feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feed["q"] /= np.float32(size**0.5)
    return feed | {"mask": np.zeros((rows, keys), np.float32)}


def assert_as_good_as_float16(got, feed, axis=None):
    """Over the whole result, or in each of its columns."""
    exact = attend(feed)
    ours, theirs = (np.sqrt(np.square(y - exact).sum(axis)) for y in (got, attend(feed, 11)))
    assert (ours <= theirs * (1 if axis is None else 1.3)).all(), (ours / theirs).max()


def scaled(name, factor, index=()):
    def change(feed, rng):
        feed[name][(..., *index)] *= np.float32(factor)

    return change


def together(*changes):
    return lambda feed, rng: [change(feed, rng) for change in changes]


def unequal(name, shape, spread):
    def change(feed, rng):
        feed[name] *= np.exp(spread * rng.standard_normal(shape)).astype(np.float32)

    return change


def shifted(name, offset):
    return lambda feed, rng: feed[name].__iadd__(np.float32(offset))


def sparse(name):
    return lambda feed, rng: feed[name].__imul__(rng.random(feed[name].shape) < 0.1)


def small_weights_on_large_values(feed, rng):
    feed["mask"][:, ::3] = -14
    feed["v"][:, :, ::3] *= np.float32(1e6)


def a_long_tail_beside_a_peak(feed, rng):
    """Each weight of the tail is under half a step of int16, and its values all have the same sign."""
    feed["q"] *= np.float32(0.01)
    feed["mask"][:, 1:] = -11.3
    feed["v"][:, :, 1:] = abs(feed["v"][:, :, 1:])


def causal(feed, rng):
    feed["mask"][~np.tri(*feed["mask"].shape, 200, bool)] = -np.inf


CASES = {
    "normal": together(),
    "flat weights": scaled("q", 1e-3),
    "peaked weights": scaled("q", 6),
    "huge scores": scaled("q", 100),
    "a huge feature meets a zero": together(scaled("k", 3000, [5]), scaled("q", 0, [5])),
    "a zero feature meets a huge one": together(scaled("q", 3000, [5]), scaled("k", 0, [5])),
    "a huge feature meets a constant": together(scaled("q", 3000, [5]), scaled("k", 0, [5]), shifted("k", 5)),
    "one key has a huge feature": together(scaled("k", 3000, [7, 5]), scaled("q", 0, [5])),
    "scores near the limit of raised weights": together(scaled("q", 0.1), shifted("q", 0.5), shifted("k", 1)),
    "scores that are all low": together(scaled("q", 0.1), shifted("q", -0.5), shifted("k", 1)),
    "keys with a mean": shifted("k", 5),
    "values with a mean": shifted("v", 100),
    "unequal queries": unequal("q", (70, 1), 1),
    "unequal values": unequal("v", (300, 1), 4),
    "unequal columns": unequal("v", 64, 3),
    "unequal elements": unequal("v", (300, 64), 2),
    "an outlying column": scaled("v", 1000, [3]),
    "sparse keys": sparse("k"),
    "sparse values": sparse("v"),
    "tiny queries, huge keys": together(scaled("q", 1e-25), scaled("k", 1e25)),
    "huge queries, tiny keys": together(scaled("q", 1e8), scaled("k", 1e-8)),
    "tiny values": scaled("v", 1e-25),
    "huge values": scaled("v", 1e25),
    "small weights on large values": small_weights_on_large_values,
    "small weights on the larger of tiny values": together(scaled("v", 1e-25), small_weights_on_large_values),
    "a huge feature meets ties": together(scaled("q", 3000, [5]), sparse("k"), shifted("k", 5)),
    "a long tail beside a peak": a_long_tail_beside_a_peak,
    "causal": causal,
}


@pytest.mark.parametrize("case", CASES)
def test_f16_is_as_accurate_as_float16_operands(case):
    rng = np.random.default_rng(list(case.encode()))
    feed = normal_feed(rng)
    CASES[case](feed, rng)
    for kernel in KERNELS:
        got = run(feed, kernel)
        assert_as_good_as_float16(got, feed)
        if "column" in case:
            assert_as_good_as_float16(got, feed, axis=(0, 1, 2))


@pytest.mark.parametrize("sentinel", [300, -9999, 1e7])
def test_a_sentinel_in_a_value_spoils_no_other_column(sentinel):
    feed = normal_feed(np.random.default_rng(0))
    feed["v"][:, 0, 7, 5] = feed["v"][:, 1, -1, -1] = sentinel
    for kernel in KERNELS:
        assert_as_good_as_float16(run(feed, kernel), feed, axis=(0, 1, 2))


@each_kernel
@each_precision
def test_sizes(kernel, precision):
    rng = np.random.default_rng(0)
    for rows, keys, size, width in [
        (1, 40, 9, 33),
        (17, 16, 5, 80),
        (101, 70, 32, 32),
        (50, 600, 19, 8),
        (790, 33, 3, 5),
        (200, 270, 300, 17),
        (20, 40, 520, 16),
    ]:
        feed = normal_feed(rng, rows, keys, size, width)
        exact = attend(feed)
        error = relative_error(run(feed, kernel, precision, threads=2), exact)
        assert error <= relative_error(attend(feed, 11 if precision == "f16" else 8), exact) * MARGINS[precision]
        assert (error > LIMITS[precision] / 30) == (size <= 512)  # longer keys stay float32


@pytest.mark.parametrize("case", CASES)
def test_bf16_is_as_accurate_as_bfloat16_operands(case):
    """It is also the roughest method under int8, whether or not the processor has its instructions."""
    rng = np.random.default_rng(list(case.encode()))
    feed = normal_feed(rng)
    CASES[case](feed, rng)
    exact = attend(feed)
    limit = relative_error(attend(feed, 8), exact) * MARGINS["bf16"]
    for isa in CPU_ISAS:
        error = relative_error(run(feed, {"cpu_isa": isa}, "int8"), exact)
        assert error <= limit
        assert error > limit / 4 or case == "huge values"  # their sums overflow, and are computed again in float32


@pytest.mark.parametrize("precision", ["f16", "bf16", "int8"])
@pytest.mark.parametrize("length", [8, 100, 500])
@each_kernel
def test_the_option_is_at_least_as_precise_as_the_trace_says(kernel, length, precision):
    feed = normal_feed(np.random.default_rng(5), length, length, 16, 16)
    session = open_session(make_model(NODES, feed, "y"), precision=precision, **kernel)
    (used,) = [step.get("precision") for step in session.trace(feed) if step["kind"] == "attention"]
    assert relative_error(session.run(None, feed)[0], attend(feed)) < LIMITS.get(used, 1e-6)
    assert used != "bf16" or precision != "f16"
    if kernel["cpu_isa"] == "avx2":
        assert (used == "f16") == (length > 8)


@each_kernel
def test_sums_cannot_overflow(kernel):
    """Parallel operands reach the bound on a sum."""
    feed = {name: np.ones_like(x) for name, x in normal_feed(np.random.default_rng(0), keys=512).items()}
    feed["k"][:, :, ::2] *= -1
    feed["q"] /= 64
    assert relative_error(run(feed, kernel), attend(feed)) < 1e-4


@each_kernel
@pytest.mark.parametrize("low", [-np.inf, LOWEST])
@each_precision
def test_a_masked_key_does_what_it_does_in_float32(kernel, low, precision):
    rng = np.random.default_rng(1)
    feed = normal_feed(rng, 40, 90, 16, 16)
    feed["mask"][:20, 50] = feed["mask"][7] = low
    model = make_model(NODES, feed, "y")
    exact, rounded = open_session(model, **kernel), force(open_session(model, **kernel), precision)
    for name, index in [("k", 3), ("k", ...), ("v", 3), ("v", ...)]:
        for strange in [1e4, 1e8, 1e30, -LOWEST, np.inf, np.nan]:
            changed = feed | {name: feed[name].copy()}
            changed[name][0, 0, 50, index] = strange
            if strange == -LOWEST and (name, index) != ("k", 3):
                continue  # whether those overflow depends on the order of a sum
            got, expected = (session.run(None, changed)[0] for session in (rounded, exact))
            assert np.array_equal(np.isfinite(got), np.isfinite(expected))
            unrelated = np.r_[:7, 8:20]
            assert relative_error(got[0, 0, unrelated], expected[0, 0, unrelated]) < LIMITS[precision], (name, strange)
            assert relative_error(got[0, 1], expected[0, 1]) < LIMITS[precision]


@each_kernel
@pytest.mark.parametrize("strange", [1e30, np.inf, np.nan])
@each_precision
def test_a_strange_query_or_bias_spoils_only_its_row(kernel, strange, precision):
    feed = normal_feed(np.random.default_rng(2), 40, 90, 16, 16)
    feed["q"][0, 0, 3, 2] = feed["mask"][30, 8] = strange
    assert relative_error(run(feed, kernel, precision), attend(feed)) < LIMITS[precision]


@pytest.mark.parametrize("case", ["normal", "peaked weights", "huge scores", "sparse keys", "unequal values", "causal"])
@pytest.mark.parametrize(("keys", "size"), [(300, 64), (131, 9)])
def test_vnni_and_winograd_do_not_change_the_answer(case, keys, size):
    rng = np.random.default_rng(3)
    feed = normal_feed(rng, keys=300, size=size)
    CASES[case](feed, rng)
    feed = {"q": feed["q"], "mask": feed["mask"][:, :keys]} | {name: feed[name][:, :, :keys] for name in "kv"}
    for kernel in KERNELS[len(CPU_ISAS) :]:
        assert np.array_equal(run(feed, kernel), run(feed, {"cpu_isa": kernel["cpu_isa"]}))


@pytest.mark.parametrize("exact", ["scores", "sums"])
def test_the_more_precise_matmul_decides(exact):
    feed = normal_feed(np.random.default_rng(4))
    session = open_session(make_model(NODES, feed, "y"), precision="f16")
    session.set_choices({"layers": {exact: "f32"}})
    assert relative_error(session.run(None, feed)[0], attend(feed)) < 2e-6


@each_kernel
def test_packed_tokens(kernel):
    net = Net()
    packed = Run(net, net.mean(net.encoder()), tolerance=2e-3, **kernel)
    force(packed.session, "f16")
    for mask in (MASK, HOLES):
        assert packed.live(mask=mask) == [mask.sum()]
    assert {step.get("precision") for step in packed.session.trace(net.feed) if step["kind"] == "attention"} == {"f16"}

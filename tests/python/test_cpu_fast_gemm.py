"""Dense layers by Winograd's inner product or Strassen's method: each output stays within rounding of its own terms."""

import re
from pathlib import Path

import numpy as np
import pytest
from cpu_support import check, guarded
from support import CPU_ISAS, make_model, node, open_session, random

FAMILY = re.search(r"AuthenticAMD\ncpu family\s*: (\d+)", Path("/proc/cpuinfo").read_text())
ISAS_WITH_METHOD = {"avx2", "avx512"} & set(CPU_ISAS) if FAMILY and int(FAMILY[1]) >= 0x19 else set()
ISAS = CPU_ISAS[-2:]
# Of the sum of the magnitudes of an output's terms.
TOLERANCE = 4e-6
M, K, N = 87, 320, 600  # the inner product pairs k with k + 96, and Strassen's method with k + 160


def multiply(a, b, isa, bias=None, **options):
    weights = {"b": b} if bias is None else {"b": b, "bias": bias}
    model = make_model([node("Gemm", ["a", *weights], "y")], {"a": a}, "y", weights)
    return open_session(model, cpu_isa=isa, require_full=True, **options).run(None, guarded({"a": a}))[0]


def assert_each_right(got, a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,kj", a, b)
        margins = TOLERANCE * np.einsum("ik,kj", np.abs(a), np.abs(b)) + 1e-42
        right = np.where(np.isfinite(expected), np.abs(got - expected) <= margins, got == expected)
    right |= np.isnan(got) & np.isnan(expected)
    assert right.all(), f"wrong in rows {set(np.nonzero(~right)[0])}: {got[~right][:3]} for {expected[~right][:3]}"


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_the_method_is_used_where_it_gains_unless_turned_off(isa):
    a, b = random(M, K), random(K, N)
    same = np.array_equal(multiply(a, b, isa), multiply(a, b, isa, winograd=False))
    assert same == (isa not in ISAS_WITH_METHOD)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shape",
    [
        (7, 96, 128),
        (16, 384, 192),
        (13, 143, 200),
        (67, 769, 260),
        (31, 1561, 128),
        (531, 97, 256),
        (66, 800, 750),
        (277, 256, 288),
    ],
    ids=str,
)
def test_shapes(shape, threads):
    rows, inner, columns = shape
    a, b = random(rows, inner), random(inner, columns) / 50
    a[rows // 2 : rows // 2 + 3, : inner // 2 + 9] = 0  # these fail their checks in some blocks of K
    for isa in ISAS:
        assert_each_right(multiply(a, b, isa, threads=threads), a, b)


@pytest.mark.parametrize("threads", [1, 3])
def test_float16_weights(threads):
    a, b = random(50, 830), random(830, 330, dtype=np.float16)
    a[20:23], b[:400, 70] = 0, 0
    model = make_model([node("Cast", "b", "wide", to=1), node("MatMul", "a wide", "y")], {"a": a}, "y", {"b": b})
    assert_each_right(open_session(model, threads=threads).run(None, {"a": a})[0], a, b)


@pytest.mark.parametrize("inner", [256, 800])
@pytest.mark.parametrize("order", ["Add", "Relu", "Gelu", "Add Relu", "Relu Add", "Add Tanh", "Gelu Add"])
def test_epilogues(order, inner):
    nodes = [node("Gemm", "a b bias", "y0")]
    for i, op in enumerate(order.split()):
        nodes.append(node(op, f"y{i} other" if op == "Add" else f"y{i}", f"y{i + 1}"))
    feed = {"a": random(69, inner), "other": random(69, 280)}
    feed["a"][[3, 11, 12]] = 0
    feed = feed if "Add" in order else {"a": feed["a"]}
    weights = {"b": random(inner, 280) / 20, "bias": random(280)}
    check(nodes, feed, weights, nodes[-1].output[0], layouts=["gaps"], kinds=["dense"])


def odd_rows():
    """Each has an ordinary row for a neighbour."""
    both = random(M, K)
    a = both[::2]
    for row, value in enumerate([np.nan, np.inf, -np.inf, 1e4, 1e15, 1e30, -1e33]):
        a[3 * row : 3 * row + 3, :][[0, 1, 2], [5, 100, 250]] = value
    a[21:29] *= np.array([1e-38, 1e-25, 1e-11, 1e-5, 1e5, 1e11, 1e20, 1e31], np.float32)[:, None]
    a[29], a[30] = a[29] + 100, np.maximum(a[30], 0)
    a[31], a[32] = np.eye(K)[7], np.where(a[32] > 1.5, a[32], 0)
    a[33, :96] *= 1e6
    a[34, 96:192] *= 1e-9
    a[35, 192:] *= 1e-6
    a[36, ::2] = 0
    a[37] *= 1e-9
    a[37, [260, 319]] = 1e32  # scaling this row would overflow
    a[38, :192] *= 1e4  # its corrections dwarf the terms of a column that is 0 there
    a[39, [1, 97]] = 1e8
    a[40] *= 2.8  # about as unlike its neighbour as a pair may be
    a[41, 5] = 300
    return both


def weights_like(kind):
    b = random(K, N) / 50
    match kind:
        case "positive":
            b = np.abs(b)
        case "a few zeros":
            b[[1, 97], ::3] = b[5, ::2] = 0
        case "half zeros":
            b[:192, ::7] = 0
        case "identity":
            b = np.eye(K, N)
        case "triangular":
            b = np.triu(b)
        case "pruned":
            b[np.abs(b) < 0.02] = 0
        case "unlike columns":
            b[:, [3, 70]] *= [1e-5, 1e5]
        case "unlike rows":
            b *= np.logspace(-3, 3, K)[:, None]
        case "not finite":
            b[[2, 110, 250], [1, 65, 130]] = np.nan, np.inf, -np.inf
        case "outliers":
            b[[165, 101], [7, 200]] = 1e3
        case "tiny":
            b *= 1e-20
    return b.astype(np.float32)


KINDS = ["normal", "positive", "a few zeros", "half zeros", "identity", "triangular", "pruned"]
KINDS += ["unlike columns", "unlike rows", "not finite", "outliers", "tiny"]


@pytest.mark.parametrize("kind", KINDS)
def test_odd_values_spoil_no_other_output(kind):
    a, b = odd_rows(), weights_like(kind)
    for isa in ISAS:
        for rows in (a, a[-2::-1]):  # which swaps the rows of each pair
            assert_each_right(multiply(rows, b, isa), rows, b)


@pytest.mark.parametrize(("feature", "weight"), [(700, 2), (700, 30), (150, 40), (50, 40)])
@pytest.mark.parametrize("growth", [1, 3.3])
def test_a_large_feature_and_a_large_weight_that_never_meet(feature, weight, growth):
    """Both rows of each pair have the feature, as the tokens of a language model do."""
    a, b = random(M, K), random(K, N)
    a[:, 5], b[5], b[[5 + 96, 5 + 160]] = feature, 0, weight
    a[1::2] *= growth
    b[:, np.arange(N) // 24 % 2 == 1] *= growth
    for isa in ISAS:
        assert_each_right(multiply(a, b, isa), a, b)


@pytest.mark.parametrize("isa", ISAS)
def test_rounding_depends_only_on_a_pair_of_rows(isa):
    a, b, others = odd_rows(), weights_like("normal"), random(M, K, seed=1)
    kept = [60, 61, 80, 81, 84, 85]
    others[kept] = a[kept]
    assert np.array_equal(multiply(a, b, isa)[kept], multiply(others, b, isa, threads=2)[kept])


@pytest.mark.parametrize("isa", ISAS)
def test_exact_answers_stay_exact(isa):
    a, b, bias = np.round(random(M, K) * 2000), np.round(random(K, N) * 20), random(N)
    assert np.array_equal(multiply(a, b, isa), a.astype(np.int64) @ b.astype(np.int64))
    a[9] = 0
    assert np.array_equal(multiply(a, random(K, N), isa, bias)[9], bias)


def test_a_bundle_serves_other_instruction_sets_and_methods(tmp_path):
    a, b = odd_rows(), weights_like("unlike columns")
    session = open_session(make_model([node("MatMul", "a b", "y")], {"a": a}, "y", {"b": b}))
    session.run(None, {"a": a})
    session.save(tmp_path / "bundle")
    for isa in ISAS:
        for winograd in (False, True):
            (got,) = open_session(tmp_path / "bundle", cpu_isa=isa, winograd=winograd, threads=2).run(None, {"a": a})
            assert_each_right(got, a, b)

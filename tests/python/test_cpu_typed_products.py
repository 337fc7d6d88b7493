"""Products on `cpu` in float64 and integers, and thin ones in float32, against NumPy."""

import numpy as np
import pytest
from cpu_support import INTEGERS, check_at_random, random_values
from support import node

TYPES = [np.float64, np.float64, np.float64, np.float32, *INTEGERS]
SIDES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 31, 33, 70]


def random_sides(rng):
    """M, K and N. Often one of them is long enough for several blocks."""
    sides = rng.choice(SIDES, 3)
    sides[rng.integers(3)] += rng.choice([0, 0, 280, 600])
    return sides.tolist()


def exactly(function, *operands):
    """In extended precision, or for integers with wrapping."""
    dtype = operands[0].dtype
    return np.asarray(function(*(x.astype(np.longdouble if dtype.kind == "f" else dtype) for x in operands)), dtype)


def split(rng, **operands):
    """The feed and the weights. The first operand is always fed."""
    weights = {name: operands[name] for name in list(operands)[1:] if rng.random() < 0.4}
    return {name: x for name, x in operands.items() if name not in weights}, weights


@pytest.mark.parametrize("seed", range(72))
def test_matmul(seed):
    rng = np.random.default_rng(seed)
    dtype, (m, k, n) = TYPES[seed % len(TYPES)], random_sides(rng)
    batches = [((), ()), ((), ()), ((3,), ()), ((), (2,)), ((3,), (3,)), ((2, 1), (3,)), ((2, 3), (2, 1))]
    left, right = batches[rng.integers(len(batches))]
    a = random_values(rng, (k,) if rng.random() < 0.1 else (*left, m, k), dtype)
    b = random_values(rng, (k,) if rng.random() < 0.15 else (*right, k, n), dtype)
    if rng.random() < 0.6:
        check_at_random(rng, [node("MatMul", "a b", "y")], *split(rng, a=a, b=b), [exactly(np.matmul, a, b)])
        return
    c = random_values(rng, [(n,), (1, n), (1,)][rng.integers(3)] if b.ndim > 1 else (1,), dtype)
    nodes = [node("MatMul", "a b", "p"), node("Add", "c p", "y")]
    check_at_random(rng, nodes, *split(rng, a=a, b=b, c=c), [exactly(lambda a, b, c: a @ b + c, a, b, c)])


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1000, 3), (3, 3)),
        ((300, 2), (2, 1)),
        ((100, 4, 4), (100, 4, 4)),
        ((300, 3, 3), (300, 3, 1)),
        ((300, 1, 40), (300, 40, 1)),
        ((300, 300), (300,)),
        ((40, 300), (300, 2)),
        ((1, 300), (300, 300)),
        ((2, 3, 4), (2, 4, 4200)),
        ((3000,), (3000,)),
    ],
    ids=str,
)
def test_thin_matmul(left, right, dtype):
    rng = np.random.default_rng(left)
    a, b = random_values(rng, left, dtype), random_values(rng, right, dtype)
    check_at_random(rng, [node("MatMul", "a b", "y")], {"a": a, "b": b}, {}, [exactly(np.matmul, a, b)])
    if b.ndim > 1:
        c, nodes = random_values(rng, right[-1], dtype), [node("MatMul", "a b", "p"), node("Add", "p c", "y")]
        check_at_random(rng, nodes, *split(rng, a=a, b=b, c=c), [exactly(lambda a, b, c: a @ b + c, a, b, c)])


@pytest.mark.parametrize("seed", range(30))
def test_gemm(seed):
    rng = np.random.default_rng(seed)
    dtype, (m, k, n) = [np.float64, np.float64, np.float32, np.int32, np.uint64][seed % 5], random_sides(rng)
    flip_a, flip_b = rng.integers(2, size=2).tolist()
    alpha, beta = rng.choice([1.0, 1.0, -0.5, 0.0], 2).tolist() if seed % 5 < 3 else (1, 1)
    a, b = random_values(rng, (m, k), dtype), random_values(rng, (k, n), dtype)
    c = random_values(rng, [(), (n,), (m, 1), (m, n)][rng.integers(4)], dtype)
    expected = exactly(lambda a, b, c: alpha * (a @ b) + beta * c, a, b, c)
    if beta == 0:
        c = np.full_like(c, np.nan)  # it must not be read
    gemm = node("Gemm", "a b c", "y", alpha=float(alpha), beta=float(beta), transA=flip_a, transB=flip_b)
    operands = split(rng, a=a.T.copy() if flip_a else a, b=b.T.copy() if flip_b else b, c=c)
    check_at_random(rng, [gemm], *operands, [expected])


def test_a_nan_or_infinity_spoils_only_its_own_row_and_column():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(300, 3)), rng.normal(size=(3, 3))
    a[7, 1], a[200, 0], b[2, 2] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = exactly(np.matmul, a, b)
    check_at_random(rng, [node("MatMul", "a b", "y")], {"a": a}, {"b": b}, [expected])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64, np.uint8])
@pytest.mark.parametrize(
    "equation",
    ["bqhd,bkhd->bhqk", "qd,qd->q", "qd,qd->d", "q,k->qk", "qd,qd->qd", "qd,d->qd", "qd,dk,kh->qh", "bdd->b", "q,q"],
)
def test_einsum(equation, dtype):
    rng, sizes = np.random.default_rng(0), {"b": 2, "q": 300, "h": 3, "d": 20, "k": 9}
    terms = equation.partition("->")[0].split(",")
    feed = {f"x{i}": random_values(rng, [sizes[label] for label in term], dtype) for i, term in enumerate(terms)}
    expected = exactly(lambda *operands: np.einsum(equation, *operands), *feed.values())
    check_at_random(rng, [node("Einsum", list(feed), "y", equation=equation)], feed, {}, [expected])


@pytest.mark.parametrize("seed", range(30))
def test_matmul_integer_of_fed_operands(seed):
    rng = np.random.default_rng(seed)
    (m, k, n), batch = random_sides(rng), [(), (3,)][seed % 2]
    k = 4 * (k + 16) if seed % 4 < 2 else k  # with VNNI, these keep their bytes
    left, right = rng.choice([np.uint8, np.int8], 2)
    a, b = random_values(rng, (*batch, m, k), left), random_values(rng, (*batch[: rng.integers(2)], k, n), right)
    a_zero = random_values(rng, [(), (m,), (*batch, m, 1)][rng.integers(3)], left)
    b_zero = random_values(rng, [(), (n,), (*b.shape[:-2], 1, n)][rng.integers(3)], right)
    feed = {"a": a, "b": b} | ({"a_zero": a_zero, "b_zero": b_zero} if seed % 3 else {})
    a, b = a.astype(np.int32), b.astype(np.int32)
    expected = (a - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)) @ (b - b_zero) if seed % 3 else a @ b
    check_at_random(rng, [node("MatMulInteger", list(feed), "y")], feed, {}, [expected])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 2, 3, 8, 9, 16, 17, 50])
def test_det(n, dtype):
    rng = np.random.default_rng(n)
    x = (rng.normal(size=(3, 45, n, n)) / n + np.eye(n)[rng.permutation(n)]).astype(dtype)
    x[0, 1, :, n // 2] = 0
    x[0, 2, -1] = x[0, 2, 0]
    check_at_random(rng, [node("Det", "x", "y")], {"x": x}, {}, [np.linalg.det(x.astype(np.float64)).astype(dtype)])

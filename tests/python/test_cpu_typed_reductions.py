"""Reductions, scans, selections and norms on `cpu` in every element type, against NumPy."""

import math

import numpy as np
import pytest
from cpu_support import INTEGERS, check_at_random, ints, random_values
from support import make_model, node, open_session

import ferrule

FLOATS = [np.float32, np.float64]
NUMBERS = [*FLOATS, *FLOATS, *INTEGERS]
SIDES = [1, 2, 3, 4, 5, 8, 12, 13, 16, 17, 33, 64, 70, 130]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random_case(seed, types):
    """A generator, an array of up to about 100,000 elements, and one of its axes."""
    rng = np.random.default_rng([seed, len(types)])
    shape = rng.choice(SIDES, rng.integers(1, 4))
    long = rng.integers(len(shape))
    shape[long] += rng.choice([0, 0, 300, 5000, 40000])
    while shape.prod() > 100_000:
        shape[long if shape[long] > 300 and rng.random() < 0.3 else rng.integers(len(shape))] //= 2
        shape = np.maximum(shape, 1)
    axis = len(shape) - 1 if rng.random() < 0.4 else int(rng.integers(len(shape)))
    return rng, random_values(rng, shape, types[seed % len(types)]), axis


def with_ties(rng, x):
    """Often repeats a few values, among which are the type's extremes, both zeros and perhaps NaN."""
    if x.dtype.kind == "b" or rng.random() < 0.3:
        return x
    if x.dtype.kind == "f":
        special = [-np.inf, np.inf, -0.0, 0.0, np.nan, -np.nan]
    else:
        special = [np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, 0]
    few = np.concatenate([x.ravel()[:3], np.array(special, x.dtype)])
    few = rng.choice(few, rng.integers(1, 5))
    return np.where(rng.random(x.shape) < rng.choice([0.002, 0.3, 1]), rng.choice(few, x.shape), x)


def wide(x):
    return x.astype(np.longdouble) if x.dtype.kind == "f" else x


def mean(x, **where):
    if x.dtype.kind == "f":
        return x.mean(**where)
    total = x.sum(dtype=np.int64 if x.dtype.kind == "i" else np.uint64, **where)
    terms = total.dtype.type(x.size // total.size)
    return (total - np.fmod(total, terms)) // terms


REDUCTIONS = {
    "Sum": np.sum,
    "Mean": mean,
    "Prod": np.prod,
    "Max": np.max,
    "Min": np.min,
    "L1": lambda x, **where: np.abs(x).sum(**where),
    "SumSquare": lambda x, **where: (x * x).sum(**where),
    "L2": lambda x, **where: np.sqrt(np.square(x.astype(np.longdouble)).sum(**where)),
    "LogSum": lambda x, **where: np.log(x.astype(np.longdouble).sum(**where)),
    "LogSumExp": lambda x, **where: np.log(np.exp(x.astype(np.longdouble)).sum(**where)),
}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reduce(op):
    types = NUMBERS + [np.bool_] * (op in ("Max", "Min"))
    for seed in range(len(types) * (2 if op in ("Sum", "Max", "Min") else 1)):
        rng, x, axis = random_case(seed + len(types) * 10 * list(REDUCTIONS).index(op), types)
        axes = (axis,) if rng.random() < 0.6 else tuple(i for i in range(x.ndim) if i == axis or rng.random() < 0.6)
        if op in ("Max", "Min"):
            x = with_ties(rng, x)
        elif op == "Prod":
            x = 1 + x / 1000 if x.dtype.kind == "f" else x | 1
        elif op in ("L2", "LogSum", "LogSumExp"):  # integers stay small enough for their type to hold the result
            x = np.abs(x) + 1 if x.dtype.kind == "f" else (x % 3 + 1 if op != "L2" else (x % 16 == 0).astype(x.dtype))
        keep = seed % 2
        expected = np.asarray(REDUCTIONS[op](wide(x), axis=axes, keepdims=bool(keep))).astype(x.dtype)
        nodes = [node(f"Reduce{op}", "x axes", "y", keepdims=keep)]
        check_at_random(rng, nodes, {"x": x}, {"axes": ints(*axes)}, [expected], slack=10 if op == "Prod" else 1)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int16, np.uint8])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((257, 17, 50), (0, 2)),
        ((2, 3, 20001), (0, 2)),
        ((131, 2, 90, 5), (0, 2)),
        ((150, 150, 3), (0, 1)),
        ((9, 40, 3), (1,)),
    ],
    ids=str,
)
def test_many_terms_for_few_totals(shape, axes, dtype):
    rng = np.random.default_rng(shape)
    x = random_values(rng, shape, dtype)
    if x.itemsize < 4:  # a single peak, which must not reach its neighbours' totals
        x //= 64
        x.flat[-1] = 100
    expected = [REDUCTIONS[op](wide(x), axis=axes, keepdims=True).astype(dtype) for op in ("Sum", "Mean", "Max")]
    nodes = [node(f"Reduce{op}", "x axes", op) for op in ("Sum", "Mean", "Max")]
    check_at_random(rng, nodes, {"x": x}, {"axes": ints(*axes)}, expected, "Sum Mean Max")


@pytest.mark.parametrize("shape", [(1 << 20,), (1 << 18, 3), (3, 1 << 18)], ids=str)
def test_long_float64_sums_do_not_drift(shape):
    """Adding the terms in order would be off by tens of thousands of epsilons."""
    x, axis = np.full(shape, 0.1), int(np.argmax(shape))
    expected = np.full_like(x.sum(axis, keepdims=True), math.fsum([0.1] * shape[axis]))
    nodes = [node("ReduceSum", "x axes", "y")]
    check_at_random(np.random.default_rng(0), nodes, {"x": x}, {"axes": ints(axis)}, [expected])


@pytest.mark.parametrize("seed", range(36))
def test_arg_max_and_min(seed):
    rng, x, axis = random_case(seed, NUMBERS)
    x, op, last = with_ties(rng, x), rng.choice(["ArgMax", "ArgMin"]), int(rng.integers(2))
    find = getattr(np, op.lower())
    expected = x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=True) if last else find(x, axis, keepdims=True)
    check_at_random(rng, [node(op, "x", "y", axis=axis, select_last_index=last)], {"x": x}, {}, [expected])


@pytest.mark.parametrize("seed", range(24))
def test_running_sums_and_products(seed):
    rng, x, axis = random_case(seed, NUMBERS)
    multiplies, exclusive, reverse = rng.integers(2, size=3).tolist()
    if multiplies:
        x = 1 + x / 1000 if x.dtype.kind == "f" else x | 1
    terms = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1].astype(np.float64 if x.dtype.kind == "f" else x.dtype)
    if exclusive:
        terms = np.concatenate([np.full_like(terms[:1], multiplies), terms[:-1]])
    totals = (np.cumprod if multiplies else np.cumsum)(terms, 0).astype(x.dtype)
    expected = np.moveaxis(totals[:: -1 if reverse else 1], 0, axis)
    nodes = [node("CumProd" if multiplies else "CumSum", "x axis", "y", exclusive=exclusive, reverse=reverse)]
    check_at_random(rng, nodes, {"x": x}, {"axis": np.array(axis)}, [expected], slack=0, opset=26)


@pytest.mark.parametrize("seed", range(60))
def test_top_k(seed):
    rng, x, axis = random_case(seed, NUMBERS)
    x, largest = with_ties(rng, x), int(rng.integers(2))
    if rng.random() < 0.3:
        x = np.sort(x, axis)
    k = min(x.shape[axis], rng.choice([1, 2, 5, 20, 100, 700, 10**6]))
    levels = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaNs share the highest
    indices = np.argsort(-levels if largest else levels, axis, kind="stable").take(range(k), axis)
    nodes = [node("TopK", "x k", "y i", axis=axis, largest=largest)]
    expected = [np.take_along_axis(x, indices, axis), indices]
    check_at_random(rng, nodes, {"x": x}, {"k": ints(k)}, expected, "y i", slack=0)


@pytest.mark.parametrize("seed", range(24))
def test_softmax(seed):
    rng, x, axis = random_case(seed, FLOATS)
    x, op = with_ties(rng, x) if seed % 3 == 0 else x * 3, rng.choice(["Softmax", "LogSoftmax"])
    shifted = wide(x) - wide(x).max(axis, keepdims=True)
    logarithms = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    expected = (np.exp(logarithms) if op == "Softmax" else logarithms).astype(x.dtype)
    check_at_random(rng, [node(op, "x", "y", axis=axis)], {"x": x}, {}, [expected], slack=4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1, 3000, 2), (7, 50, 2, 2)], ids=str)
def test_softmax_of_a_few_long_interleaved_slices(shape, dtype):
    rng = np.random.default_rng(shape)
    x = random_values(rng, shape, dtype)
    expected = (x - np.log(np.exp(wide(x)).sum(1, keepdims=True))).astype(dtype)
    check_at_random(rng, [node("LogSoftmax", "x", "y", axis=1)], {"x": x}, {}, [expected], trials=2)


@pytest.mark.parametrize("seed", range(20))
def test_hardmax_passes_over_nans_but_for_a_first_one(seed):
    rng, x, axis = random_case(seed, FLOATS)
    x = with_ties(rng, x)
    best = np.where(np.isnan(x), -np.inf, x).argmax(axis, keepdims=True) * ~np.isnan(x.take([0], axis))
    expected = np.zeros_like(x)
    np.put_along_axis(expected, best, 1, axis)
    check_at_random(rng, [node("Hardmax", "x", "y", axis=axis)], {"x": x}, {}, [expected], slack=0)


@pytest.mark.parametrize("seed", range(24))
def test_lp_normalization_of_zero_tiny_and_huge_slices(seed):
    rng, x, axis = random_case(seed, FLOATS)
    p = int(rng.integers(1, 3))
    x *= rng.choice([1, 1, 0, 1e-30, 1e30], x.take([0], axis).shape).astype(x.dtype)
    norm = np.linalg.norm(wide(x), p, axis, keepdims=True)
    expected = np.where(norm == 0, 0, x / norm).astype(x.dtype)
    check_at_random(rng, [node("LpNormalization", "x", "y", axis=axis, p=p)], {"x": x}, {}, [expected])


def standardised(x, axes, centred=True):
    x = wide(x) - (wide(x).mean(axes, keepdims=True) if centred else 0)
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + np.float32(1e-5))


@pytest.mark.parametrize("seed", range(16))
def test_layer_norms_in_float64(seed):
    rng, x, axis = random_case(seed, [np.float64])
    centred = seed % 2
    terms = {name: rng.normal(size=x.shape[axis if seed % 3 else -1 :]) for name in ["scale", "bias"][: 1 + centred]}
    expected = standardised(x, tuple(range(axis, x.ndim)), centred) * terms["scale"] + terms.get("bias", 0)
    nodes = [node("LayerNormalization" if centred else "RMSNormalization", ["x", *terms], "y", axis=axis)]
    check_at_random(rng, nodes, {"x": x}, terms, [expected.astype(x.dtype)], slack=8, opset=23)


@pytest.mark.parametrize("groups", [1, 3, 30])
def test_group_norms_in_float64(groups):
    rng = np.random.default_rng(groups)
    x, scale, bias = rng.normal(size=(2, 30, 17, 19)), rng.normal(size=30), rng.normal(size=30)
    expected = standardised(x.reshape(2, groups, -1), -1).reshape(x.shape) * scale[:, None, None] + bias[:, None, None]
    op, attributes = ("InstanceNormalization", {}) if groups == 30 else ("GroupNormalization", {"num_groups": groups})
    nodes = [node(op, "x scale bias", "y", **attributes)]
    check_at_random(rng, nodes, {"x": x}, {"scale": scale, "bias": bias}, [expected.astype(x.dtype)], trials=3)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("p", [1, 2, 3])
def test_global_lp_pool(p, dtype):
    rng = np.random.default_rng(p)
    x = random_values(rng, (2, 20, 9, 11), dtype)
    expected = (np.abs(wide(x)) ** p).sum((2, 3), keepdims=True) ** (1 / np.longdouble(p))
    check_at_random(rng, [node("GlobalLpPool", "x", "y", p=p)], {"x": x}, {}, [expected.astype(dtype)], trials=2)


@pytest.mark.parametrize("seed", range(12))
def test_likelihood_loss(seed):
    rng, reduction = np.random.default_rng(seed), ["mean", "sum", "none"][seed % 3]
    x = random_values(rng, [(5000, 7), (3, 7, 50, 60), (1, 7)][rng.integers(3)], FLOATS[seed % 2])
    targets = rng.integers(7, size=x[:, 0].shape, dtype=rng.choice([np.int32, np.int64]))
    weights = rng.uniform(1, 2, 7).astype(x.dtype) if seed < 6 else np.ones(7)
    kept = (rng.random(targets.shape) < 0.8) | (targets.size == 1)
    losses = -(weights[targets] * kept) * wide(np.take_along_axis(x, targets[:, None], 1)[:, 0])
    expected = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (weights[targets] * kept).sum()}[reduction]
    feed = {"x": x, "t": np.where(kept, targets, -100)} | ({"w": weights} if seed < 6 else {})
    nodes = [node("NegativeLogLikelihoodLoss", list(feed), "y", reduction=reduction, ignore_index=-100)]
    check_at_random(rng, nodes, feed, {}, [np.asarray(expected, x.dtype)])


@pytest.mark.parametrize("bad", [-1, 7])
def test_the_first_bad_target_is_named(bad):
    feed = {"x": np.zeros((9000, 7), np.float32), "t": np.zeros(9000, np.int64)}
    feed["t"][[3000, 8000]] = bad, 99
    session = open_session(make_model([node("NegativeLogLikelihoodLoss", "x t", "y")], feed, "y"), threads=2)
    with pytest.raises(ferrule.Error, match=f"target {bad} is not one of 7 classes"):
        session.run(None, feed)

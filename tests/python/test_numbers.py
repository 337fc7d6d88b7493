"""Cases where runtimes are known to lose accuracy or meaning. Right means equal to the unfused graph in float64."""

import functools
import math

import numpy as np
import pytest
from support import CPU_ISAS, assert_close, make_model, node, random, relative_error, run_ferrule

TARGETS = {"reference": {"backends": ["reference"]}} | {isa: {"backends": ["cpu"], "cpu_isa": isa} for isa in CPU_ISAS}


@pytest.fixture(params=TARGETS)
def run(request):
    def run_graph(nodes, feed, weights=None, outputs="y", **options):
        return run_ferrule(make_model(nodes, feed, outputs, weights), feed, **TARGETS[request.param], **options)

    return run_graph


def scalars(**values):
    return {name: np.float32(value) for name, value in values.items()}


KEYS = 21
KEPT = {
    "right-padded": np.arange(KEYS) < [[KEYS], [9]],
    "left-padded": np.arange(KEYS) >= [[0], [17]],
    "holed": np.arange(KEYS) % [[3], [2]] > 0,
    "an empty row": np.arange(KEYS) < [[5], [0]],
}


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -10000])
def test_attention_masks(run, kept, fill):
    q, k, v = (random(2, 3, length, 16, seed=seed) for seed, length in enumerate((19, KEYS, KEYS)))
    keep = KEPT[kept][:, None, None]
    bias = np.where(keep, 0, fill).astype(np.float32)
    scores = q.astype(np.float64) @ k.astype(np.float64).swapaxes(2, 3) / 4
    maskings = [
        (node("Add", "scaled mask", "masked"), bias, scores + bias),
        (node("Where", "mask scaled fill", "masked"), keep, np.where(keep, scores, np.float64(fill))),
    ]
    for masking, mask, masked in maskings:
        with np.errstate(invalid="ignore"):
            exponentials = np.exp(masked - masked.max(-1, keepdims=True))
        weights = exponentials / exponentials.sum(-1, keepdims=True)
        nodes = [
            node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
            node("MatMul", "q kt", "scores"),
            node("Mul", "scores scale", "scaled"),
            masking,
            node("Softmax", "masked", "weights"),
        ]
        guard = [node("IsNaN", "weights", "lost"), node("Where", "lost zero weights", "guarded")]
        feed, constants = {"q": q, "k": k, "v": v, "mask": mask}, scalars(scale=0.25, fill=fill, zero=0)
        # Adding -10000 to every score of a row leaves float32 with ten bits of fraction.
        tolerance = 1e-3 if (kept, fill, masking.op_type) == ("an empty row", -10000, "Add") else 1e-5
        assert_close(run([*nodes, node("MatMul", "weights v", "y")], feed, constants), [weights @ v], tolerance)
        guarded = run([*nodes, *guard, node("MatMul", "guarded v", "y")], feed, constants)
        assert_close(guarded, [np.nan_to_num(weights) @ v], tolerance)


GATED = [node("Add", "curve one", "gate"), node("Mul", "x gate", "gated"), node("Mul", "gated half", "y")]
GELUS = {
    "none": (
        [node("Div", "x root", "inner"), node("Erf", "inner", "curve"), *GATED],
        {"root": math.sqrt(2), "one": 1, "half": 0.5},
        lambda x, root, one, half: x * (np.vectorize(math.erf)(x / root) + one) * half,
        -0.158655,
    ),
    "tanh": (
        [
            node("Pow", "x three", "cube"),
            node("Mul", "cube cubic", "term"),
            node("Add", "x term", "sum"),
            node("Mul", "sum slope", "inner"),
            node("Tanh", "inner", "curve"),
            *GATED,
        ],
        {"three": 3, "cubic": 0.044715, "slope": math.sqrt(2 / math.pi), "one": 1, "half": 0.5},
        lambda x, three, cubic, slope, one, half: x * (np.tanh((x + x**three * cubic) * slope) + one) * half,
        -0.158808,
    ),
}


@pytest.mark.parametrize("form", GELUS)
def test_gelu_keeps_its_form(run, form):
    nodes, constants, formula, at_minus_one = GELUS[form]
    x = np.concatenate([[-1], np.linspace(-6, 6, 99)]).astype(np.float32)
    for spelling in (nodes, [node("Gelu", "x", "y", approximate=form)]):
        (y,) = run(spelling, {"x": x}, scalars(**constants))
        assert y[0] == pytest.approx(at_minus_one, abs=1e-6)
        assert_close(y, formula(x.astype(np.float64), **constants), 1e-6)
    for name, value in constants.items():
        changed = constants | {name: 2 if name == "three" else value * 1.01}
        assert_close(run(nodes, {"x": x}, scalars(**changed)), [formula(x.astype(np.float64), **changed)], 1e-6)


def layer_norm(x, scale, bias):
    x = x.astype(np.float64)
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias


LAYER_NORMS = {
    "one node": [node("LayerNormalization", "x scale bias", "y")],
    "spelled out": [
        node("ReduceMean", "x last", "mean"),
        node("Sub", "x mean", "centred"),
        node("Pow", "centred two", "squares"),
        node("ReduceMean", "squares last", "variance"),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Div", "centred deviation", "unit"),
        node("Mul", "unit scale", "scaled"),
        node("Add", "scaled bias", "y"),
    ],
}
NORM_CONSTANTS = {"last": np.array([-1])} | scalars(two=2, epsilon=1e-5)


@pytest.mark.parametrize("spelling", LAYER_NORMS)
@pytest.mark.parametrize("width", [8, 77, 768])
def test_layer_norm_far_from_zero(run, spelling, width):
    scale, bias = random(width), random(width, seed=1)
    normalise = functools.partial(run, LAYER_NORMS[spelling], weights={"scale": scale, "bias": bias} | NORM_CONSTANTS)
    (y,) = normalise({"x": np.full((3, width), 1234, np.float32)})
    np.testing.assert_allclose(y, np.broadcast_to(bias, y.shape), rtol=0, atol=1e-6)
    noisy = 1000 + random(3, width)
    np.testing.assert_allclose(normalise({"x": noisy})[0], layer_norm(noisy, scale, bias), rtol=0, atol=1e-2)


@pytest.mark.parametrize("spelling", LAYER_NORMS)
@pytest.mark.parametrize("shape", [(8,), (1,), (8, 1), (1, 1, 8)])
def test_add_then_layer_norm(run, spelling, shape):
    feed, scale, bias = {"a": random(2, 8, 8), "b": random(2, 8, 8, seed=1)}, random(*shape), random(8, seed=1)
    nodes, weights = [node("Add", "a b", "x"), *LAYER_NORMS[spelling]], {"scale": scale, "bias": bias} | NORM_CONSTANTS
    total = feed["a"] + feed["b"]
    assert_close(run(nodes, feed, weights), [layer_norm(total, scale, bias)])
    assert_close(run(nodes, feed, weights, "y x"), [layer_norm(total, scale, bias), total])


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_keeps_a_small_loss(run, axis):
    x = np.moveaxis(random(19, 37) - np.linspace(10, 60, 19, dtype=np.float32)[:, None], 1, axis).copy()
    np.moveaxis(x, axis, 0)[np.arange(19), np.arange(19)] = 0
    expected = x - np.log1p(np.where(x == 0, 0, np.exp(x.astype(np.float64))).sum(axis, keepdims=True))
    np.testing.assert_allclose(run([node("LogSoftmax", "x", "y", axis=axis)], {"x": x})[0], expected, 1e-5)


@pytest.mark.parametrize("rows", [1, 20])
def test_integer_products_do_not_saturate(run, rows):
    a, b = np.full((rows, 64), 255, np.uint8), np.full((64, 40), 127, np.int8)
    nodes, expected = [node("MatMulInteger", "a b", "y")], [np.full((rows, 40), 2_072_640, np.int32)]
    assert_close(run(nodes, {"a": a}, {"b": b}), expected)
    assert_close(run(nodes, {"a": a, "b": b}), expected)


def test_float32_keeps_its_fraction(run):
    x, identity = np.full((20, 64), 1 + 2**-12, np.float32), np.eye(64, dtype=np.float32)
    assert_close(run([node("MatMul", "x w", "y")], {"x": x}, {"w": identity}), [x], 0)
    image = x.T.reshape(1, 64, 4, 5)
    assert_close(run([node("Conv", "x w", "y")], {"x": image}, {"w": identity[..., None, None]}), [image], 0)


def convolve(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    return np.tensordot(w.astype(np.float64), windows.astype(np.float64), [(1, 2, 3), (0, 3, 4)])[None]


def test_tiny_weights_are_kept(run):
    x, w = random(1, 16, 12, 12), random(16, 16, 3, 3) * np.float32(1e-40)
    (y,) = run([node("Conv", "x w", "y", pads=[1, 1, 1, 1])], {"x": x}, {"w": w})
    assert_close(y, convolve(x, w), 1e-4)
    assert np.float32(1e-37) * np.float32(1e-3) > 0, "results are flushed to zero"
    assert np.float32(1e-40) * np.float32(1e10) > 0, "operands are taken as zero"


@functools.cache
def ten_convolutions():
    """The input, the weights and the exact result."""
    y = x = 100 + random(1, 64, 28, 28)
    weights = {f"w{i}": random(64, 64, 3, 3, seed=i) / 24 for i in range(10)}
    for w in weights.values():
        y = convolve(y, w)
    return x, weights, y


@pytest.mark.parametrize(("options", "bound"), [({}, 1e-5), ({"winograd": False}, 2e-6)])
def test_ten_convolutions_of_a_large_mean(run, options, bound):
    x, weights, expected = ten_convolutions()
    nodes = [node("Conv", f"x{i} w{i}", f"x{i + 1}", pads=[1, 1, 1, 1]) for i in range(10)]
    assert relative_error(run(nodes, {"x0": x}, weights, "x10", **options)[0], expected) <= bound

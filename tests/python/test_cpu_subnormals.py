"""Subnormal numbers are kept unless `flush_subnormals` is set, whatever the caller's own floating-point state is."""

import ctypes
import platform
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import CPU_ISAS, make_model, node, open_session, random, run_ferrule

TARGETS = {"reference": {"backends": ["reference"]}} | {isa: {"backends": ["cpu"], "cpu_isa": isa} for isa in CPU_ISAS}
TINY = np.float32(2.0**-135)


def ones(*shape):
    return np.ones(shape, np.float32)


# A node that reads `x` and `w`, their shapes, and how many terms each sum has.
PRODUCTS = {
    "dense": (node("MatMul", "x w", "y"), (200, 64), (64, 96), 64),
    "one row": (node("Gemm", "x w", "y", alpha=2.0), (1, 64), (64, 96), 128),
    "batched": (node("MatMul", "x w", "y"), (2, 9, 16), (2, 16, 20), 16),
    "pointwise": (node("Conv", "x w", "y"), (1, 16, 9, 9), (24, 16, 1, 1), 16),
    "3x3": (node("Conv", "x w", "y"), (1, 64, 26, 26), (64, 64, 3, 3), 576),
    "depthwise": (node("Conv", "x w", "y", group=16), (1, 16, 9, 9), (16, 1, 3, 3), 9),
    "transposed": (node("ConvTranspose", "x w", "y", strides=[2, 2]), (1, 16, 5, 5), (16, 8, 2, 2), 16),
}


def run_product(name, x, w, **options):
    product, x_shape, w_shape, _ = PRODUCTS[name]
    feed = {"x": x * ones(*x_shape)}
    return run_ferrule(make_model([product], feed, "y", {"w": w * ones(*w_shape)}), feed, threads=2, **options)[0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_keep_them(name, target):
    for x, w in [(TINY, 1), (1, TINY), (2.0**-70, 2.0**-65), (2.0**100, TINY)]:
        expected = PRODUCTS[name][3] * float(x) * float(w)
        # A fast convolution rounds its transformed weights, which have only 14 bits here.
        np.testing.assert_allclose(run_product(name, x, w, **TARGETS[target]), expected, 1e-2 if name == "3x3" else 0)


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_option_flushes_them_in_products(name, isa):
    assert not run_product(name, 1, TINY, flush_subnormals=True, **TARGETS[isa]).any()
    assert TINY * np.float32(2) > 0, "the caller's state has changed"


def test_the_option_leaves_other_steps_alone():
    feed = {"x": ones(4, 4)}
    model = make_model(
        [node("MatMul", "x x", "p"), node("Mul", "p x", "q"), node("Mul", "q c", "y")], feed, "y", {"c": TINY}
    )
    assert (run_ferrule(model, feed, flush_subnormals=True)[0] == 4 * TINY).all()


@pytest.mark.parametrize("target", TARGETS)
def test_attention_and_recurrence_keep_them(target):
    feed = {"q": random(1, 2, 5, 8), "k": random(1, 2, 7, 8), "v": 256 * TINY * ones(1, 2, 7, 8)}
    (y,) = run_ferrule(make_model([node("Attention", "q k v", "y")], feed, "y", opset=23), feed, **TARGETS[target])
    np.testing.assert_allclose(y, feed["v"][:, :, :5], 1e-4)
    feed, weights = {"x": TINY * ones(1, 1, 4)}, {"w": ones(1, 8, 4), "r": ones(1, 8, 8)}
    (y,) = run_ferrule(
        make_model([node("RNN", "x w r", "y", hidden_size=8)], feed, "y", weights), feed, **TARGETS[target]
    )
    assert (y == 4 * TINY).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("gap", "values"), [(95, [0, 1e30]), (90, [0, 1]), (0, [3e38, 3e38]), (1, [1e33, -1e32])])
def test_attention_spans_the_range_of_float32(gap, values, target):
    scores = np.float32([0, -gap])
    feed = {"q": ones(1, 1, 3, 1), "k": scores.reshape(1, 1, 2, 1), "v": np.float32(values).reshape(1, 1, 2, 1)}
    (y,) = run_ferrule(make_model([node("Attention", "q k v", "y")], feed, "y", opset=23), feed, **TARGETS[target])
    weights = np.exp(scores.astype(np.float64))
    np.testing.assert_allclose(y, weights @ values / weights.sum(), 1e-3)


@pytest.mark.parametrize("target", TARGETS)
def test_functions_reach_them(target):
    x = np.linspace(-110, -80, 121, dtype=np.float32)
    rows, small = np.stack([x, 0 * x]), np.exp(x.astype(np.float64))

    def check(each, given, expected, pick=...):
        (y,) = run_ferrule(make_model([each], {"x": given}, "y"), {"x": given}, **TARGETS[target])
        np.testing.assert_allclose(y[pick], expected, rtol=2e-5, atol=2.0**-149, err_msg=each.op_type)

    for op in ("Exp", "Sigmoid", "Softplus"):
        check(node(op, "x", "y"), x, small)
    check(node("Softmax", "x", "y", axis=0), rows, small, 0)
    check(node("Softmax", "x", "y"), rows.T.copy(), small, (..., 0))
    tiny = TINY * np.arange(1, 40, dtype=np.float32)
    exact = tiny.astype(np.float64)
    for op, expected in {"Tanh": exact, "Gelu": exact / 2, "Log": np.log(exact), "Sqrt": np.sqrt(exact)}.items():
        check(node(op, "x", "y"), tiny, expected)


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_the_tail_of_gelu_makes_none(form, isa):
    """Its formula gives 0 there in float32, and subnormal numbers would slow the next product down."""
    feed = {"x": np.linspace(-20, -6, 5000, dtype=np.float32)}
    (y,) = run_ferrule(make_model([node("Gelu", "x", "y", approximate=form)], feed, "y"), feed, **TARGETS[isa])
    assert (np.abs(y[y != 0]) >= np.finfo(np.float32).tiny).all()


# In glibc's fenv_t, the word that controls vector arithmetic, and its bits that flush and that round towards zero.
CONTROL_WORD, ODD_MODE = {"x86_64": (7, 0x8040 | 0x6000), "aarch64": (0, 1 << 24 | 3 << 22)}[platform.machine()]


def on_a_flushing_thread(function):
    libm = ctypes.CDLL("libm.so.6")

    def call():
        state = (ctypes.c_uint32 * 8)()
        libm.fegetenv(state)
        state[CONTROL_WORD] |= ODD_MODE
        libm.fesetenv(state)
        assert TINY * np.float32(2.0**100) == 0
        result = function()
        libm.fegetenv(state)
        assert state[CONTROL_WORD] & ODD_MODE == ODD_MODE, "the caller's state has changed"
        return result

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


@pytest.mark.parametrize("options", [{"backends": ["reference"]}, {}, {"compile_mode": "lazy"}], ids=str)
def test_the_callers_mode_reaches_no_answer_and_no_cached_weight(options, tmp_path):
    nodes = [
        node("Mul", "w third", "folded"),
        node("Mul", "few third", "small"),
        node("MatMul", "x folded", "product"),
        node("Add", "product small", "y"),
    ]
    feed, third = {"x": ones(300, 64)}, np.float32(1 / 3)
    weights = {"w": 5 * TINY * ones(64, 96), "few": 5 * TINY * ones(96), "third": third}
    path = tmp_path / "model.onnx"
    path.write_bytes(make_model(nodes, feed, "y folded", weights).SerializeToString())
    each = 5 * TINY * third

    def run():
        session = open_session(path, threads=2, cache_dir=str(tmp_path / "cache"), **options)
        return session.run(None, feed)

    for y, folded in (on_a_flushing_thread(run), run()):
        assert (folded == each).all()
        assert (y == 65 * each).all()

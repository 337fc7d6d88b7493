"""Padding is skipped only where that changes no answer."""

import logging

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

F32 = np.float32
WIDTH = 32
LEAST = np.finfo(F32).min
MASK = F32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
DEAD = MASK == 0
TOKENS = (F32, ["batch", "length", WIDTH])


def attention(nodes=(), weights=None, fill=-10000, after=(), pools=True, queries="q"):
    """One head. `nodes` make its keys `k` from `x`, and `after` may make `z` from its result `y`.

    Outputs may be zeros only in self attention, where the queries are `given` too.
    """
    nodes = [
        node("MatMul", "given entry", "x"),  # cheap nodes are packed only after a costly one
        *(nodes or [node("Mul", "x one", "k")]),
        node("Sub", "one mask", "unwanted"),
        node("Greater", "unwanted zero", "is_masked"),
        node("Where", "is_masked fill zero", "bias_2d"),
        node("Unsqueeze", "bias_2d axis_1", "bias"),
        node("Transpose", "k", "k_t", perm=[0, 2, 1]),
        node("MatMul", [queries if pools else "given", "k_t"], "products"),
        node("Add", "products bias", "scores"),
        node("Softmax", "scores", "weights", axis=-1),
        node("MatMul", "weights v", "y"),
        *(after or [node("MatMul", "y head", "z")]),
    ]
    if pools:
        nodes += [
            node("Unsqueeze", "mask last", "column"),
            node("Mul", "z column", "kept"),
            node("ReduceSum", "kept axis_1", "out", keepdims=0),
        ]
    constants = {"one": F32(1), "zero": F32(0), "two": F32(2), "tiny": F32(1e-6), "fill": F32(fill)}
    constants |= {"axis_1": [1], "last": [-1], "head": random(WIDTH, WIDTH) / 6, "ones": np.ones(WIDTH, F32)}
    constants |= {"entry": np.eye(WIDTH, dtype=F32)}
    inputs = {"given": TOKENS, "q": TOKENS, "v": TOKENS, "mask": (F32, ["batch", "length"])}
    return make_model(nodes, inputs, "out" if pools else "z", constants | (weights or {}), opset=23)


def feed(**at_dead_tokens):
    values = {name: random(*MASK.shape, WIDTH, seed=seed) for seed, name in enumerate("xqv")}
    for name, value in at_dead_tokens.items():
        values[name][DEAD] = value
    return {"given": values.pop("x"), **values, "mask": MASK}


def findings(session, verdict):
    return [each for each in session.report()["skipping"] if (each["work"], each["verdict"]) == ("padding", verdict)]


class Checked:
    """Runs a model on `cpu` and holds it against `reference`."""

    def __init__(self, model, caplog, **options):
        caplog.set_level(logging.INFO, "ferrule")
        self.caplog = caplog
        self.session = open_session(model, backends=["cpu"], **options)
        self.reference = open_session(model, backends=["reference"])

    def why_computed(self, given, tolerance=1e-4):
        """The cause that the log gives for computing the padding in this run, or None."""
        self.caplog.clear()
        (got,), (self.expected,) = self.session.run(None, given), self.reference.run(None, given)
        assert_close(*(np.where(np.isinf(each), np.nan, each) for each in (got, self.expected)), tolerance)
        return next((line for line in self.caplog.messages if "padding is computed" in line), None)


# ---- Odd values at masked positions ----


@pytest.mark.parametrize("fill", [-10000, LEAST, -np.inf])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", "xqv")
def test_what_is_not_finite_spreads_as_the_graph_says(name, poison, fill, caplog):
    model = Checked(attention(fill=fill), caplog)
    assert findings(model.session, "skipped")
    assert "an infinity or a NaN" in model.why_computed(feed(**{name: poison}))
    assert np.isnan(model.expected).any()
    assert model.why_computed(feed()) is None


def test_a_huge_key_outweighs_a_finite_fill(caplog):
    model = Checked(attention(), caplog)
    model.why_computed(feed())
    unspoilt = model.expected
    assert "too weak" in model.why_computed(feed(x=1e5))
    assert not np.allclose(model.expected, unspoilt, atol=0.1)
    assert Checked(attention(fill=LEAST), caplog).why_computed(feed(x=1e5)) is None
    assert "overflow" in Checked(attention(fill=LEAST), caplog).why_computed(feed(x=1e34))


@pytest.mark.parametrize("fill", [5, 0, -1, -20, -100, -999, -1001, -3000])
@pytest.mark.parametrize("size", [1, 300])
def test_a_weak_fill(fill, size, caplog):
    Checked(attention(fill=fill), caplog).why_computed(feed(x=size))


# ---- Operators that can fail in a dead row alone ----

SQUARE = node("Mul", "x x", "s")
HAZARDS = {
    "log": ([SQUARE, node("Log", "s", "k", name="culprit")], 0, "logarithm"),
    "root": ([node("Add", "x nine", "s"), node("Sqrt", "s", "k", name="culprit")], -10, "root of a negative"),
    "power": ([node("Add", "x nine", "s"), node("Pow", "s tiny", "k", name="culprit")], -10, "root of a negative"),
    "divide": ([node("Div", "x x", "k", name="culprit")], 0, "divide by 0"),
    "reciprocal": ([node("Reciprocal", "x", "k", name="culprit")], 0, "divide by 0"),
    "exp": ([node("Exp", "x", "k", name="culprit")], 100, "overflow"),
    "cube": ([node("Pow", "x nine", "k", name="culprit")], 1e5, "overflow"),
    "layer norm": ([node("LayerNormalization", "x ones", "k", epsilon=0.0, name="culprit")], 3, "no epsilon"),
    "rms norm": ([node("RMSNormalization", "x ones", "k", epsilon=0.0, name="culprit")], 0, "no epsilon"),
    "length": ([node("ReduceL2", "x last", "s"), node("Div", "x s", "k", name="culprit")], 0, "divide by 0"),
    "float16": (
        [node("Cast", "x", "s", to=TensorProto.FLOAT16, name="culprit"), node("Cast", "s", "k", to=TensorProto.FLOAT)],
        7e4,
        "overflow float16",
    ),
}


@pytest.mark.parametrize("kind", HAZARDS)
def test_an_operator_that_fails_in_a_dead_row(kind, caplog):
    nodes, value, cause = HAZARDS[kind]
    model = Checked(attention(nodes, {"nine": F32(9)}, LEAST), caplog)
    why = model.why_computed(feed(x=value))
    assert "'culprit" in why and cause in why
    assert np.isnan(model.expected).any()


def test_a_weight_that_is_not_finite(caplog):
    w = random(WIDTH, 2 * WIDTH)
    w[3, 40] = np.nan
    nodes = [node("MatMul", "x w", "wide", name="culprit"), node("MatMul", "wide narrow", "k")]
    model = Checked(attention(nodes, {"w": w, "narrow": random(2 * WIDTH, WIDTH)}), caplog)
    assert "'culprit' has a weight" in model.why_computed(feed())


def test_a_nan_that_cannot_leave_its_row_prevents_nothing(caplog):
    after = [node("MatMul", "y head", "h"), node("ReduceL2", "h last", "length"), node("Div", "h length", "z")]
    assert "divide by 0" in Checked(attention(after=after), caplog).why_computed(feed())
    model = attention(after=after, pools=False)
    (got,) = open_session(model, padding="zero").run(None, feed())
    assert_close(got, np.where(DEAD[..., None], 0, run_onnxruntime(model, feed())[0]))


# ---- Each rule bounds its operator ----


def chain(*steps):
    """Each step is an operator, its inputs and any attributes. `_` is the result so far, and `$N` that of step N."""
    nodes = []
    for index, (op, inputs, *attributes) in enumerate(steps):
        inputs = inputs.replace("_", f"${index - 1}" if index else "x")
        nodes.append(node(op, inputs, "k" if index + 1 == len(steps) else f"${index}", **dict(*attributes)))
    return nodes


# Columns of equal weights make the bounds of products exact for a row of equal values.
EVEN = np.full((WIDTH, WIDTH), 1 / 16, F32)
TALL = np.full((4 * WIDTH, WIDTH), 1 / 32, F32)
UNEVEN = np.where(np.arange(WIDTH) == 7, F32(8), EVEN / 100)
LOWBIT = {"domain": "com.microsoft", "K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 16}
RULE_WEIGHTS = {
    "even": EVEN,
    "tall": TALL,
    "wide": TALL.T.copy(),
    "wide16": TALL.T.astype(np.float16),
    "uneven": UNEVEN,
    "unevenT": UNEVEN.T.copy(),
    "threes": np.full(WIDTH, 3, F32),
    "half": F32(0.5),
    "minusHalf": F32(-0.5),
    "step": F32(1 / 16),
    "point": np.uint8(100),
    "signed": np.full((WIDTH, WIDTH), 90, np.int8),
    "unsigned": np.full((WIDTH, WIDTH), 140, np.uint8),
    "nibbles": np.full((WIDTH, 2, 8), 0xFF, np.uint8),
    "scales": np.full((WIDTH, 2), 1 / 64, F32),
    "points": np.zeros((WIDTH, 1), np.uint8),
    "rows": [0, 0, WIDTH],
    "first": np.zeros(WIDTH, np.int64),
    "start": [0],
    "stop": [1],
    "repeats": [1, 1, WIDTH],
}
QUANTISED = ("QuantizeLinear", "_ step point")
TO_FLOAT = ("Cast", "_", {"to": TensorProto.FLOAT})
UNARY = "Abs Neg Relu Gelu HardSwish Mish ThresholdedRelu Elu Selu Sigmoid HardSigmoid Softplus Softsign Tanh Erf Atan"
RULES = {op: [(op, "_")] for op in f"{UNARY} Sinh Asinh Sin Cos Sign Floor Ceil Round Exp".split()} | {
    "leaky": [("LeakyRelu", "_", {"alpha": -3.0})],
    "prelu": [("PRelu", "_ threes")],
    "clip": [("Clip", "_ half two")],
    "sums": [("Add", "_ threes"), ("Sub", "_ minusHalf"), ("Sum", "_ x x"), ("Mean", "_ x"), ("MatMul", "_ even")],
    "products": [("Mul", "_ threes"), ("Mul", "_ x"), ("Div", "_ half"), ("MatMul", "_ even")],
    "powers": [("Pow", "_ two"), ("Add", "_ one"), ("Log", "_"), ("Pow", "_ threes")],
    "choices": [("Less", "x zero"), ("Where", "_ threes x"), ("Max", "_ x"), ("Min", "_ threes"), ("MatMul", "_ even")],
    "softmax": [("Softmax", "_"), ("Mul", "_ x")],
    "log softmax": [("LogSoftmax", "_"), ("Neg", "_")],
    "matmul": [("MatMul", "_ wide"), ("MatMul", "_ tall")],
    "one large column": [("MatMul", "_ uneven")],
    "transposed weights": [("Transpose", "unevenT"), ("MatMul", "x _")],
    "float16 weights": [("Cast", "wide16", {"to": TensorProto.FLOAT}), ("MatMul", "x _"), ("MatMul", "_ tall")],
    "int8 weights": [QUANTISED, ("MatMulInteger", "_ signed point"), TO_FLOAT, ("Mul", "_ tiny"), ("Add", "_ zero")],
    "uint8 weights": [QUANTISED, ("MatMulInteger", "_ unsigned point point"), TO_FLOAT, ("Mul", "_ tiny")],
    "dequantised": [QUANTISED, ("DequantizeLinear", "_ step point"), ("Relu", "_"), ("MatMul", "_ even")],
    "4 bits": [("MatMulNBits", "_ nibbles scales", LOWBIT)],
    "4 bits with zero points": [("MatMulNBits", "_ nibbles scales points", LOWBIT | {"accuracy_level": 4})],
    "layer norm": [("LayerNormalization", "_ threes threes"), ("Abs", "_"), ("Mul", "_ x")],
    "rms norm": [("RMSNormalization", "_ threes"), ("MatMul", "_ even")],
    "unfused norm": [
        ("Mul", "x x"),
        ("ReduceSum", "_ last"),
        ("Mul", "_ step"),
        ("Add", "_ tiny"),
        ("Pow", "_ minusHalf"),
        ("Mul", "x _"),
        ("MatMul", "_ even"),
    ],
    "unit length": [("ReduceL2", "x last"), ("Clip", "_ tiny"), ("Div", "x _"), ("MatMul", "_ even")],
    "over another's length": [("Tanh", "x"), ("ReduceL2", "_ last"), ("Add", "_ half"), ("Div", "x _")],
    "reductions": [
        ("ReduceSum", "x last"),
        ("ReduceMean", "x last"),
        ("ReduceMax", "x last"),
        ("ReduceSumSquare", "x last"),
        ("ReduceL1", "x last"),
        ("Sum", "x $0 $1 $2 $3 $4"),
    ],
    "concat": [("Concat", "x x x x", {"axis": -1}), ("MatMul", "_ tall")],
    "gather": [("Gather", "_ first", {"axis": -1}), ("MatMul", "_ even")],
    "expand": [("Slice", "_ start stop last"), ("Expand", "_ repeats"), ("MatMul", "_ even")],
}


@pytest.mark.parametrize("kind", RULES)
def test_the_bound_of_a_key(kind, caplog):
    """Finds the largest queries that still skip. If a bound is too low, a dead key already counts there."""
    isa = CPU_ISAS[len(kind) % len(CPU_ISAS)]
    averaging = np.full((WIDTH, WIDTH), 1 / WIDTH, F32)
    mattered = False
    for entry, dead_row in (averaging, 2), (averaging, -2), (np.eye(WIDTH, dtype=F32), 2 * np.eye(WIDTH)[0]):
        model = Checked(attention(chain(*RULES[kind]), RULE_WEIGHTS | {"entry": entry}, -2000), caplog, cpu_isa=isa)
        assert findings(model.session, "skipped")
        values = feed(x=dead_row, v=1000)
        values["given"][~DEAD] = 0
        for sign in 1, -1:
            low, high = 1e-4, 1e6
            for _ in range(10):
                size = np.sqrt(low * high)
                values["q"][:] = sign * size
                low, high = (low, size) if model.why_computed(values, 1e-2) else (size, high)
                values["q"][:] = 0  # after failures in a row, the session would stop trying for a while
                model.session.run(None, values)
            assert low > 1e-4
            values["q"][:] = sign * 1e6
            mattered |= np.abs(model.reference.run(None, values)[0]).max() > 100
    assert mattered


def test_unfused_norms_keep_a_deep_model_bounded(caplog):
    """Intervals alone would grow a millionfold with each of them."""
    layer = [("MatMul", "_ head"), ("ReduceL2", "_ last"), ("Max", "_ tiny")]
    steps = [step for first in range(0, 40, 4) for step in [*layer, ("Div", f"${first} _")]]
    assert Checked(attention(chain(*steps)), caplog).why_computed(feed()) is None


# ---- Summaries of weights ----


def with_large_weights():
    weights = {"up": random(WIDTH, 4096) / 6, "down": random(4096, WIDTH) / 6400}
    return attention(chain(("MatMul", "_ up"), ("MatMul", "_ down")), weights)


def test_weights_are_summarised_once_and_only_for_padding():
    session = open_session(with_large_weights())
    sizes = []
    for given in feed() | {"mask": np.ones_like(MASK)}, feed(), {name: each[:1] for name, each in feed().items()}:
        session.run(None, given)
        sizes.append(session.stats()["prepared_bytes"])
    assert sizes[0] < sizes[1] == sizes[2] < sizes[0] + 1000


def test_a_file_that_is_overwritten_before_the_first_padding(tmp_path):
    onnx.save(model := with_large_weights(), path := tmp_path / "model.onnx")
    session = open_session(path, cache_dir="")
    session.run(None, feed() | {"mask": np.ones_like(MASK)})
    session.wait()
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(session.run(None, feed()), run_onnxruntime(model, feed()))

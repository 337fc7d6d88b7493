"""Spelled-out attention that becomes the inner operator, and near misses that must not, against ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest
from decoders import BOOL, END, FLOAT, LOWEST, Builder, Sizes, decoder, encoder_decoder
from support import assert_close, make_model, open_session, random, run_cli, run_onnxruntime

import ferrule

HEADS, KV_HEADS, SIZE = 4, 2, 8
ROLES = dict(enumerate(["q", "k", "v", "past_k", "past_v", "mask", "bias", "padding"])) | {13: "cos", 15: "sinks"}


@pytest.fixture
def raised(tmp_path):
    """Gives, for each raised attention of a model, the names of the inputs that it has and its attributes."""

    def read(model):
        onnx.save(model, tmp_path / "model.onnx")
        text = run_cli("explain", tmp_path / "model.onnx", "--dump", "raise_attention").stdout
        found = []
        for inputs, attributes in re.findall(r"ferrule\.Attention\((.*)\)(.*)#", text):
            inputs = re.sub(r"\[.*?\]|\{.*?\}", "", inputs).split(", ")
            each = {ROLES[i]: True for i, name in enumerate(inputs) if i in ROLES and name != "_"}
            found.append(each | {key: float(value) for key, value in re.findall(r"(\w+)=(\S+)", attributes)})
        return found

    return read


def paddings(total):
    """A row each that is full, padded on the left, padded on the right, holed, and wholly masked."""
    keys = np.arange(total)
    return np.array([keys >= 0, keys >= total - 2, keys < total - 1, keys % 3 != 1, keys < 0], np.int64)


# ---- One layer, in many spellings ----


class Layer(Builder):
    """The parts of one attention with a cache. A test spells what it is about, and `finish` does the rest."""

    def __init__(self, kv_heads=KV_HEADS, dtype=np.float32):
        super().__init__(Sizes(heads=HEADS, kv_heads=kv_heads, head_size=SIZE))
        self.dtype = dtype
        self.count, self.past = self.size("q", 2), self.size("past_k", 2)
        self.total = self.Add(self.past, self.count)
        self.queries = self.Unsqueeze(self.Range(self.past, self.total, 1), [1])
        self.keys = self.Range(0, self.total, 1)
        self.new = {"q": "q", "k": "k", "v": "v"}

    def cached(self, part):
        joined = self.Concat(f"past_{part}", self.new[part], axis=2, to_names=[f"present_{part}"])
        return self.repeat_heads(joined, HEADS // self.sizes.kv_heads)

    def scores(self):
        return self.MatMul(self.new["q"], self.Transpose(self.cached("k"), perm=[0, 1, 3, 2]))

    def seen(self):
        return self.And(self.LessOrEqual(self.keys, self.queries), self.padding_mask("padding"))

    def filled(self, value, *sizes):
        return self.ConstantOfShape(self.shape(*sizes), value=onnx.numpy_helper.from_array(np.float32([value])))

    def finish(self, scores=None, weights=None, more_outputs=()):
        weights = weights or self.Softmax(scores, axis=-1)
        self.MatMul(weights, self.cached("v"), to_names=["y"])
        return self.model(more_outputs)

    def model(self, more_outputs=()):
        kv = (self.dtype, ["batch", self.sizes.kv_heads, None, SIZE])
        inputs = {"q": (self.dtype, ["batch", HEADS, "count", SIZE]), "padding": (np.int64, ["batch", "total"])}
        inputs |= dict.fromkeys(["k", "v", "past_k", "past_v"], kv)
        return make_model(self.nodes, inputs, ["y", "present_k", "present_v", *more_outputs], self.weights, 23)

    def feed(self, past, count):
        padding = paddings(past + count)
        lengths = {"k": count, "v": count, "past_k": past, "past_v": past}
        feed = {name: random(5, self.sizes.kv_heads, n, SIZE, seed=i) for i, (name, n) in enumerate(lengths.items())}
        feed["q"] = random(5, HEADS, count, SIZE)
        return {name: array.astype(self.dtype) for name, array in feed.items()} | {"padding": padding}

    def check(self, model, tolerance=1e-5, **changes):
        session = open_session(model, require_full=True)
        for past, count in (0, 5), (4, 3), (7, 1), (66, 2):
            feed = self.feed(past, count)
            feed |= {name: change(feed[name]) for name, change in changes.items()}
            assert_close(session.run(None, feed), run_onnxruntime(model, feed), tolerance)
        return session


def by_gather(b):
    """transformers 4.53 and later, traced: the padding is looked up by a flat index."""
    rows = b.Unsqueeze(b.Range(0, b.size("q", 0), 1), [1, 2, 3])
    index = b.Add(b.keys, b.Mul(rows, b.size("padding", 1)))
    flags = b.Gather(b.Flatten(b.Cast("padding", to=BOOL), axis=2), index)
    flags = b.Reshape(b.Reshape(flags, [-1]), b.Shape(index))
    return b.Add(b.scores(), b.additive(b.And(b.LessOrEqual(b.keys, b.queries), flags)))


def by_tuples(b):
    """The same through torch.export."""
    rows = b.Unsqueeze(b.Range(0, b.size("q", 0), 1), [1, 2, 3])
    shape = b.Shape(b.Max(rows, b.keys))
    tuples = b.Concat(*(b.Unsqueeze(b.Expand(each, shape), [-1]) for each in (rows, b.keys)), axis=-1)
    seen = b.And(b.Not(b.Greater(b.keys, b.queries)), b.GatherND(b.Cast("padding", to=BOOL), tuples))
    return b.Add(b.Where(seen, 0.0, -np.inf), b.scores())


def by_assignment(b):
    """transformers 4.38 to 4.52: a triangle as wide as the padding, into which that is written."""
    batch, width = b.size("q", 0), b.size("padding", 1)
    mask = b.Trilu(b.filled(LOWEST, b.count, width), 1)
    mask = b.Mul(mask, b.Cast(b.Greater(b.Range(0, width, 1), b.queries), to=FLOAT))
    mask = b.Expand(b.Unsqueeze(mask, [0, 1]), b.shape(batch, 1, 1, 1))
    is_padding = b.Equal(b.Add(mask, b.Cast(b.Unsqueeze("padding", [1, 2]), to=FLOAT)), 0.0)
    axes = [b.Reshape(b.Range(0, b.size(mask, i), 1), [-1] + [1] * (3 - i)) for i in range(4)]
    tuples = b.Concat(*(b.Unsqueeze(b.Expand(each, b.Shape(mask)), [-1]) for each in axes), axis=-1)
    mask = b.ScatterND(mask, tuples, b.Reshape(b.Where(is_padding, LOWEST, mask), b.Shape(mask)))
    scores = b.scores()
    return b.Add(scores, b.Slice(mask, [0], b.shape(b.size(scores, 3)), [3]))


def by_blocks(b, block=0.0):
    """transformers before 4.38: zeros for the past, then a triangle, plus the inverted padding."""
    places = b.Range(0, b.count, 1)
    triangle = b.Where(b.Less(places, b.Reshape(b.Add(places, 1), [-1, 1])), 0.0, b.filled(LOWEST, b.count, b.count))
    causal = b.Unsqueeze(b.Concat(b.filled(block, b.count, b.past), triangle, axis=-1), [0, 1])
    inverted = b.Sub(1.0, b.Cast(b.Expand(b.Unsqueeze("padding", [1, 2]), b.shape(1, 1, b.count, 1)), to=FLOAT))
    return b.Add(b.scores(), b.Add(b.Where(b.Cast(inverted, to=BOOL), LOWEST, inverted), causal))


def by_stored(b, triangle=None):
    """GPT-2 and GPT-Neo: rows of a stored matrix choose between the scores and a constant."""
    triangle = np.tri(80, dtype=bool) if triangle is None else triangle
    rows = b.Slice(triangle[None, None], b.shape(b.past, 0), b.shape(b.total, b.total), [2, 3])
    return b.Where(rows, b.scores(), -1e4)


def inverted_padding(b):
    return b.Mul(b.Sub(1.0, b.Cast(b.Unsqueeze("padding", [1, 2]), to=FLOAT)), -1e4)


def window(b, width):
    return b.And(b.seen(), b.Less(b.Sub(b.queries, b.keys), width))


def from_the_padding(b):
    """The queries' positions are counted back from the end of the padding mask."""
    keys = b.Range(0, b.size("padding", 1), 1)
    queries = b.Add(b.Range(0, b.count, 1), b.Sub(b.size("padding", 1), b.count))
    return b.Add(b.scores(), b.additive(b.GreaterOrEqual(b.Unsqueeze(queries, [1]), keys)))


def with_hole(matrix):
    matrix[5, 2] = False
    return matrix


CAUSAL = {"causal": 1, "padding": True}
BAND = np.tri(80, dtype=bool) & ~np.tri(80, k=-3, dtype=bool)
PROVED = {
    "gather": (by_gather, CAUSAL),
    "tuples": (by_tuples, CAUSAL),
    "assignment": (by_assignment, CAUSAL),
    "blocks": (by_blocks, CAUSAL),
    "stored": (by_stored, {"causal": 1}),
    "stored band": (lambda b: by_stored(b, BAND), {"causal": 1, "window": 3}),
    "stored, then padding": (lambda b: b.Add(by_stored(b), inverted_padding(b)), {"causal": 1, "mask": True}),
    "stored band, then causal": (
        lambda b: b.Add(by_stored(b, BAND), b.additive(b.seen())),
        {"causal": 1, "window": 3, "mask": True},
    ),
    "window": (lambda b: b.Add(b.scores(), b.additive(window(b, 3))), CAUSAL | {"window": 3}),
    "lookahead": (
        lambda b: b.Add(b.scores(), b.additive(b.Less(b.keys, b.Add(b.queries, 3)))),
        {"causal": 1, "lookahead": 2},
    ),
    "from the padding": (from_the_padding, {"causal": 1}),
    "choice": (lambda b: b.Where(b.Not(b.seen()), LOWEST, b.scores()), CAUSAL),
    "choice, then scale": (lambda b: b.Div(b.Where(b.seen(), b.scores(), -3e4), 4.0), CAUSAL),
    "bias, then choice": (
        lambda b: b.Where(b.seen(), b.Add(b.scores(), random(HEADS, 1, 1)), LOWEST),
        CAUSAL | {"bias": True},
    ),
}
TENSORS = {
    "strictly before": lambda b: b.Add(b.scores(), b.additive(b.Less(b.keys, b.queries))),
    "from the first key": lambda b: b.Add(b.scores(), b.additive(b.LessOrEqual(b.keys, b.Sub(b.queries, b.past)))),
    "twice the distance": lambda b: b.Add(b.scores(), b.additive(b.LessOrEqual(b.keys, b.Mul(b.queries, 2)))),
    "a prefix too": lambda b: b.Add(b.scores(), b.additive(b.Or(b.seen(), b.Less(b.keys, 2)))),
    "padding lets through": lambda b: b.Add(
        b.scores(), b.additive(b.Or(b.LessOrEqual(b.keys, b.queries), b.padding_mask("padding")))
    ),
    "reversed keys": lambda b: b.Add(b.scores(), b.Slice(b.additive(b.seen()), [-1], [-END], [3], [-1])),
    "a small penalty": lambda b: b.Add(b.scores(), b.Where(b.seen(), 0.0, -2.0)),
    "not zero where seen": lambda b: b.Add(b.scores(), b.Where(b.seen(), 1e7, LOWEST)),
    "a masked past": lambda b: by_blocks(b, LOWEST),
    "a hole in the stored mask": lambda b: by_stored(b, with_hole(np.tri(80, dtype=bool))),
    "relative bias": lambda b: b.Add(
        b.scores(), b.Transpose(b.Gather(random(160, HEADS), b.Sub(b.keys, b.queries)), perm=[2, 0, 1])
    ),
}
MASKING = ["causal", "window", "lookahead", "padding", "mask", "bias"]


def masking(attention):
    return {key: attention[key] for key in MASKING if key in attention}


@pytest.mark.parametrize("name", PROVED)
def test_a_causal_mask_is_not_built(name, raised):
    b, (spell, expected) = Layer(), PROVED[name]
    model = b.finish(spell(b))
    (attention,) = raised(model)
    assert masking(attention) == expected and "past_k" in attention
    b.check(model)
    b.check(model, padding=lambda flags: flags * np.resize([1, 2, -1], flags.shape[1]))


@pytest.mark.parametrize("name", TENSORS)
def test_another_mask_stays_a_tensor(name, raised):
    b = Layer()
    model = b.finish(TENSORS[name](b))
    (attention,) = raised(model)
    assert masking(attention) == {"mask": True} and "past_k" in attention
    b.check(model)


def guarded(b, scores, value=0.0):
    weights = b.Softmax(scores, axis=-1)
    return b.Where(b.IsNaN(weights), value, weights)


def with_sinks(b, scores, sinks=None, end=-1, start=0):
    sinks = random(1, HEADS, 1, 1) if sinks is None else sinks
    joined = b.Concat(scores, b.Expand(sinks, b.shape(b.size("q", 0), HEADS, b.count, 1)), axis=-1)
    weights = b.Softmax(b.Sub(joined, b.ReduceMax(joined, [-1])), axis=-1)
    return b.Slice(weights, [start], [end], [3])


def masked(b, scores=None, fill=LOWEST):
    return b.Add(scores or b.scores(), b.Where(b.seen(), 0.0, fill))


def softmax(b, scores, axis=-1):
    return b.Softmax(scores, axis=axis)


def both_scaled(b):
    root = b.Sqrt(b.Div(1.0, b.Sqrt(b.Cast(b.Shape("q", start=-1), to=FLOAT))))
    return b.MatMul(b.Mul("q", root), b.Mul(b.Transpose(b.cached("k"), perm=[0, 1, 3, 2]), root))


WEIGHTS = {
    "guard": (lambda b: guarded(b, masked(b, fill=-np.inf)), {"masked_rows": 2}),
    "no guard": (lambda b: softmax(b, masked(b, fill=-np.inf)), {"position_fill": -np.inf}),
    "scales from a shape": (
        lambda b: softmax(b, masked(b, both_scaled(b))),
        {"scale": pytest.approx(SIZE**-0.5, 1e-5)},
    ),
    "soft cap": (
        lambda b: softmax(b, masked(b, b.Mul(b.Tanh(b.Div(b.Mul(b.scores(), 0.5), 2.0)), 3.0))),
        {"softcap": 3, "scale": 0.75},
    ),
    "sinks": (lambda b: with_sinks(b, masked(b)), {"sinks": True}),
    "one sink": (lambda b: with_sinks(b, masked(b, fill=-np.inf), np.float32(0.5)), {"sinks": True}),
}
MISSES = {
    "a guard that gives ones": lambda b: guarded(b, masked(b, fill=-np.inf), 1.0),
    "a softmax over queries": lambda b: softmax(b, masked(b), 2),
    "a negative scale": lambda b: softmax(b, masked(b, b.Mul(b.scores(), -0.5))),
    "a scale for each head": lambda b: softmax(b, masked(b, b.Mul(b.scores(), random(HEADS, 1, 1)))),
    "a scale after a sum": lambda b: softmax(b, b.Mul(masked(b), 0.5)),
    "a cap after the mask": lambda b: softmax(b, b.Mul(b.Tanh(masked(b)), 3.0)),
    "a tanh alone": lambda b: softmax(b, masked(b, b.Tanh(b.scores()))),
    "sinks for each row": lambda b: with_sinks(b, masked(b), random(5, 1, 1, 1)),
    "the wrong column dropped": lambda b: with_sinks(b, masked(b), start=1, end=END),
    "weights rounded": lambda b: b.Cast(b.Cast(softmax(b, masked(b)), to=onnx.TensorProto.FLOAT16), to=FLOAT),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_what_lies_between_the_products(name, raised):
    b, (spell, expected) = Layer(), WEIGHTS[name]
    model = b.finish(weights=spell(b))
    (attention,) = raised(model)
    assert {key: attention[key] for key in expected | CAUSAL} == expected | CAUSAL
    b.check(model)


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_left_alone(name, raised):
    b = Layer()
    model = b.finish(weights=MISSES[name](b))
    assert raised(model) == []
    b.check(model, 1e-3 if name == "weights rounded" else 1e-5)


def test_weights_that_are_also_an_output_are_left_alone(raised):
    b = Layer()
    weights = softmax(b, masked(b))
    model = b.finish(weights=weights, more_outputs=[weights])
    assert raised(model) == []
    b.check(model)


@pytest.mark.parametrize("part", ["k", "v", "past_k", "past_v"])
@pytest.mark.parametrize("name", ["guard", "sinks"])
def test_a_nan_in_a_masked_key_spreads_as_in_the_graph(name, part):
    def spoil(array):
        array[1:4, 0, -1:, 0] = np.nan
        return array

    b = Layer()
    b.check(b.finish(weights=WEIGHTS[name][0](b)), **{part: spoil})


def test_float16_keeps_its_cache_in_float16(raised):
    b = Layer(dtype=np.float16)
    scores = b.Add(b.Mul(b.scores(), np.float16(0.25)), b.Where(b.seen(), np.float16(0), np.float16(-np.inf)))
    model = b.finish(weights=b.Cast(softmax(b, b.Cast(scores, to=FLOAT)), to=onnx.TensorProto.FLOAT16))
    (attention,) = raised(model)
    assert masking(attention) == CAUSAL and "past_k" in attention
    b.check(model, 2e-3)


def random_condition(b, dice, depth):
    """Mostly a part of a causal mask, and now and then something slightly different."""

    def pick(*choices):
        return choices[dice.integers(len(choices))]

    kind = (
        pick("compare", "compare", "padding", "triangle") if depth == 0 else pick("And", "And", "And", "Or", "Not", "")
    )
    if kind == "compare":
        shift = pick(0, 0, 0, 1, -1, -3, 2)
        sides = [b.keys, b.Add(b.queries, shift)] if pick(0, 1) else [b.Sub(b.keys, b.queries), shift]
        op = pick("LessOrEqual", "LessOrEqual", "Less", "Greater", "GreaterOrEqual", "Equal")
        mirror = {"LessOrEqual": "GreaterOrEqual", "Less": "Greater"}.get(op)
        return getattr(b, mirror)(*sides[::-1]) if mirror and pick(0, 1) else getattr(b, op)(*sides)
    if kind == "padding":
        flags = b.Unsqueeze("padding", [1, 2])
        ways = [lambda: b.Cast(flags, to=BOOL), lambda: b.Equal(flags, 1), lambda: b.Greater(flags, 0)]
        ways += [lambda: b.Not(b.Cast(b.Sub(1, flags), to=BOOL)), lambda: b.Not(b.Equal(b.Cast(flags, to=FLOAT), 0.0))]
        return pick(*ways)()
    if kind == "triangle":
        diagonal = b.Add(pick(b.past, b.past, b.past, 0), pick(0, 0, 1, -2))
        return b.Cast(b.Trilu(b.filled(1, b.count, b.total), diagonal, upper=pick(0, 0, 1)), to=BOOL)
    operands = [random_condition(b, dice, depth - 1) for _ in range(1 + (kind in ("And", "Or")))]
    return getattr(b, kind)(*operands) if kind else operands[0]


@pytest.mark.parametrize("seed", range(0, 100, 20))
def test_random_masks(seed):
    for dice in map(np.random.default_rng, range(seed, seed + 20)):
        b = Layer()
        scores = b.scores()
        for _ in range(dice.integers(1, 3)):
            seen, fill = random_condition(b, dice, dice.integers(3)), float(dice.choice([LOWEST, -np.inf, -1e30]))
            scores = b.Where(seen, scores, fill) if dice.random() < 0.3 else b.Add(scores, b.Where(seen, 0.0, fill))
        model = b.finish(weights=guarded(b, scores) if dice.random() < 0.5 else softmax(b, scores))
        b.check(model, padding=lambda flags: flags * np.resize([1, 1, 2, 1, -1], flags.shape[1]))


# ---- Operands ----


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("axis", [2, 1])
def test_heads_are_repeated_in_groups_and_not_in_turn(kv_heads, axis, raised):
    b = Layer(kv_heads)
    repeats = np.insert([1, 1, 1, 1], axis, HEADS // kv_heads)
    b.repeat_heads = lambda x, _: b.Reshape(
        b.Tile(b.Unsqueeze(x, [axis]), repeats), b.shape(b.size(x, 0), HEADS, -1, SIZE)
    )
    model = b.finish(masked(b))
    if axis == 2 or kv_heads == 2:
        assert any("past_k" in each for each in raised(model)) == (axis == 2)
    b.check(model)


def test_batch_and_heads_as_one_axis(raised):
    """BART, OPT and Bloom. The scores have four axes only while they are masked, and Bloom's bias has three."""
    b = Layer(HEADS)
    batch = b.size("q", 0)
    rows = b.Mul(batch, HEADS)
    q, k, v = (b.Reshape(x, b.shape(rows, -1, SIZE)) for x in ("q", b.cached("k"), b.cached("v")))
    bias = b.Mul(random(HEADS, 1), b.Cast(b.Unsqueeze(b.CumSum("padding", 1), [1]), to=FLOAT))
    bias = b.Reshape(bias, b.shape(b.Mul(b.size("padding", 0), HEADS), 1, b.size("padding", 1)))
    scores = b.Add(b.MatMul(q, b.Transpose(k, perm=[0, 2, 1])), bias)
    scores = masked(b, b.Reshape(scores, b.shape(batch, HEADS, b.count, b.size(k, 1))))
    b.MatMul(softmax(b, b.Reshape(scores, b.shape(rows, b.count, b.size(k, 1)))), v, to_names=["y"])
    for each in b.nodes:  # As in an export, the sizes of the new keys are those of the queries.
        if each.op_type == "Concat" and each.input[1] in ("k", "v"):
            each.input[1] = "q"
    model = b.model()
    (attention,) = raised(model)
    assert masking(attention) == CAUSAL | {"mask": True} and "past_k" in attention
    b.check(model)


def rotate_whole(b, x, cos, sin, half, sign=-1, doubled=True):
    cos, sin = (b.Concat(each, each if doubled else b.Neg(each), axis=-1) for each in (cos, sin))
    first, second = b.Slice(x, [0], [half], [3]), b.Slice(x, [half], [END], [3])
    turned = b.Concat(b.Neg(second), first, axis=-1) if sign < 0 else b.Concat(second, b.Neg(first), axis=-1)
    return b.Add(b.Mul(x, cos), b.Mul(sin, turned))


def rotate_halves(b, x, cos, sin, half, swapped=False):
    first, second = b.Split(x, [half, half], axis=3, to_names=["", ""])
    other = (sin, cos) if swapped else (cos, sin)
    real = b.Sub(b.Mul(first, cos), b.Mul(second, sin))
    return b.Concat(real, b.Add(b.Mul(first, other[1]), b.Mul(second, other[0])), axis=-1)


@pytest.mark.parametrize("half", [SIZE // 2, 2])
@pytest.mark.parametrize(
    ("rotate", "keywords"),
    [
        (rotate_whole, {}),
        (rotate_halves, {}),
        (rotate_whole, {"sign": 1}),
        (rotate_whole, {"doubled": False}),
        (rotate_halves, {"swapped": True}),
    ],
)
def test_rotation_is_taken_in_only_as_it_is_meant(rotate, keywords, half, raised):
    b = Layer()
    positions = b.Slice(b.CumSum("padding", 1), b.shape(b.past), [END], [1])
    angles = b.Mul(b.Unsqueeze(b.Cast(positions, to=FLOAT), [1, 3]), random(half))
    cos, sin = b.Cos(angles), b.Sin(angles)
    for part, x in ("q", "q"), ("k", b.Slice("q", [1], [1 + KV_HEADS], [1])):
        if 2 * half == SIZE:
            b.new[part] = rotate(b, x, cos, sin, half, **keywords)
        else:
            turned = rotate(b, b.Slice(x, [0], [2 * half], [3]), cos, sin, half, **keywords)
            b.new[part] = b.Concat(turned, b.Slice(x, [2 * half], [END], [3]), axis=3)
    model = b.finish(masked(b))
    (attention,) = raised(model)
    assert ("cos" in attention) == (not keywords)
    b.check(model)


def test_a_mask_that_reads_the_present_keeps_its_concat(raised):
    b = Layer()
    scores = b.scores()
    lengths = b.Unsqueeze(b.ReduceMax("present_k", [1, 3], keepdims=0), [1, 2])
    model = b.finish(masked(b, b.Add(scores, lengths)))
    (attention,) = raised(model)
    assert "past_k" not in attention
    b.check(model)


@pytest.mark.parametrize("is_bool", [True, False])
def test_the_standard_operator_takes_in_what_surrounds_it(is_bool, raised):
    b = Layer()
    seen = b.Expand(b.seen(), b.shape(1, 1, b.count, 1))
    b.Attention("q", b.cached("k"), b.cached("v"), seen if is_bool else b.Where(seen, 0.0, -np.inf), to_names=["y"])
    (attention,) = raised(b.model())
    assert masking(attention) == CAUSAL and "past_k" in attention
    b.check(b.model(), padding=lambda flags: flags | (np.arange(flags.shape[1]) == 0))


# ---- Without a cache ----


def uncached(causal, fill=LOWEST):
    b = Builder()
    scores = b.MatMul("q", b.Transpose("k", perm=[0, 2, 3, 1]))
    if causal:
        value = onnx.numpy_helper.from_array(np.float32([fill]))
        count, total = b.size("q", 2), b.size("k", 1)
        mask = b.Trilu(b.ConstantOfShape(b.shape(count, total), value=value), b.Add(b.Sub(total, count), 1))
        scores = b.Add(scores, mask)
    b.MatMul(b.Softmax(b.Add(scores, "bias"), axis=-1), "v", to_names=["y"])
    return make_model(b.nodes, dict.fromkeys(["q", "k", "v", "bias"], (np.float32, [None] * 4)), "y", b.weights)


def test_an_encoder_is_left_to_the_backend(raised):
    assert raised(uncached(causal=False)) == []


def test_without_a_cache_each_operand_may_broadcast(raised):
    model = uncached(causal=True)
    assert [masking(each) for each in raised(model)] == [{"causal": 1, "mask": True}]
    session, dice = open_session(model), np.random.default_rng(0)
    for _ in range(30):
        (qb, kb, vb, mb), (qh, kh, vh, mh) = dice.choice([1, 3], 4), dice.choice([1, 2], 4)
        count, total = dice.choice([1, 4, 6], 2)
        feed = {"q": random(qb, qh, count, SIZE), "k": random(kb, total, kh, SIZE), "v": random(vb, vh, total, 5)}
        feed["bias"] = random(mb, mh, 1, total)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def test_an_input_that_is_declared_a_scalar_has_no_known_rank(raised):
    b = Builder()
    scores = b.Add(b.MatMul("q", b.Transpose("q", perm=[0, 1, 3, 2])), np.triu(np.full((5, 5), LOWEST), 1))
    b.MatMul(b.Softmax(b.Add(scores, "bias"), axis=-1), "q", to_names=["y"])
    feed = {"q": random(2, 2, 5, SIZE), "bias": random(3, 1, 1, 1, 5)}
    model = make_model(b.nodes, {"q": feed["q"], "bias": (np.float32, [])}, "y", b.weights)
    assert raised(model) == []
    expected = run_onnxruntime(make_model(b.nodes, feed, "y", b.weights), feed)
    assert_close(open_session(model).run(None, feed), expected)


# ---- Whole decoders ----


@pytest.mark.parametrize(("form", "window"), [("plain", 0), ("plain_no_positions", 3), ("gpt2", 0), ("merged", 0)])
def test_a_decoder_with_padded_rows(form, window, raised):
    d = decoder(form, window=window)
    found = raised(d.model)
    assert [each["causal"] for each in found] == [1] * (4 if form == "merged" else 2)
    assert {each.get("window", 0) for each in found} == {window}
    session, past, seen = open_session(d.model), None, 0
    for count in 6, 1, 3:
        seen += count
        feed = d.feed(np.random.default_rng(seen).integers(0, 97, (5, count)), past, paddings(10)[:, :seen])
        expected = run_onnxruntime(d.model, feed)
        assert_close(session.run(None, feed), expected)
        past = expected[1:]


@pytest.mark.parametrize(("rows", "encoded"), [(5, 5), (5, 1)])
def test_an_encoders_keys_are_a_past_that_rows_may_share(rows, encoded, raised):
    model = encoder_decoder(merged=False).model
    assert [("k" in each, "past_k" in each) for each in raised(model)] == [(True, True), (False, True)] * 2
    feed = {"input_ids": np.arange(rows)[:, None], "encoder_attention_mask": paddings(6)[-rows:]}
    for seed, name in enumerate(each.name for each in model.graph.input if each.name.startswith("past")):
        feed[name] = random(encoded, 4, 6, 16, seed=seed) if "encoder" in name else random(rows, 4, 3, 16, seed=seed)
    assert_close(open_session(model).run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_mask": np.ones((1, 4), np.int64)}, "5 keys"),
        ({f"past_key_values.1.{part}": random(1, 2, 3, 16) for part in ("key", "value")}, "3 past keys"),
    ],
)
def test_a_mask_that_would_not_have_fitted_is_an_error(change, message):
    d = decoder("plain")
    session, feed = open_session(d.model), d.feed([7], [random(1, 2, 4, 16)] * 4)
    session.run(None, feed)
    with pytest.raises(ferrule.Error, match=message):
        session.run(None, feed | change)
    assert_close(session.run(None, feed), run_onnxruntime(d.model, feed))

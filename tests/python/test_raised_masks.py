"""Masks that are proved causal however they are spelled, and near misses that stay tensors, against ONNX Runtime."""

from itertools import permutations

import numpy as np
import pytest
from decoders import BOOL, END, FLOAT, LOWEST
from raising_support import CAUSAL, COARSE_FILL, HEADS, Layer, guarded, in_quarters, masking, raised, softmax
from support import random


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


def relative_bias(b):
    return b.Transpose(b.Gather(random(160, HEADS), b.Sub(b.keys, b.queries)), perm=[2, 0, 1])


def with_hole(matrix):
    matrix[5, 2] = False
    return matrix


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
    "relative bias": lambda b: b.Add(b.scores(), relative_bias(b)),
}


@pytest.mark.parametrize("name", PROVED)
def test_a_causal_mask_is_not_built(name):
    b, (spell, expected) = Layer(), PROVED[name]
    model = b.finish(spell(b))
    (attention,) = raised(model)
    assert masking(attention) == expected and "past_k" in attention
    b.check(model)
    b.check(model, padding=lambda flags: flags * np.resize([1, 2, -1], flags.shape[1]))


@pytest.mark.parametrize("name", TENSORS)
def test_another_mask_stays_a_tensor(name):
    b = Layer()
    model = b.finish(TENSORS[name](b))
    (attention,) = raised(model)
    assert masking(attention) == {"mask": True} and "past_k" in attention
    b.check(model)


ADDENDS = {
    "bias": relative_bias,
    "seen": lambda b: b.Where(b.seen(), 0.0, COARSE_FILL),
    "causal": lambda b: b.Where(b.LessOrEqual(b.keys, b.queries), 0.0, LOWEST),
    "padding": lambda b: b.Where(b.padding_mask("padding"), 0.0, COARSE_FILL),
    "stripes": lambda b: b.Where(b.And(b.padding_mask("padding"), b.Equal(b.Mod(b.keys, 2), 0)), 0.0, COARSE_FILL),
}
ORDERS = [
    order
    for names in ("bias seen", "bias stripes", "bias causal padding", "bias causal stripes")
    for order in permutations(names.split())
]


@pytest.mark.parametrize("order", ORDERS, ids=" ".join)
def test_a_wholly_masked_row_gets_its_bias_and_fill_in_the_graphs_order(order):
    b = Layer()
    scores = b.scores()
    for name in order:
        scores = b.Add(scores, ADDENDS[name](b))
    model = b.finish(scores)
    assert len(raised(model)) == 1
    b.check(model, q=in_quarters, k=in_quarters, past_k=in_quarters)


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

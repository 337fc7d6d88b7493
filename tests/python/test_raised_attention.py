"""Spelled-out attention that becomes the inner operator, and near misses that must not, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from decoders import END, FLOAT, LOWEST, Builder, decoder, encoder_decoder
from raising_support import CAUSAL, HEADS, KV_HEADS, SIZE, Layer, guarded, masking, paddings, raised, softmax
from support import assert_close, make_model, open_session, random, run_onnxruntime

import ferrule

# ---- Between the two products ----


def with_sinks(b, scores, sinks=None, end=-1, start=0):
    sinks = random(1, HEADS, 1, 1) if sinks is None else sinks
    joined = b.Concat(scores, b.Expand(sinks, b.shape(b.size("q", 0), HEADS, b.count, 1)), axis=-1)
    weights = b.Softmax(b.Sub(joined, b.ReduceMax(joined, [-1])), axis=-1)
    return b.Slice(weights, [start], [end], [3])


def masked(b, scores=None, fill=LOWEST):
    return b.Add(scores or b.scores(), b.Where(b.seen(), 0.0, fill))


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
def test_what_lies_between_the_products(name):
    b, (spell, expected) = Layer(), WEIGHTS[name]
    model = b.finish(weights=spell(b))
    (attention,) = raised(model)
    assert {key: attention[key] for key in expected | CAUSAL} == expected | CAUSAL
    b.check(model)


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_left_alone(name):
    b = Layer()
    model = b.finish(weights=MISSES[name](b))
    assert raised(model) == []
    b.check(model, 1e-3 if name == "weights rounded" else 1e-5)


def test_weights_that_are_also_an_output_are_left_alone():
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


def test_float16_keeps_its_cache_in_float16():
    b = Layer(dtype=np.float16)
    scores = b.Add(b.Mul(b.scores(), np.float16(0.25)), b.Where(b.seen(), np.float16(0), np.float16(-np.inf)))
    model = b.finish(weights=b.Cast(softmax(b, b.Cast(scores, to=FLOAT)), to=onnx.TensorProto.FLOAT16))
    (attention,) = raised(model)
    assert masking(attention) == CAUSAL and "past_k" in attention
    b.check(model, 2e-3)


# ---- Operands ----


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("axis", [2, 1])
def test_heads_are_repeated_in_groups_and_not_in_turn(kv_heads, axis):
    b = Layer(kv_heads)
    repeats = np.insert([1, 1, 1, 1], axis, HEADS // kv_heads)
    b.repeat_heads = lambda x, _: b.Reshape(
        b.Tile(b.Unsqueeze(x, [axis]), repeats), b.shape(b.size(x, 0), HEADS, -1, SIZE)
    )
    model = b.finish(masked(b))
    if axis == 2 or kv_heads == 2:
        assert any("past_k" in each for each in raised(model)) == (axis == 2)
    b.check(model)


def test_batch_and_heads_as_one_axis():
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
    assert masking(attention) == CAUSAL | {"bias": True} and "past_k" in attention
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
def test_rotation_is_taken_in_only_as_it_is_meant(rotate, keywords, half):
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


def test_a_mask_that_reads_the_present_keeps_its_concat():
    b = Layer()
    scores = b.scores()
    lengths = b.Unsqueeze(b.ReduceMax("present_k", [1, 3], keepdims=0), [1, 2])
    model = b.finish(masked(b, b.Add(scores, lengths)))
    (attention,) = raised(model)
    assert "past_k" not in attention
    b.check(model)


@pytest.mark.parametrize("is_bool", [True, False])
def test_the_standard_operator_takes_in_what_surrounds_it(is_bool):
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


def test_an_encoder_is_left_to_the_backend():
    assert raised(uncached(causal=False)) == []


def test_without_a_cache_each_operand_may_broadcast():
    model = uncached(causal=True)
    assert [masking(each) for each in raised(model)] == [{"causal": 1, "mask": True}]
    session, dice = open_session(model), np.random.default_rng(0)
    for _ in range(30):
        (qb, kb, vb, mb), (qh, kh, vh, mh) = dice.choice([1, 3], 4), dice.choice([1, 2], 4)
        count, total = dice.choice([1, 4, 6], 2)
        feed = {"q": random(qb, qh, count, SIZE), "k": random(kb, total, kh, SIZE), "v": random(vb, vh, total, 5)}
        feed["bias"] = random(mb, mh, 1, total)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))


def test_an_input_that_is_declared_a_scalar_has_no_known_rank():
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
def test_a_decoder_with_padded_rows(form, window):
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
def test_an_encoders_keys_are_a_past_that_rows_may_share(rows, encoded):
    model = encoder_decoder(merged=False).model
    assert [("k" in each, "past_k" in each) for each in raised(model)] == [(True, True), (False, True)] * 2
    feed = {"input_ids": np.arange(rows)[:, None], "encoder_attention_mask": paddings(6)[-rows:]}
    for seed, name in enumerate(each.name for each in model.graph.input if each.name.startswith("past")):
        feed[name] = random(encoded, 4, 6, 16, seed=seed) if "encoder" in name else random(rows, 4, 3, 16, seed=seed)
    assert_close(open_session(model).run(None, feed), run_onnxruntime(model, feed))


BROADCAST_FEEDS = {
    "a mask of one column": lambda feed: feed | {"padding": feed["padding"][:, :1]},
    "queries of one row": lambda feed: feed | {"q": feed["q"][:1]},
    "a cache of one row": lambda feed: feed | {name: feed[name][:1] for name in ("k", "v", "past_k", "past_v")},
    "only the mask has rows": lambda feed: {name: x if name == "padding" else x[:1] for name, x in feed.items()},
}


@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("mode", ["strict", "lazy", "background"])
@pytest.mark.parametrize("odd", BROADCAST_FEEDS)
def test_a_feed_that_the_graph_broadcasts_gets_its_answer(odd, mode, comes_first):
    b = Layer()
    model = b.finish(b.Add(b.scores(), b.Where(b.seen(), 0.0, -1e30)))
    assert masking(raised(model)[0]) == CAUSAL
    session = open_session(model, compile_mode=mode)
    for past in 4, 5, 4:
        feeds = [b.feed(past, 1), BROADCAST_FEEDS[odd](b.feed(past, 1))]
        for feed in feeds[::-1] if comes_first else feeds:
            assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        session.wait()
    assert session.verify(feeds[1])["first_difference"] is None


def test_a_bundle_holds_the_engines_for_both_kinds_of_feed(tmp_path):
    b = Layer()
    model = b.finish(b.Add(b.scores(), b.Where(b.seen(), 0.0, -1e30)))
    feeds = [BROADCAST_FEEDS["a mask of one column"](b.feed(4, 1)), b.feed(4, 1)]
    session = open_session(model)
    session.build(feeds)
    session.save(tmp_path / "bundle")
    session = open_session(tmp_path / "bundle", compile_mode="frozen")
    for feed in 2 * feeds:
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert (session.stats()["hits"], session.stats()["misses"]) == (4, 0)


def test_layers_that_slice_one_mask_may_have_pasts_of_different_lengths():
    d = decoder("plain")
    session, feed = open_session(d.model), d.feed([7], [random(1, 2, 4, 16)] * 4)
    short = {f"past_key_values.1.{part}": random(1, 2, 3, 16) for part in ("key", "value")}
    for each in feed, feed | short, feed:
        assert_close(session.run(None, each), run_onnxruntime(d.model, each))


def test_a_mask_that_would_not_have_fitted_is_an_error():
    d = decoder("plain")
    session, feed = open_session(d.model), d.feed([7], [random(1, 2, 4, 16)] * 4)
    for _ in range(2):
        with pytest.raises(ferrule.Error, match="5 keys"):
            session.run(None, feed | {"attention_mask": np.ones((1, 4), np.int64)})
        assert_close(session.run(None, feed), run_onnxruntime(d.model, feed))

"""com.microsoft's attention operators against ONNX Runtime, with options and odd shapes drawn from a seed."""

import numpy as np
import onnx
import pytest
from raising_support import COARSE_FILL, in_quarters
from single_op import MICROSOFT, check_refused, i32, single_model
from support import assert_close, make_model, node, open_session, random, run_ferrule, run_onnxruntime

import ferrule

SIZE = 16
SEEDS = range(4)
DRAWS = 30


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def reals(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def integers(self, low, high, *shape):
        return self.rng.integers(low, high, shape, np.int32, endpoint=True)

    def bias(self, batch, heads, queries, keys):
        return self(None, self.reals(self(1, batch), self(1, heads), queries, keys))

    def mask(self, batch, queries, keys):
        """Every row keeps its first key, since one that is all penalties keeps few bits of its scores."""
        flags = self.integers(0, 1, batch, queries, keys) | np.eye(1, keys, dtype=np.int32)
        return self(None, None, self.integers(1, keys, batch), flags[:, 0], flags)


def compare(op, inputs, defined=None, **keywords):
    """`defined` marks the rows of the first output that are not padding."""
    model, feed = single_model(op, inputs, domain=MICROSOFT, **keywords)
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    expected = run_onnxruntime(model, feed)
    for backend in ("reference", "cpu"):
        got = run_ferrule(model, feed, backends=[backend])
        for outputs in (got, expected) if defined is not None else ():
            outputs[0] = np.where(defined[..., None], outputs[0], 0)
        for index, (one, other) in enumerate(zip(got, expected, strict=True)):
            shapes = [None if each is None else np.shape(each) for each in inputs]
            assert one.shape == other.shape
            np.testing.assert_allclose(one, other, 1e-4, 2e-5, err_msg=f"{backend} {index} {shapes} {keywords}")


@pytest.mark.parametrize("seed", SEEDS)
def test_group_query_attention(seed):
    draw = Draw(seed)
    for _ in range(DRAWS):
        step, shares = draw("prompt", "token", "chunk"), draw(False, False, True)
        batch, heads, groups = 1 if step == "chunk" else draw(1, 3), 4, draw(1, 2, 4)
        length = {"prompt": draw(1, 5), "token": 1, "chunk": 3}[step]
        total = length if step == "prompt" else length + draw(1, 4)
        counts = np.append(draw.integers(1, total, batch - 1), np.int32(total))
        added = 0 if shares else length
        room = draw(total - added, total, total + 3)
        new = [draw.reals(batch, length, heads * SIZE), *(draw.reals(batch, added, groups * SIZE) for _ in "kv")]
        if not shares and draw(False, True):
            new = [np.concatenate(new, 2), None, None]
        past = [draw.reals(batch, groups, room, SIZE) for _ in "kv"] if room or draw(False, True) else [None, None]
        attributes = draw({}, {}, {"local_window_size": draw(1, 2, 9)}, {"causal": 0})
        attributes |= draw({}, {"softcap": 1.5}) | draw({}, {"scale": 0.3}) | draw({}, {}, {"smooth_softmax": 1})
        rotation = [None] * 3
        if draw(False, True):
            angles = 3 * draw.reals(24, SIZE // 2)
            positions = draw.integers(0, 9, batch, length).astype(np.int64)
            rotation = [np.cos(angles), np.sin(angles), draw(None, positions)]
            attributes |= {"do_rotary": 1, "rotary_interleaved": draw(0, 1)}
        inputs = [*new, *past, counts - 1, np.int32(total), *rotation]
        inputs += [draw.bias(batch, heads, length, total), draw(None, None, draw.reals(heads))]
        defined = np.arange(length) < counts[:, None] if "local_window_size" in attributes else None
        compare("GroupQueryAttention", inputs, defined, outputs=3, num_heads=heads, kv_num_heads=groups, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
def test_multi_head_attention(seed):
    draw = Draw(seed)
    for _ in range(DRAWS):
        form = draw("plain", "split", "past", "buffer", "beams")
        batch, heads, queries, causal = 4 if form == "beams" else draw(1, 3), 2, draw(1, 1, 4), draw(0, 1)
        added = queries if form in ("buffer", "beams") else draw(1, 4, 6)
        held = 0 if form in ("plain", "split") else draw(0, 1, 5)
        new = [draw.reals(batch, length, heads * SIZE) for length in (queries, added, added)]
        if form == "split":
            new[1:] = [draw.reals(batch, heads, added, SIZE) for _ in "kv"]
        inputs = [*new, draw(None, draw.reals(3 * heads * SIZE))]
        mask = draw.mask(batch, queries, held + added)
        inputs += [mask if form != "beams" or np.ndim(mask) == 2 else None]
        inputs += [None if form == "beams" else draw.bias(batch, heads, queries, held + added)]
        room = held if form == "past" else held + added + draw(0, 2)
        if form in ("past", "buffer", "beams"):
            inputs += [draw.reals(batch, heads, room, SIZE) for _ in "kv"]
        if form in ("buffer", "beams"):
            inputs += [i32(held), draw.integers(0, 1, 2, 2, room) if form == "beams" else None]
        attributes = draw({}, {"scale": 0.3}) | draw({}, {"mask_filter_value": -4.0})
        compare("MultiHeadAttention", inputs, outputs=draw(3, 4), num_heads=heads, unidirectional=causal, **attributes)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention(seed):
    draw = Draw(seed)
    for _ in range(DRAWS // 2):
        batch, heads, length, held = draw(1, 3), 2, draw(1, 4), draw(None, 0, 3)
        keys, width = length + (held or 0), heads * SIZE
        bounds = np.append(draw.integers(1, keys, batch), np.zeros(batch, np.int32))
        mask = draw(draw.mask(batch, length, keys), draw(bounds, draw.integers(0, 1, batch, 1)))
        past = None if held is None else draw.reals(2, batch, heads, held, SIZE)
        inputs = [draw.reals(batch, length, 6), draw.reals(6, 3 * width) / 3, draw.reals(3 * width), mask, past]
        inputs += [draw.bias(batch, heads, length, keys) if past is None else None]
        attributes = draw({}, {"scale": 0.3}) | draw({}, {"mask_filter_value": -4.0})
        outputs = 1 if past is None else 2
        compare("Attention", inputs, outputs=outputs, num_heads=heads, unidirectional=draw(0, 1), **attributes)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
def test_a_wholly_masked_row_gets_its_bias_and_fill_in_onnxruntimes_order(op, causal):
    q, k, v = (in_quarters(random(2, 6, SIZE, seed=seed)) for seed in range(3))
    mask, bias = i32([1] * 6, [0] * 6), random(1, 1, 6, 6)
    projected = [q, in_quarters(random(SIZE, 3 * SIZE) / 4), np.zeros(3 * SIZE, np.float32), mask, None, bias]
    inputs = projected if op == "Attention" else [q, k, v, None, mask, bias]
    compare(op, inputs, num_heads=1, unidirectional=causal, mask_filter_value=COARSE_FILL)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_nan_key_does_not_reach_earlier_grouped_queries(backend):
    feed = {name: random(1, 5, 16, seed=seed) for seed, name in enumerate("qkv")}
    feed |= {"last": np.array([4], np.int32), "total": np.array(5, np.int32)}
    feed["k"][:, 4] = np.nan
    inputs, heads = ["q", "k", "v", "", "", "last", "total"], {"num_heads": 1, "kv_num_heads": 1}
    model = make_model([node("GroupQueryAttention", inputs, "y a b", domain="com.microsoft", **heads)], feed, "y")
    (expected,) = run_onnxruntime(model, feed)
    assert np.isfinite(expected[:, :4]).all()
    assert_close(run_ferrule(model, feed, backends=[backend])[0], expected)


def test_causal_queries_start_at_the_first_of_more_new_keys():
    inputs = [random(1, 2, 8), random(1, 4, 8, seed=1), random(1, 4, 8, seed=2)]
    compare("MultiHeadAttention", inputs, num_heads=1, unidirectional=1)


@pytest.mark.parametrize(
    ("held", "beams", "message"),
    [(4, None, "room for"), (-1, None, "room for"), (2, i32([[0, 1, 0, 0]]), "cache_indirection")],
)
def test_lengths_and_beams_outside_a_buffer_are_errors(held, beams, message):
    inputs = [*[random(1, 1, 8)] * 3, None, None, None, *[random(1, 1, 4, 8)] * 2, i32(held), beams]
    check_refused("MultiHeadAttention", inputs, message, domain=MICROSOFT, num_heads=1, outputs=3)


@pytest.mark.parametrize("short", [(np.ones((1, 2), np.int32), None), (None, random(1, 1, 1, 2))], ids=["mask", "bias"])
def test_a_mask_or_bias_that_ends_before_the_keys_in_a_buffer_is_an_error(short):
    inputs = [*[random(1, 1, 8)] * 3, None, *short, *[random(1, 1, 4, 8)] * 2, i32(2)]
    check_refused("MultiHeadAttention", inputs, "all past and new keys", domain=MICROSOFT, num_heads=1, outputs=3)


def grouped_inputs(added=1, last=3, total=4):
    return [random(1, 1, 16), *[random(1, added, 16)] * 2, *[random(1, 1, 3, 16)] * 2, i32(last), np.int32(total)]


GROUPED = {"domain": MICROSOFT, "num_heads": 1, "kv_num_heads": 1}


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"added": 2}, "a new key for each query"),
        ({"last": 5, "total": 6}, "seqlens_k"),
        ({"last": 4}, "seqlens_k"),
        ({"last": -1}, "seqlens_k"),
    ],
)
def test_lengths_outside_a_cache_are_errors(sizes, message):
    check_refused("GroupQueryAttention", grouped_inputs(**sizes), message, outputs=3, **GROUPED)


@pytest.mark.parametrize(
    "attribute",
    [
        {"local_window_size": 0},
        {"do_rotary": 2},
        {"causal": 2},
        {"softcap": -1.0},
        {"k_quant_type": "PER_TENSOR"},
        {"kv_cache_bit_width": 8},
        {"qk_output": 1},
        {"sliding_window_cache": 1},
    ],
    ids=lambda attribute: next(iter(attribute)),
)
def test_other_forms_are_unsupported_at_load(attribute):
    model, _ = single_model("GroupQueryAttention", grouped_inputs(), outputs=3, **GROUPED, **attribute)
    with pytest.raises(ferrule.UnsupportedError, match=next(iter(attribute))):
        open_session(model, backends=["cpu"])


@pytest.mark.parametrize("op", ["GroupQueryAttention", "MultiHeadAttention"])
def test_a_fed_length_does_not_cut_every_layer(op):
    def segments(layers):
        feed = {"x0": random(1, 1, 16), "last": i32(2), "length": i32(3)}
        nodes, outputs = [], [f"x{layers}"]
        for i in range(layers):
            feed |= {f"k{i}": random(1, 1, 5, 16), f"v{i}": random(1, 1, 5, 16)}
            outputs += [f"new_k{i}", f"new_v{i}"]
            new, past, results = [f"x{i}"] * 3, [f"k{i}", f"v{i}"], [f"x{i + 1}", *outputs[-2:]]
            if op == "GroupQueryAttention":
                nodes.append(node(op, [*new, *past, "last", "length"], results, **GROUPED))
            else:
                nodes.append(node(op, [*new, "", "", "", *past, "length"], results, domain=MICROSOFT, num_heads=1))
        model = make_model(nodes, feed, outputs)
        session = open_session(model, backends=["cpu"])
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        return len(session.report()["segments"])

    assert segments(4) == segments(1) <= 2


def test_an_unsupported_form_reaches_the_fallback():
    model, feed = single_model("GroupQueryAttention", grouped_inputs(), outputs=4, qk_output=2, **GROUPED)
    assert_close(run_ferrule(model, feed), run_onnxruntime(model, feed))

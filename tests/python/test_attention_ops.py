"""ONNX's attention operators beyond its own test cases, against its reference evaluator or float64 NumPy."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from single_op import check, check_refused, i64, single_model
from support import assert_close, make_graph, make_model, node, open_session, random, run_ferrule, run_onnxruntime

import ferrule


def check_by_evaluator(op, inputs, tolerance=1e-5, **keywords):
    model, feed = single_model(op, inputs, **keywords)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(model).run(None, feed)
    check(op, inputs, expected, tolerance, **keywords)


def draw_attention(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batch, heads, shared = pick(1, 3), 4, pick(1, 2, 4)
    queries, added, held = pick(1, 2, 5), pick(1, 3, 6), pick(None, None, 0, 4)
    keys = added + (held or 0)
    inputs = [random(batch, heads, queries, 8), random(batch, shared, added, 8), random(batch, shared, added, 3)]
    attributes = {
        "is_causal": pick(0, 1),
        "left_window_size": pick(-1, -1, 0, 2),
        "right_window_size": pick(-1, -1, 0, 1),
        "softcap": pick(0.0, 1.5),
        "qk_matmul_output_mode": pick(0, 1, 2, 3),
    } | pick({}, {"scale": 0.7}, {"scale": 0.0}, {"softmax_precision": 11})
    if attributes["qk_matmul_output_mode"] == 0:
        attributes["softcap"] = 0.0  # the evaluator would cap the raw scores, which the schema does not
    if pick(False, True):
        inputs = [x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in inputs]
        attributes |= {"q_num_heads": heads, "kv_num_heads": shared}
    shape = (*pick((), (heads,), (batch, 1)), queries, keys)
    allowed = rng.random(shape) < 0.6
    inputs.append(pick(None, allowed, np.where(allowed, random(*shape), np.float32(-np.inf))))
    if held is None:
        inputs += [None, None, pick(None, rng.integers(0, keys + 1, batch))]
    else:
        inputs += [random(batch, shared, held, 8, seed=1), random(batch, shared, held, 3, seed=1)]
    return inputs, attributes


@pytest.mark.parametrize("seed", range(4))
def test_attention_with_any_options(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        inputs, attributes = draw_attention(rng)
        check_by_evaluator("Attention", inputs, opset=25, outputs=4, **attributes)
        check_by_evaluator("Attention", inputs, opset=25, **attributes)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("rubbish", [np.nan, np.inf, 3e38])
def test_keys_that_a_cache_does_not_hold_may_be_anything(rubbish, backend):
    feed = {"q": random(2, 2, 3, 16), "k": random(2, 2, 21, 16), "v": random(2, 2, 21, 8), "n": np.array([4, 6])}
    feed["k"][:, :, 6:] = rubbish
    model = make_model([node("Attention", ["q", "k", "v", "", "", "", "n"], "y")], feed, "y", opset=24)
    (expected,) = run_onnxruntime(model, feed)
    assert np.isfinite(expected).all()
    assert_close(run_ferrule(model, feed, backends=[backend])[0], expected)


def test_only_a_masked_row_is_zeroed_and_a_nan_query_stays_nan():
    q, k, v = (random(1, 1, 3, 4, seed=seed) for seed in range(3))
    q[0, 0, 1:, 0] = np.nan
    mask = np.array([[1, 1, 0], [1, 1, 1], [0, 0, 0]], bool)
    for backend in ("reference", "cpu"):
        (y,) = run_ferrule(*single_model("Attention", [q, k, v, mask], opset=23), backends=[backend])
        assert np.isfinite(y[0, 0, 0]).all()
        assert np.isnan(y[0, 0, 1]).all()
        assert (y[0, 0, 2] == 0).all()


@pytest.mark.parametrize("mask", [np.bool_(True), np.float32(2), np.zeros((3, 1), np.float32)])
def test_masks_of_opset_23_broadcast(mask):
    inputs = [random(1, 2, 3, 4, seed=seed) for seed in range(3)]
    check("Attention", [*inputs, mask], run_onnxruntime(*single_model("Attention", inputs, opset=23)), opset=23)


@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ([], {"is_causal": 1}),
        ([], {"left_window_size": 2, "right_window_size": 1}),
        ([random(2, 1, 5, 5) > 0], {}),
        ([random(5, 5), None, None, i64(3, 5)], {"is_causal": 1}),
    ],
)
def test_attention_is_one_fused_step_on_cpu(extra, attributes):
    inputs = [random(2, 4, 5, 16), random(2, 2, 5, 16), random(2, 2, 5, 16, seed=1), *extra]
    model, feed = single_model("Attention", inputs, opset=25, **attributes)
    assert "attention" in {step["kind"] for step in open_session(model, require_full=True).trace(feed)}


@pytest.mark.parametrize(
    ("extra", "attributes", "name"),
    [
        ([], {"is_causal": 2}, "is_causal"),
        ([], {"softcap": -1.0}, "softcap"),
        ([], {"left_window_size": -2}, "left_window_size"),
        ([], {"softmax_precision": 7}, "softmax_precision"),
        ([], {"qk_matmul_output_mode": 4}, "qk_matmul_output_mode"),
        ([None, random(1, 1, 2, 4), random(1, 1, 2, 4), i64(2)], {}, "nonpad_kv_seqlen"),
    ],
)
def test_attention_with_no_agreed_meaning_is_unsupported(extra, attributes, name):
    model, _ = single_model("Attention", [random(1, 1, 2, 4)] * 3 + extra, opset=25, **attributes)
    with pytest.raises(ferrule.UnsupportedError, match=name):
        open_session(model, backends=["cpu"])


@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_linear_attention(rule):
    for (queries, keys, values), length, wide in itertools.product(((4, 2, 0), (2, 2, 6)), (0, 1, 4), (False, True)):
        states = values or keys
        inputs = [random(2, length, heads * size) / 2 for heads, size in ((queries, 3), (keys, 3), (states, 5))]
        inputs += [
            random(2, states, 3, 5) if wide else None,
            -abs(random(2, length, states * (3 if wide else 1), seed=1)) if "gated" in rule else None,
            abs(random(2, length, states if wide else 1, seed=2)) if "delta" in rule else None,
        ]
        heads = {"q_num_heads": queries, "kv_num_heads": keys, "v_num_heads": values}
        check_by_evaluator("LinearAttention", inputs, opset=29, outputs=3, update_rule=rule, **heads)


def test_linear_attention_checks_its_inputs():
    x, keywords = random(1, 2, 4), {"opset": 29, "outputs": 2, "q_num_heads": 2, "kv_num_heads": 2}
    check_refused("LinearAttention", [x, x, x], "needs 'decay'", **keywords)
    check_refused("LinearAttention", [x, x, x], "rwkv", update_rule="rwkv", **keywords)
    check_refused("LinearAttention", [x, x[:, :1], x], "in1", update_rule="linear", **keywords)
    check_refused("LinearAttention", [x, x, x, random(1, 2, 2, 3)], "in3", update_rule="linear", **keywords)
    check_refused("LinearAttention", [x, x, x, None, random(1, 2, 3)], "in4", update_rule="gated", **keywords)


@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (4, 1), (3, 3)])
def test_causal_convolution(taps, dilation):
    for length, carries in itertools.product((0, 1, 9), (False, True)):
        inputs = [random(2, 5, length), random(5, 1, taps)]
        inputs += [random(5), random(2, 5, (taps - 1) * dilation, seed=1)] if carries else []
        activation = "silu" if carries else "none"
        check_by_evaluator("CausalConvWithState", inputs, opset=29, outputs=2, dilation=dilation, activation=activation)


def test_causal_convolution_checks_its_inputs():
    inputs, keywords = [random(1, 2, 4), random(2, 1, 3)], {"opset": 27, "outputs": 2}
    check_refused("CausalConvWithState", [*inputs, None, random(1, 2, 3)], "past_state", **keywords)
    check_refused("CausalConvWithState", inputs, "gelu", activation="gelu", **keywords)


def test_flex_attention_inlines_modifiers_that_capture_values():
    like = (np.float32, None)
    add_bias = make_graph([node("Add", "s bias", "t")], {"s": like}, {"t": like})
    damp = make_graph([node("Mul", "p half", "u"), node("Gelu", "u", "w")], {"p": like}, {"w": like})
    flex = node("FlexAttention", "q k v", "y", domain="ai.onnx.preview", score_mod=add_bias, prob_mod=damp, scale=0.5)
    feed = {"q": random(2, 4, 3, 8), "k": random(2, 2, 5, 8), "v": random(2, 2, 5, 6), "bias": random(4, 3, 5)}
    model = make_model([flex], feed, "y", {"half": np.float32(0.5)}, opset=26)
    spelled_out = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "raw"),
        node("Mul", "raw half", "s"),
        *add_bias.node,
        node("Softmax", "t", "p"),
        *damp.node,
        node("MatMul", "w v", "y"),
    ]
    repeated = feed | {name: feed[name].repeat(2, 1) for name in "kv"}
    expected = run_onnxruntime(make_model(spelled_out, repeated, "y", {"half": np.float32(0.5)}), repeated)
    for backend in ("reference", "cpu"):
        session = open_session(model, backends=[backend], require_full=True)
        assert_close(session.run(None, feed), expected)
        assert len(session.report()["segments"]) == 1


@pytest.mark.parametrize(("op", "opset"), [("LayerNormalization", 17), ("RMSNormalization", 23)])
def test_stash_type(op, opset):
    inputs = [random(2, 3, 8), random(8)]
    check(op, inputs, stash_type=0, opset=opset)
    model, _ = single_model(op, inputs, stash_type=onnx.TensorProto.INT64, opset=opset)
    with pytest.raises(ferrule.UnsupportedError, match="'stash_type' is 7"):
        open_session(model, backends=["cpu"])


def test_mean_variance_normalization_of_every_axis_in_float16():
    x = (300 + 100 * random(4, 50)).astype(np.float16)
    model, feed = single_model("MeanVarianceNormalization", [x], opset=29, epsilon=20.0)
    model.graph.node[0].attribute.add(name="axes", type=onnx.AttributeProto.INTS)
    exact = x.astype(np.float64)
    assert_close(run_ferrule(model, feed)[0], (exact - exact.mean()) / (exact.std() + 20), 1e-3)

"""Graphs whose masked tokens matter. `cpu` must compute them, and say why."""

import numpy as np
import onnx
import pytest
from padded_models import HEADS, LIVE, MASK, SIZE, WIDTH, B, Net, Run, S
from support import make_model, open_session, run_cli


def across(n, x, work):
    return n.Transpose(work(n.Transpose(x, perm=[0, 2, 1])), perm=[0, 2, 1])


def dynamic_int8(n, x):
    values, scale, zero = n.DynamicQuantizeLinear(x, outputs=3)
    product = n.MatMulInteger(values, n.numbers.integers(0, 4, (WIDTH, WIDTH), np.uint8), zero)
    return n.Mul(n.Cast(product, to=1), scale)


OBSTACLES = {
    "one scale, which is taken from all tokens": dynamic_int8,
    "convolution along the sequence": lambda n, x: across(
        n, x, lambda y: n.Conv(y, n.normal(WIDTH, 1, 3), group=WIDTH, pads=[1, 1])
    ),
    "softmax along the sequence": lambda n, x: n.Softmax(x, axis=1),
    "reduces over tokens without a mask": lambda n, x: n.Sub(x, n.ReduceMean(x, [1])),
    "reduces over tokens": lambda n, x: n.Sub(x, n.ReduceMean(x, [0])),
    "attention without a run-time mask": lambda n, x: n.attention(x, lambda scores: scores),
    "a matrix that mixes tokens": lambda n, x: across(n, x, lambda y: n.MatMul(y, n.normal(S, S))),
    "mixes tokens": lambda n, x: n.LayerNormalization(x, n.normal(S, WIDTH), axis=1),
    "regroups its axes": lambda n, x: n.Reshape(n.Relu(n.Reshape(x, [9, -1])), [B, S, WIDTH]),
    "reads most positions": lambda n, x: n.Slice(x, [-1], [-99], [1], [-1]),
    "not known to keep tokens apart": lambda n, x: n.CumSum(x, 1),
    "to another part of the model": lambda n, x: n.Add(x, n.Mul(n.Bernoulli(n.Sigmoid(x)), 0.0)),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_comes_before_an_obstacle_is_computed_in_full(reason):
    net = Net()
    run = Run(net, net.mean(OBSTACLES[reason](net, net.encoder())), oracle="reference", tolerance=1e-4)
    assert run.live() == []
    (finding,) = run.findings("prevented")
    assert reason in finding["text"]
    assert not run.findings("advice")


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_comes_after_an_obstacle_is_packed(reason):
    net = Net()
    run = Run(net, net.mean(net.layer(OBSTACLES[reason](net, net.layer("x")))), oracle="reference", tolerance=1e-4)
    assert run.live() == [LIVE]


def test_sequences_that_trade_places_with_positions():
    """The shapes fit, but the second layer's tokens are not the first's."""
    net = Net()
    x = net.Reshape(net.Transpose(net.layer("x"), perm=[1, 0, 2]), [B, S, WIDTH])
    assert Run(net, net.mean(net.layer(x))).live() == [LIVE]


def test_a_gate_that_comes_from_the_tokens_is_no_mask():
    net = Net()
    x = net.encoder()
    assert Run(net, net.ReduceSum(net.Mul(x, net.Relu(net.linear(x, 1))), [1])).live() == []


def test_positions_that_come_from_the_tokens():
    net = Net()
    x = net.encoder()
    best = net.ArgMax(net.Mul(net.Exp(net.linear(x, 1)), net.floats(B, S, 1)), axis=1, keepdims=0)
    assert Run(net, net.GatherND(x, best, batch_dims=1)).live() == []


def test_a_mask_that_comes_from_the_embeddings():
    net = Net()
    x = net.norm("x")
    flags = net.Reshape(net.Greater(net.linear(x, 1), -9.0), [B, 1, 1, S])
    bias = net.Where(net.And(flags, net.flags(B, 1, 1, S)), 0.0, -np.inf)
    x = net.encoder(lambda n, y: n.attention(y, lambda scores: n.Add(scores, bias)), x)
    assert Run(net, net.mean(x)).live() == [LIVE]


def test_outputs_at_masked_positions_are_computed_by_default():
    net = Net()
    x = net.encoder()
    run = Run(net, x, net.mean(x))
    assert run.live() == []
    assert "output at masked positions" in run.findings("prevented")[0]["text"]
    assert "padding=zero" in run.findings("advice")[0]["text"]


def test_attention_weights_that_are_an_output():
    net = Net()
    pooled = net.mean(net.encoder())
    weights = [each.output[0] for each in net.nodes if each.op_type == "Softmax"]
    assert Run(net, pooled, weights[-1]).live() == []


def test_weights_that_are_masked_again():
    net = Net()
    q, k, v = (net.heads(net.linear("x")) for _ in "qkv")
    weights = net.Softmax(net.Add(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), net.bias()))
    run = Run(net, net.mean(net.merge(net.MatMul(net.Mul(weights, net.floats(B, 1, 1, S)), v))))
    assert run.live() == []
    assert "form that cannot be packed" in run.findings("prevented")[0]["text"]


def test_scores_in_an_unknown_form_are_named_if_their_mask_is_as_large_as_they_are():
    net = Net()
    net.feed["bias"] = np.broadcast_to(np.float32(MASK - 1)[:, None, None] * 1e4, (B, HEADS, S, S)).copy()
    run = Run(net, net.mean(net.attention("x", lambda scores: net.Neg(net.Sub("bias", scores)))))
    assert run.live() == []
    assert "form that cannot be packed" in run.findings("prevented")[0]["text"]


def test_a_cache_is_named():
    net = Net(opset=23)
    q, k, v = (net.heads(net.linear("x")) for _ in "qkv")
    flags = net.Expand(net.flags(B, 1, 1, -1), net.Concat(net.Shape("x", start=1, end=2), [1], axis=0))
    y, *_ = net.Attention(q, k, v, flags, "keys", "values", outputs=3)
    inputs = {"x": (np.float32, [B, "length", WIDTH]), "mask": (np.int64, [B, "total"])}
    inputs |= dict.fromkeys(["keys", "values"], (np.float32, [B, HEADS, "past", SIZE]))
    pooled = net.Gather(net.merge(y), 0, axis=1)
    session = open_session(make_model(net.nodes, inputs, [pooled], net.weights, 23))
    assert "(Attention) reads a cache" in session.summary()


def test_the_mask_of_an_encoder_zeroes_no_output_of_a_decoder_as_long_as_it():
    net = Net()
    net.feed["queries"] = net.normal(B, S, WIDTH)
    x = net.encoder()
    y = net.attend(net.heads(net.linear("queries")), net.heads(net.linear(x)), net.heads(net.linear(x)))
    assert Run(net, net.linear(net.merge(y)), padding="zero").live() == []


@pytest.mark.parametrize("mask", [None, np.where(np.arange(S) < 4, 0, -np.inf).astype(np.float32)])
def test_a_graph_without_a_run_time_mask_is_left_as_it_is(mask, tmp_path):
    net = Net()
    x = net.encoder(lambda n, y: n.attention(y, lambda scores: scores if mask is None else n.Add(scores, mask)))
    onnx.save(net.model(net.mean(x)), path := tmp_path / "model.onnx")
    before, after = (run_cli("explain", path, "--dump", stage).stdout for stage in ("specialise", "pack_tokens"))
    assert "Softmax" in before
    assert before == after

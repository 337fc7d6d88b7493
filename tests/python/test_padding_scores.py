"""Packed attention whose scores or weights are rounded, zeroed, or biased by the tokens themselves."""

import numpy as np
import pytest
from padded_models import HEADS, HOLES, LEAST, LIVE, MASK, SIZE, WIDTH, B, Net, Run, S
from support import CPU_ISAS

# ---- Attention that static quantisation has left ----


def rounded(n, x, step, zero):
    return n.DequantizeLinear(n.QuantizeLinear(x, step, zero), step, zero)


def quantised_attention(length, queries, guards, rounds):
    """Queries and keys are multiples of 1/4, so that their products are exact and round alike everywhere."""
    net = Net()
    lengths = np.array([length // 2, length, 0 if guards else 1])
    net.feed = {"x": net.normal(B, length, WIDTH), "mask": (np.arange(length) < lengths[:, None]).astype(np.int64)}
    x = net.Div(net.Round(net.Mul(net.Clip("x", -2.0, 2.0), 2.0)), 4.0)
    q, k, v = (net.MatMul(x, net.numbers.integers(-1, 2, (WIDTH, WIDTH)).astype(np.float32)) for _ in "qkv")
    q = net.Slice(q, [0], [queries], [1]) if queries else q
    scores = net.MatMul(net.heads(q), net.heads(k, order=(0, 2, 3, 1)))
    scores = rounded(net, scores, 0.047, np.int8(-20)) if "scores" in rounds else scores
    weights = net.Softmax(net.Add(net.Mul(scores, 1.5), net.Where(net.flags(B, 1, 1, length), 0.0, -np.inf)))
    weights = net.Where(net.IsNaN(weights), 0.0, weights) if guards else weights
    weights = rounded(net, weights, 0.003, np.uint8(3)) if "weights" in rounds else weights
    y = net.merge(net.MatMul(weights, net.heads(v)))
    return net, y if queries else net.Mul(y, net.floats(B, length, 1))


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("rounds", ["scores", "weights", "scores and weights"])
@pytest.mark.parametrize("length, queries, guards", [(6, 0, False), (37, 2, True), (300, 0, True), (600, 1, False)])
def test_quantised_scores_and_weights(length, queries, guards, rounds, isa):
    net, y = quantised_attention(length, queries, guards, rounds)
    run = Run(net, y, oracle="reference", tolerance=1e-3, cpu_isa=isa, threads=2)
    assert run.live()[0] < B * length
    assert run.live(mask=np.ones((B, length), np.int64)) == [B * length]
    run.live(mask=np.zeros((B, length), np.int64))

    unpacked = Run(
        net, y, net.ReduceSum(net.nodes[-1].input[0]), oracle="reference", tolerance=1e-3, cpu_isa=isa, threads=2
    )
    unpacked.live()
    assert "softmax" not in unpacked.kinds()


@pytest.mark.parametrize("head", ["first token", "mean"])
@pytest.mark.parametrize("fill, again, packs", [(LEAST, "mask", True), (-2.0, "mask", True), (LEAST, "holes", False)])
def test_weights_that_are_zeroed_where_the_scores_were_masked(fill, again, packs, head):
    def attention(n, x):
        q, k, v = (n.heads(n.linear(x)) for _ in "qkv")
        first, second = (n.Not(n.And(n.flags(B, 1, 1, S, mask=m), n.flags(B, 1, S, 1))) for m in ("mask", again))
        weights = n.Softmax(n.Where(first, fill, n.MatMul(q, n.Transpose(k, perm=[0, 1, 3, 2]))))
        return n.merge(n.MatMul(n.Where(second, 0.0, weights), v))

    net = Net()
    net.feed["holes"] = HOLES
    x = net.encoder(attention)
    run = Run(net, net.mean(x) if head == "mean" else net.Gather(x, 0, axis=1))
    assert run.live() == [LIVE if fill == LEAST else B * S] * packs
    run.live(mask=HOLES * [[1], [1], [0]])


# ---- Biases that come from the queries and the keys ----


def disentangled(n, x, spoiled=None):
    """As DeBERTa: each query and each key meets a table of relative positions, which is repeated for each sequence."""
    span, rows = 130, n.batch * HEADS
    q, k, v = (n.Reshape(n.heads(n.linear(x)), [rows, S, SIZE]) for _ in "qkv")
    distances = np.clip(np.arange(S)[:, None] - np.arange(S) + span // 2, 0, span - 1)

    def by_position(y):
        table = n.normal(HEADS, span, SIZE)
        table[0, 0, 0] = spoiled or table[0, 0, 0]
        batch = n.Concat(n.Shape("mask", end=1), [1, 1], axis=0)
        products = n.MatMul(y, n.Transpose(n.Tile(table, batch), perm=[0, 2, 1]))
        return n.Div(n.GatherElements(products, n.Expand(distances, n.Mul(batch, [HEADS, 1, 1])), axis=-1), 3.0)

    bias = n.Add(by_position(q), n.Transpose(by_position(k), perm=[0, 2, 1]))
    scores = n.Reshape(n.Add(n.MatMul(q, n.Div(n.Transpose(k, perm=[0, 2, 1]), 3.0)), bias), [-1, HEADS, S, S])
    pairs = n.And(n.flags(-1, 1, 1, S), n.flags(-1, 1, S, 1))
    weights = n.Reshape(n.Softmax(n.Where(pairs, scores, LEAST)), [rows, S, S])
    return n.merge(n.Reshape(n.MatMul(weights, v), [-1, HEADS, S, SIZE]))


@pytest.mark.parametrize("batch", [1, B])
@pytest.mark.parametrize("head", ["mean", "first token"])
@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_disentangled_attention(fixed_shapes, head, batch):
    net = Net(batch=batch, fixed_shapes=fixed_shapes)
    x = net.encoder(disentangled)
    run = Run(net, net.mean(x) if head == "mean" else net.Gather(x, 0, axis=1))
    for mask in MASK[:batch], HOLES[[2, 0, 2]][:batch]:
        assert run.live(mask=mask) == [mask.sum()]


def test_a_bias_that_is_not_finite_is_not_skipped():
    net = Net()
    run = Run(net, net.mean(net.encoder(lambda n, x: disentangled(n, x, np.inf))), oracle="reference")
    assert run.live()[-1] == B * S


def test_a_bias_from_the_keys_that_outweighs_the_mask():
    def attention(n, x):
        bias = n.Transpose(n.Reshape(n.Mul(n.linear(x, HEADS * S), 3e4), [B, S, HEADS, S]), perm=[0, 2, 3, 1])
        return n.attention(x, lambda scores: n.Add(n.Add(scores, bias), n.bias(-10000.0)))

    net = Net()
    assert Run(net, net.mean(net.layer("x", attention)), tolerance=1e-3).live()[-1] == B * S

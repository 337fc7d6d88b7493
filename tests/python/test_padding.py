"""The forms of attention, layers and heads whose padding `cpu` skips. Each test checks answers and the live tokens."""

import numpy as np
import pytest
from padded_models import HEADS, HOLES, LEAST, LENGTHS, LIVE, MASK, SIZE, WIDTH, B, Net, Run, S
from support import assert_close

MICROSOFT = {"domain": "com.microsoft"}
CAUSAL = np.tril(np.ones((S, S), bool))


def assert_wholly_packed(run, masks=(MASK, HOLES)):
    for mask in masks:
        assert run.live(mask=mask) == [mask.sum()]
    assert run.packed_share() >= 90


# ---- Attention ----


def adjusted(adjust):
    return lambda n, x: n.attention(x, lambda scores: adjust(n, scores))


def merged_heads(n, x):
    """As nn.MultiheadAttention: the sequence first, one projection, and the batch and heads in one axis."""
    fused = n.Gemm(n.Reshape(n.Transpose(x, perm=[1, 0, 2]), [-1, WIDTH]), n.normal(3 * WIDTH, WIDTH), transB=1)
    fused = n.Transpose(n.Reshape(fused, [S, B, 3, WIDTH]), perm=[2, 0, 1, 3])
    q, k, v = (n.Transpose(n.Reshape(n.Gather(fused, i), [S, B * HEADS, SIZE]), perm=[1, 0, 2]) for i in range(3))
    bias = n.Reshape(n.Expand(n.bias(-np.inf), [1, HEADS, 1, 1]), [B * HEADS, 1, S])
    weights = n.Softmax(n.Add(bias, n.MatMul(n.Div(q, 8.0), n.Transpose(k, perm=[0, 2, 1]))))
    y = n.Reshape(n.Transpose(n.MatMul(weights, v), perm=[1, 0, 2]), [S, B, WIDTH])
    return n.Transpose(y, perm=[1, 0, 2])


def one_head(n, x):
    scores = n.MatMul(n.Mul(n.linear(x), 0.3), n.Transpose(n.linear(x), perm=[0, 2, 1]))
    return n.MatMul(n.Softmax(n.Where(n.flags(B, 1, S), scores, -np.inf)), n.linear(x))


def shared_keys(n, x):
    return n.merge(n.attend(n.heads(n.linear(x)), *(n.heads(n.linear(x, SIZE), 1) for _ in "kv")))


def rotated(n, x):
    """Positions count the live tokens, so the tables are computed in each run."""
    positions = n.Reshape(n.Cast(n.CumSum("mask", 1), to=1), [B, 1, S, 1])
    angles = n.Mul(positions, np.tile(np.float32([1, 0.1]), 2))

    def rotate(y):
        turned = n.Concat(n.Neg(n.Slice(y, [2], [4], [3])), n.Slice(y, [0], [2], [3]), axis=-1)
        return n.Add(n.Mul(y, n.Cos(angles)), n.Mul(turned, n.Sin(angles)))

    q, k, v = (n.heads(part) for part in n.Split(n.linear(x, 3 * WIDTH), axis=2, num_outputs=3, outputs=3))
    return n.merge(n.attend(rotate(q), rotate(k), v))


def fused_attention(n, x):
    weights = n.normal(WIDTH, 3 * WIDTH, scale=0.3), n.normal(3 * WIDTH)
    return n.Attention(x, *weights, n.Cast("mask", to=6), num_heads=HEADS, **MICROSOFT)


def multi_head_attention(n, x):
    return n.MultiHeadAttention(*(n.linear(x) for _ in "qkv"), "", n.Cast("mask", to=6), num_heads=HEADS, **MICROSOFT)


ATTENTION = {
    "added mask": None,
    "-10000": adjusted(lambda n, s: n.Add(s, n.Mul(n.Sub(1.0, n.floats(B, 1, 1, S)), -10000.0))),
    "masked_fill": adjusted(lambda n, s: n.Where(n.Not(n.Expand(n.flags(B, 1, 1, S), [B, HEADS, S, S])), LEAST, s)),
    "relative bias": adjusted(lambda n, s: n.Add(n.Add(s, n.normal(1, HEADS, S, S)), n.bias())),
    "bias plus mask": adjusted(lambda n, s: n.Add(s, n.Add(n.normal(HEADS, 1, S), n.bias()))),
    "local window": adjusted(
        lambda n, s: n.Where(n.And(n.flags(B, 1, 1, S), np.triu(np.tril(np.ones((S, S), bool), 1), -1)), s, LEAST)
    ),
    "merged heads": merged_heads,
    "one head": one_head,
    "shared keys": shared_keys,
    "rotated": rotated,
    "com.microsoft.Attention": fused_attention,
    "MultiHeadAttention": multi_head_attention,
}


@pytest.mark.parametrize("kind", ATTENTION)
def test_a_form_of_attention(kind):
    net = Net()
    masks = MASK, MASK[:, ::-1].copy() if kind == "local window" else HOLES  # a window computes the holes
    assert_wholly_packed(Run(net, net.mean(net.encoder(ATTENTION[kind]))), masks)


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_onnx_attention_with_rotary_embedding(is_causal, interleaved):
    def attention(n, x):
        tables = n.normal(S, SIZE // 2), n.normal(S, SIZE // 2), np.tile(np.arange(S), (B, 1))
        q, k = (n.heads(n.linear(x, count * SIZE), count) for count in (HEADS, 1))
        q, k = (n.RotaryEmbedding(y, *tables, interleaved=interleaved) for y in (q, k))
        mask = n.Expand(n.flags(B, 1, 1, S), [S, S])
        return n.merge(n.Attention(q, k, n.heads(n.linear(x, SIZE), 1), mask, is_causal=is_causal, softcap=5.0))

    net = Net(23)
    assert_wholly_packed(Run(net, net.mean(net.encoder(attention)), oracle="reference"))


def test_masks_that_each_layer_makes_from_lengths_are_read_once():
    """ONNX Runtime's optimiser gives each of its nodes the lengths, and there are more layers here than scorings."""

    def attention(n, x):
        lengths = n.Cast(n.ReduceSum("mask", [1], keepdims=0), to=6)
        weights = n.normal(WIDTH, 3 * WIDTH, scale=0.1), n.normal(3 * WIDTH)
        return n.norm(n.Add(x, n.Attention(x, *weights, lengths, num_heads=HEADS, **MICROSOFT)))

    net, x = Net(), "x"
    for _ in range(50):
        x = attention(net, x)
    assert Run(net, net.mean(x)).live() == [LIVE]


def test_a_batch_of_one():
    net = Net(batch=1)
    assert Run(net, net.mean(net.encoder())).live() == [LENGTHS[0]]


def test_an_old_opset():
    net = Net(11)
    net.norm = lambda x: net.Div(x, net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[-1]), 1e-5)))
    pooled = net.ReduceSum(net.Mul(net.encoder(), net.floats(B, S, 1)), axes=[1])
    assert_wholly_packed(Run(net, pooled))


# ---- Layers ----


def static_int8(n, x, **domain):
    x = n.DequantizeLinear(n.QuantizeLinear(x, 0.05, np.uint8(128), **domain), 0.05, np.uint8(128), **domain)
    weights = n.numbers.integers(-60, 60, (WIDTH, WIDTH), np.int8)
    return n.MatMul(x, n.DequantizeLinear(weights, np.full(WIDTH, 0.01, np.float32), axis=1))


def four_bits(n, x):
    weights = n.numbers.integers(0, 256, (WIDTH, 1, 8), np.uint8), np.full(WIDTH, 0.05, np.float32)
    return n.MatMulNBits(n.linear(x, 16), *weights, K=16, N=WIDTH, bits=4, block_size=16, **MICROSOFT)


def channels_first(n, x):
    y = n.Mul(n.Softmax(n.Transpose(x, perm=[0, 2, 1]), axis=1), n.normal(WIDTH, 1))
    return n.Transpose(n.Sub(y, n.ReduceMax(y, [1])), perm=[0, 2, 1])


def shuffled(n, x):
    y = n.Transpose(n.Reshape(x, [B, S, HEADS, SIZE]), perm=[3, 0, 2, 1])
    y = n.Gather(n.Slice(y, [-1], [-9], [0], [-1]), [1, 0], axis=2)
    return n.Reshape(n.Transpose(y, perm=[1, 3, 0, 2]), [B, S, WIDTH])


LAYERS = {
    "static int8": static_int8,
    "ONNX Runtime's quantisers": lambda n, x: static_int8(n, x, **MICROSOFT),
    "MatMulNBits": four_bits,
    "float16": lambda n, x: n.Cast(n.MatMul(n.Cast(x, to=10), np.eye(WIDTH, dtype=np.float16)), to=1),
    "gated": lambda n, x: n.Mul(n.Sigmoid(n.linear(x)), n.linear(x)),
    "BiasGelu": lambda n, x: n.BiasGelu(x, n.normal(WIDTH), **MICROSOFT),
    "SkipLayerNormalization": lambda n, x: n.SkipLayerNormalization(x, n.linear(x), n.normal(WIDTH), **MICROSOFT),
    "zeroed by the mask": lambda n, x: n.Mul(x, n.floats(B, S, 1)),
    "a constant for each position": lambda n, x: n.Add(x, n.normal(S, WIDTH)),
    "a constant for each sequence": lambda n, x: n.Add(x, n.normal(B, 1, WIDTH)),
    "a constant with leading axes": lambda n, x: n.Add(x, n.normal(1, 1, WIDTH)),
    "a run-time number": lambda n, x: n.Mul(x, n.Tanh(n.ReduceMean("x"))),
    "the first token added to all": lambda n, x: n.Add(x, n.Mul(n.floats(B, S, 1), n.Slice(x, [0], [1], [1]))),
    "channels first": channels_first,
    "shuffled": shuffled,
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_that_keeps_tokens_apart(kind):
    net = Net()
    pooled = net.mean(net.layer(LAYERS[kind](net, net.layer("x"))))
    run = Run(net, pooled, tolerance=2e-3 if kind == "float16" else 2e-5)
    assert_wholly_packed(run, [MASK])


# ---- Heads ----


def last_positions(n, *shape):
    return n.Reshape(n.Sub(n.ReduceSum("mask", [1]), 1), list(shape))


HEADS_OF_MODELS = {
    "Gather": lambda n, x: n.Gather(x, 0, axis=1),
    "Slice": lambda n, x: n.Slice(x, [0], [1], [1]),
    "expanded mask": lambda n, x: n.ReduceSum(n.Mul(x, n.Cast(n.Expand(n.Unsqueeze("mask", [2]), [WIDTH]), to=1)), [1]),
    "weighted by position": lambda n, x: n.ReduceSum(
        n.Mul(n.Mul(n.floats(B, S, 1), np.arange(1, S + 1, dtype=np.float32)[:, None]), x), [1]
    ),
    "weighted by feature": lambda n, x: n.ReduceSum(n.Mul(x, n.Mul(n.floats(B, S, 1), n.Relu(n.normal(WIDTH)))), [1]),
    "maximum where true": lambda n, x: n.ReduceMax(n.Where(n.flags(B, S, 1), x, -1e9), [1]),
    "maximum where false": lambda n, x: n.ReduceMax(n.Where(n.Not(n.flags(B, S, 1)), -1e9, x), [1]),
    "mask by tokens": lambda n, x: n.MatMul(n.floats(B, 1, S), x),
    "tokens by mask": lambda n, x: n.MatMul(n.Transpose(x, perm=[0, 2, 1]), n.floats(B, S, 1)),
    "Einsum": lambda n, x: n.Einsum(x, n.floats(B, S), equation="bsh,bs->bh"),
    "GatherND": lambda n, x: n.GatherND(x, last_positions(n, B, 1), batch_dims=1),
    "GatherND by pairs": lambda n, x: n.GatherND(x, n.Concat(np.arange(B)[:, None], last_positions(n, B, 1), axis=1)),
    "GatherElements": lambda n, x: n.GatherElements(x, n.Expand(last_positions(n, B, 1, 1), [WIDTH]), axis=1),
    "flat Gather": lambda n, x: n.Gather(n.Flatten(x, axis=2), n.Add(last_positions(n, B), np.arange(B) * S)),
    "a learned query": lambda n, x: n.attend(n.normal(1, HEADS, 1, SIZE), *(n.heads(n.linear(x)) for _ in "kv")),
}


@pytest.mark.parametrize("kind", HEADS_OF_MODELS)
def test_a_head(kind):
    net = Net()
    run = Run(net, HEADS_OF_MODELS[kind](net, net.encoder()))
    assert run.live() == [LIVE]
    assert not run.findings("prevented")


def test_a_masked_token_that_a_head_reads_is_live():
    net = Net()
    x = net.encoder()
    net.feed["positions"] = np.array([[5], [0], [-2]])
    heads = net.Gather(x, 0, axis=1), net.GatherND(x, "positions", batch_dims=1), net.mean(x)
    assert Run(net, *heads).live(mask=HOLES) == [HOLES.sum() + 1]


def test_a_position_that_is_out_of_range_is_an_error():
    net = Net()
    net.feed["positions"] = np.array([[0], [S], [0]])
    run = Run(net, net.GatherND(net.encoder(), "positions", batch_dims=1))
    with pytest.raises(ValueError, match="out of range"):
        run.session.run(None, net.feed)


def test_a_bad_token_id_is_an_error_at_a_masked_position():
    net = Net()
    net.feed["x"] = np.where(MASK, 1, 5)
    run = Run(net, net.mean(net.encoder(x=net.Gather(net.normal(5, WIDTH), "x"))))
    assert run.live(x=MASK) == [LIVE]
    with pytest.raises(ValueError, match="out of range"):
        run.session.run(None, net.feed)


@pytest.mark.parametrize("head", ["Gather", "Slice", "flat Gather"])
def test_a_causal_model(head):
    """Only the tokens up to the one that is read matter."""
    net = Net()
    x = net.encoder(adjusted(lambda n, s: n.Add(s, n.Where(n.And(n.flags(B, 1, 1, S), CAUSAL), 0.0, LEAST))))
    last = {"Gather": net.Gather(x, -1, axis=1), "Slice": net.Slice(x, [2], [3], [1])}
    run = Run(net, last.get(head) or HEADS_OF_MODELS[head](net, x))
    mask = MASK[:, ::-1].copy() if head == "Gather" else MASK
    assert run.live(mask=mask) == [{"Slice": 3 + 3 + 2}.get(head, LIVE)]


# ---- Regions ----


def test_a_region_has_one_copy_at_each_end():
    net = Net()
    x = net.Add(net.Add("x", net.normal(S, WIDTH)), net.Mul("x", "x"))
    kinds = Run(net, net.mean(net.encoder(x=net.norm(x)))).kinds()
    assert (kinds.count("pack"), kinds.count("unpack")) == (1, 1)


def test_two_towers_have_their_own_tokens():
    net = Net()
    net.feed |= {"other": net.normal(B, S, WIDTH), "holes": HOLES}
    first = net.mean(net.encoder())
    second = net.mean(net.encoder(adjusted(lambda n, s: n.Add(s, n.bias(mask="holes"))), "other"), "holes")
    assert Run(net, net.Mul(first, second)).live() == [LIVE, HOLES.sum()]


def test_cross_attention_reads_a_packed_encoder():
    net = Net()
    net.feed["queries"] = net.normal(B, 2, WIDTH)
    x = net.encoder()
    y = net.attend(net.heads(net.linear("queries")), net.heads(net.linear(x)), net.heads(net.linear(x)))
    run = Run(net, y)
    assert run.live(mask=HOLES) == [HOLES.sum()]
    assert "unpack" not in run.kinds()


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1), (0, 2, 1)])
def test_outputs_may_be_zeros_at_masked_positions(order):
    net = Net()
    x = net.encoder()
    run = Run(net, net.Transpose(x, perm=order), net.mean(x), padding="zero")
    feed = net.feed | {"mask": HOLES}
    tokens, pooled = run.expected(feed)
    assert_close(run.session.run(None, feed), [tokens * HOLES[..., None].transpose(order), pooled])
    assert run.live_unchecked(feed) == [HOLES.sum()]

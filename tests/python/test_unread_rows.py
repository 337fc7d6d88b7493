"""Rows that nothing reads are not computed, and nothing else changes."""

import collections
import itertools

import numpy as np
import onnx
import pytest
from decoders import END, FLOAT, FORMS, Builder, Sizes, decoder
from lowbit_layers import Layer
from support import assert_close, make_model, node, open_session, random, run_ferrule, run_onnxruntime

import ferrule

BATCH, LENGTH, WIDTH = 3, 12, 64
POSITIONS = np.array([5, -1, 0])


def flops(steps, kind):
    return sum(step["flops"] for step in steps if step["kind"] == kind)


def kinds(steps):
    return collections.Counter(step["kind"] for step in steps if step["kind"] not in ("copy", "gather", "border"))


def encoder(head, feed):
    """One layer with a bias for each query and key, whose result `head` reads."""
    b = Builder(Sizes(kv_heads=4))
    x = b.Gather(b.learned("embedding", 50, WIDTH), "ids")
    y = b.attend(*(b.heads(part, b.norm(x), 4) for part in "qkv"), b.constant(random(1, 4, LENGTH, LENGTH)))
    b.Identity(head(b, b.norm(b.finish_layer("layer", x, b.join_heads(y)))), to_names=["y"])
    return make_model(b.nodes, {name: (array.dtype, None) for name, array in feed.items()}, "y", b.weights)


def encoder_feed(batch=BATCH):
    return {"ids": np.arange(batch * LENGTH).reshape(batch, LENGTH) % 50, "at": POSITIONS}


def flat_gather(b, x):
    return b.Gather(b.Flatten(x, axis=2), b.Add("at", np.arange(BATCH) * LENGTH))


def gather_tuples(b, x):
    return b.GatherND(x, b.Concat(np.arange(BATCH)[:, None], b.Unsqueeze("at", [1]), axis=1))


def gather_elements(b, x):
    return b.GatherElements(x, b.Expand(b.Unsqueeze("at", [1, 2]), [BATCH, 1, WIDTH]), axis=1)


# A head, the rows of each sequence that it reads, and the queries that they need.
HEADS = {
    "first": (lambda b, x: b.Gather(x, 0, axis=1), 1, 1),
    "last": (lambda b, x: b.Slice(x, [-1], [END], [1]), 1, 1),
    "every third, backwards": (lambda b, x: b.Slice(x, [-1], [-END], [1], [-3]), 4, 4),
    "listed": (lambda b, x: b.Gather(x, [7, 2, 2], axis=1), 3, 3),
    "split": (lambda b, x: b.Split(x, [3, 2, 7], axis=1, to_names=["", "", ""])[1], 2, 2),
    "union": (lambda b, x: b.Add(b.Gather(x, [0, 9], axis=1), b.Slice(x, [8], [10], [1])), 3, 3),
    "rows and columns": (lambda b, x: b.Slice(x, [0, 0], [1, 2], [1, 2]), 1, 1),
    "given": (lambda b, x: b.Gather(x, "at", axis=1), 3, 3),
    "given and first": (lambda b, x: b.Add(b.Gather(x, "at", axis=1), b.Gather(x, [0], axis=1)), 4, 4),
    "one of each, flattened": (flat_gather, 1, LENGTH),
    "one of each, by tuples": (gather_tuples, 1, LENGTH),
    "one of each, by batch": (lambda b, x: b.GatherND(x, b.Unsqueeze("at", [1]), batch_dims=1), 1, LENGTH),
    "one of each, by elements": (gather_elements, 1, LENGTH),
    "nearly all": (lambda b, x: b.Slice(x, [1], [END], [1]), LENGTH, LENGTH),
    "another reads all": (lambda b, x: b.Add(b.Gather(x, [0], axis=1), b.ReduceMax(x, [1])), LENGTH, LENGTH),
    "columns": (lambda b, x: b.Gather(x, 0, axis=2), LENGTH, LENGTH),
}


@pytest.mark.parametrize("head", HEADS)
def test_the_last_layer_computes_only_keys_and_values_for_all_tokens(head):
    (write, rows, queries), feed = HEADS[head], encoder_feed()
    model = encoder(write, feed)
    session = open_session(model, require_full=True)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    steps, whole = session.trace(feed), open_session(encoder(lambda b, x: x, feed)).trace(feed)
    assert flops(steps, "dense") == 2 * BATCH * WIDTH**2 * (2 * LENGTH + queries + 5 * rows)
    assert flops(steps, "attention") == pytest.approx(flops(whole, "attention") * queries / LENGTH)
    assert all(kinds(steps)[kind] == count for kind, count in kinds(whole).items()), "a fusion has changed"
    if head in ("first", "last", "listed", "columns", "one of each, by batch"):
        assert kinds(steps) == kinds(whole)


def test_no_weight_is_prepared_for_a_new_shape():
    session = open_session(encoder(HEADS["first"][0], encoder_feed()))
    sizes = set()
    for batch in (3, 1, 7):
        session.run(None, encoder_feed(batch))
        sizes.add(session.stats()["prepared_bytes"])
    assert len(sizes) == 1


def test_a_bad_token_in_an_unread_row_is_an_error():
    b = Builder()
    b.Gather(b.dense("dense", b.embed("ids"), 8), 0, axis=1, to_names=["y"])
    session = open_session(make_model(b.nodes, {"ids": (np.int64, None)}, "y", b.weights))
    assert flops(session.trace({"ids": np.array([[1, 2, 3, 4]])}), "dense") == 2 * WIDTH * 8
    with pytest.raises(ferrule.InvalidArgumentError, match="index 97 is out of range for size 97"):
        session.run(None, {"ids": np.array([[1, 2, 3, 97]])})


@pytest.mark.parametrize("head", [name for name in HEADS if name.startswith(("given", "one of each"))])
def test_a_bad_position_is_an_error(head):
    feed = encoder_feed() | {"at": np.array([0, 0, LENGTH])}
    with pytest.raises(ferrule.InvalidArgumentError, match=r"Gather.*is out of range for size"):
        run_ferrule(encoder(HEADS[head][0], feed), feed)


def test_a_position_past_its_own_sequence_is_an_error():
    feed = encoder_feed() | {"at": np.array([LENGTH, 0, 0])}
    with pytest.raises(ferrule.InvalidArgumentError, match=f"index {LENGTH} is out of range for size {LENGTH}"):
        run_ferrule(encoder(gather_tuples, feed), feed)


def test_a_bad_constant_position_is_an_error():
    feed = encoder_feed()
    with pytest.raises(ferrule.InvalidArgumentError, match=f"index {LENGTH} is out of range"):
        run_ferrule(encoder(lambda b, x: b.Gather(x, [0, LENGTH], axis=1), feed), feed)


def test_a_position_may_come_from_another_row():
    def head(b, x):
        return b.Gather(x, b.ArgMax(b.Slice(x, [0, 0, 0], [1, 1, LENGTH]), axis=2, keepdims=0), axis=1)

    feed = encoder_feed()
    assert_close(run_ferrule(encoder(head, feed), feed), run_onnxruntime(encoder(head, feed), feed))


def test_a_random_stream_does_not_change():
    b, feed = Builder(), {"x": random(8, WIDTH)}
    noisy = b.Add(b.dense("first", "x", WIDTH), b.RandomNormalLike("x", seed=3.0))
    b.Slice(b.dense("second", noisy, 4), [-1], [END], [0], to_names=["y"])
    model = make_model(b.nodes, feed, "y", b.weights)
    session, reference = open_session(model), open_session(model, backends=["reference"])
    for _ in range(3):
        assert_close(session.run(None, feed), reference.run(None, feed))
    assert flops(session.trace(feed), "dense") == 2 * WIDTH * (WIDTH + 4)


def test_a_scale_for_the_whole_tensor_sees_every_row():
    b, feed = Builder(), {"x": random(8, WIDTH) * np.arange(1, 9, dtype=np.float32)[:, None]}
    levels, scale, zero = b.DynamicQuantizeLinear(b.Abs("x"), to_names=["", "", ""])
    sums = b.MatMulInteger(levels, (random(WIDTH, 16) * 20).astype(np.int8), zero)
    b.Gather(b.Mul(b.Cast(sums, to=FLOAT), scale), 0, to_names=["y"])
    model = make_model(b.nodes, feed, "y", b.weights)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert [step["flops"] for step in session.trace(feed) if step["name"] == sums] == [2 * WIDTH * 16]
    assert ("prevented", "DynamicQuantizeLinear") in [(it["verdict"], it["op"]) for it in session.report()["skipping"]]


def test_low_bit_layers_stay_one_step():
    gate, up, x = Layer("gate", WIDTH, 32, level=0), Layer("up", WIDTH, 32, level=0), random(9, WIDTH)
    nodes = [gate.node, up.node, node("Mul", "gate up", "both"), node("Gather", "both last", "y")]
    session = open_session(make_model(nodes, {"a": x}, "y", gate.weights | up.weights | {"last": np.array([-1])}))
    assert_close(session.run(None, {"a": x})[0], gate(x[-1:]) * up(x[-1:]))
    assert [(step["kind"], step["flops"]) for step in session.trace({"a": x})] == [("low-bit dense", 4 * WIDTH * 32)]


def test_an_epilogue_is_not_parted_from_a_product_that_needs_every_row():
    b, feed = Builder(), {"x": random(8, WIDTH)}
    b.Slice(b.Relu(b.Add(b.dense("dense", "x", 32), random(32))), [0], [16], [1], to_names=["y"])
    assert kinds(open_session(make_model(b.nodes, feed, "y", b.weights)).trace(feed)) == {"dense": 1}


@pytest.mark.parametrize(
    ("axis", "count", "is_cut"), [(0, 4, True), (0, 45, False), (1, 2, True), (1, 60, False)], ids=str
)
def test_one_gather_becomes_one_for_each_operand_only_if_little_is_read(axis, count, is_cut):
    b, feed = Builder(), {name: random(64, 256, seed=seed) for seed, name in enumerate("abcd")}
    b.Gather(b.Add(b.Mul("a", "b"), b.Mul("c", "d")), "at", axis=axis, to_names=["y"])
    feed["at"] = np.arange(count)[::-1].copy()
    model = make_model(b.nodes, feed, "y", b.weights)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert [step["kind"] for step in session.trace(feed)].count("gather") == (4 if is_cut else 1)


def test_single_elements_are_not_found_through_a_table_as_large_as_their_tensor():
    b, feed = Builder(), {"logits": random(16, 2000), "ids": np.arange(16)[:, None] * 99}
    b.GatherElements(b.Mul("logits", 0.5), "ids", axis=1, to_names=["y"])
    model = make_model(b.nodes, feed, "y", b.weights)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats()["engine_bytes"] < feed["logits"].nbytes


def test_a_pointwise_convolution_before_a_stride_computes_a_quarter():
    b, feed = Builder(), {"x": random(1, 16, 12, 12)}
    wide = b.Conv("x", random(16, 16, 3, 3), pads=[1] * 4)
    block = b.Relu(b.Add(b.Conv(b.Relu(wide), random(16, 16, 1, 1)), b.Conv("x", random(16, 16, 1, 1, seed=1))))
    b.Add(*(b.Conv(block, random(8, 16, 1, 1, seed=seed), strides=[2, 2]) for seed in (0, 1)), to_names=["y"])
    model = make_model(b.nodes, feed, "y", b.weights)
    session = open_session(model, winograd=False)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    steps = session.trace(feed)
    assert kinds(steps).total() == 5
    assert sum(step["flops"] for step in steps) == 2 * 16 * (144 * 16 * 9 + 36 * (2 * 16 + 2 * 8))


# ---- The queries of causal attention ----


def with_last_rows(model, output, count, axis):
    graph = model.graph
    b = Builder(prefix="last_rows/", weights={each.name: None for each in graph.initializer})
    b.Slice(output, [-count], [END], [axis], to_names=["last_rows"])
    added = make_model(b.nodes, {}, "last_rows", {name: it for name, it in b.weights.items() if it is not None}).graph
    graph.node.extend(added.node)
    graph.initializer.extend(added.initializer)
    graph.output[0].CopyFrom(added.output[0])
    return model


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize("form", ["genai", "plain", "plain_no_positions", "gpt2", "attention"])
def test_a_decoder_answers_only_its_last_queries_at_every_length_of_its_cache(form, window):
    whole, cut = (decoder(form, layers=1, window=window) for _ in range(2))
    session, uncut = open_session(with_last_rows(cut.model, "logits", 2, 1)), open_session(whole.model)
    past = None
    for step in range(3):
        feed = whole.feed(np.arange(8) * 7 + step, past)
        logits, *past = run_onnxruntime(whole.model, feed)
        assert_close(session.run(None, feed), [logits[:, -2:], *past], 1e-4)
        uncut.run(None, feed)
    assert session.stats()["compiles"] == uncut.stats()["compiles"]
    assert flops(session.trace(feed), "attention") == pytest.approx(flops(uncut.trace(feed), "attention") / 4)


@pytest.mark.parametrize(
    ("is_packed", "has_positions", "past", "count"), list(itertools.product((0, 1), (0, 1), (0, 5), (1, 14)))
)
def test_grouped_attention_keeps_each_rows_positions(is_packed, has_positions, past, count):
    """A prompt may be padded at its end, so its last queries need not be its last keys."""
    b, length = Builder(), 20
    feed = {"q": random(2, length, 128 if is_packed else 64), "past_k": random(2, 2, 32, 16)}
    feed |= {
        "past_v": random(2, 2, 32, 16, seed=1),
        "lengths": np.int32([past + length - 1, length - 1 - 3 * (not past)]),
    }
    feed |= {} if is_packed else {"k": random(2, length, 32), "v": random(2, length, 32, seed=1)}
    feed |= {"positions": np.arange(2 * length).reshape(2, length)[:, ::-1] + 3} if has_positions else {}
    operands = [name * (name in feed) for name in ("q", "k", "v", "past_k", "past_v", "lengths")]
    operands += [np.int32(past + length), *b.rotation_tables(), "positions" * has_positions]
    sizes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 9}
    b.GroupQueryAttention(*operands, to_names=["y", "keys", "values"], domain="com.microsoft", **sizes)
    model = make_model(b.nodes, feed, "y keys values", b.weights)
    y, *presents = run_ferrule(model, feed, backends=["reference"])
    all_flops = flops(open_session(model).trace(feed), "attention")
    session = open_session(with_last_rows(model, "y", count, 1))
    assert_close(session.run(None, feed), [y[:, -count:], *presents])
    assert flops(session.trace(feed), "attention") == pytest.approx(all_flops * count / length)


def test_reference_computes_every_row():
    feed = encoder_feed()
    models = [encoder(head, feed) for head in (HEADS["first"][0], lambda b, x: x)]
    cut, whole = (sum(step["flops"] for step in open_session(it, backends=["reference"]).trace(feed)) for it in models)
    assert cut >= whole > 0


@pytest.mark.parametrize("form", FORMS)
def test_a_generator_skips_the_last_layer_of_a_prompt(form, tmp_path):
    model = decoder(form)
    steps = ferrule.Generator(model.save(tmp_path)).decoder.trace(model.feed(range(16)))
    first, last = (step["flops"] for step in steps if step["kind"] == "attention")
    assert last == first / 16


@pytest.mark.parametrize(
    "dtype", ["BOOL", "INT4", "UINT8", "INT64", "FLOAT8E4M3FN", "BFLOAT16", "FLOAT16", "DOUBLE", "STRING"]
)
def test_rows_of_any_type_can_be_picked(dtype):
    b, feed = Builder(), {"x": np.abs(random(8, 4)), "at": np.int32([6, -3])}
    typed = b.Cast("x", to=getattr(onnx.TensorProto, dtype), to_names=["typed"])
    wide = b.dense("dense", b.Cast(typed, to=FLOAT), 4, 4)
    b.Add(b.Gather(wide, "at"), b.Slice(wide, [0], [1]), to_names=["y"])
    b.Cast(b.Transpose(typed), to=FLOAT, to_names=["whole"])
    model = make_model(b.nodes, feed, "y whole", b.weights)
    session = open_session(model)
    assert_close(session.run(None, feed), run_ferrule(model, feed, backends=["reference"]))
    assert flops(session.trace(feed), "dense") == 2 * 3 * 4 * 4

"""Masks stay as narrow as they are in truth, and tensors that follow from shapes are computed once for each engine."""

import numpy as np
import onnx
import pytest
from decoders import BOOL, FLOAT, LOWEST, Builder
from support import assert_close, make_model, open_session, random, run_cli, run_ferrule, run_onnxruntime

import ferrule

pytestmark = pytest.mark.usefixtures("in_own_folder")


def attention(write_mask, length=10, as_one_node=False):
    """The model and a feed. `write_mask` is given the builder and the length."""
    b = Builder()
    mask = write_mask(b, b.size("x", 2))
    if as_one_node:
        b.Attention("x", "x", "x", mask, to_names=["y"])
    else:
        scores = b.Add(b.MatMul("x", b.Transpose("x", perm=[0, 1, 3, 2])), mask)
        b.MatMul(b.Softmax(scores), "x", to_names=["y"])
    inputs = {"x": (np.float32, [2, 3, length if length > 1000 else "length", 4]), "mask": (np.int64, None)}
    feed = {"x": random(2, 3, length, 4), "mask": (random(2, length) > -0.5).astype(np.int64)}
    return make_model(b.nodes, inputs, "y", b.weights, 23), feed


def inverted(b, length):
    wide = b.Cast(b.Expand(b.Unsqueeze("mask", [1, 2]), b.shape(2, 1, length, length)), to=FLOAT)
    return b.Where(b.Cast(b.Sub(1.0, wide), to=BOOL), LOWEST, b.Sub(1.0, wide))


def from_queries(least):
    def write(b, length):
        queries = b.GreaterOrEqual(b.Unsqueeze(b.Range(0, length, 1), [0, 1, 3]), least)
        return b.additive(b.Expand(b.And(queries, b.padding_mask("mask")), b.shape(2, 1, length, length)))

    return write


def tiled(b, length):
    wide = b.Tile(b.Unsqueeze(b.Cast("mask", to=FLOAT), [1]), b.shape(1, length, 1))
    return b.Mul(b.Sub(1.0, b.Unsqueeze(wide, [1])), -10000.0)


def largest_step_before_attention(model, feed):
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    *others, last = session.trace(feed)
    assert last["kind"] == "attention"
    return max((step["bytes"] for step in others), default=0)


@pytest.mark.parametrize("as_one_node", [False, True])
@pytest.mark.parametrize("write_mask", [inverted, from_queries(0), tiled])
def test_a_padding_mask_has_no_row_for_each_query(write_mask, as_one_node):
    assert largest_step_before_attention(*attention(write_mask, 100, as_one_node)) < 2 * 100 * 100


def test_a_long_vector_of_flags_is_seen_to_repeat():
    assert largest_step_before_attention(*attention(from_queries(0), 1100)) < 1100 * 1100


def test_a_mask_that_differs_for_one_query_keeps_its_rows():
    assert largest_step_before_attention(*attention(from_queries(1), 100)) >= 2 * 100 * 100


def all_seen(b, length):
    return b.additive(b.Expand(b.Unsqueeze(b.GreaterOrEqual(b.Range(0, length, 1), 0), [1]), b.shape(length, length)))


def stored_zeros(last):
    return lambda b, length: b.constant(np.float32([0] * 2499 + [last]).reshape(50, 50))


@pytest.mark.parametrize("as_one_node", [False, True])
@pytest.mark.parametrize(
    ("write_mask", "is_dropped"), [(all_seen, True), (stored_zeros(0), True), (stored_zeros(3), False)]
)
def test_a_mask_of_zeros_is_dropped(write_mask, is_dropped, as_one_node):
    model, feed = attention(write_mask, 50, as_one_node)
    assert_close(run_ferrule(model, feed), run_onnxruntime(model, feed))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 50
    onnx.save(model, "model.onnx")
    text = run_cli("explain", "model.onnx", "--dump", "narrow_broadcasts").stdout
    assert ("50, 50])" not in text and "Add(" not in text and "Where(" not in text) == is_dropped, text


def test_adding_zeros_elsewhere_still_clears_the_sign_of_a_zero():
    b, feed = Builder(), {"x": np.float32([[-0.0, 1, -0.0]] * 2)}
    b.Add("x", b.ConstantOfShape(b.Shape("x")), to_names=["y"])
    (y,) = run_ferrule(make_model(b.nodes, {"x": (np.float32, None)}, "y", b.weights), feed)
    assert y.shape == (2, 3) and not np.signbit(y).any()


def test_a_branch_that_is_never_chosen_still_checks_its_indices():
    b, feed = Builder(), {"x": random(2, 64), "ids": np.array([3, 97])}
    b.Where(np.ones((2, 1), bool), "x", b.embed("ids"), to_names=["y"])
    with pytest.raises(ferrule.InvalidArgumentError, match="index 97 is out of range"):
        run_ferrule(make_model(b.nodes, feed, "y", b.weights), feed)


def test_what_is_the_same_for_each_sequence_is_computed_for_one():
    b, feed = Builder(), {"x": random(5, 40, 64)}
    places = b.Expand(b.Range(0, b.size("x", 1), 1), b.shape(b.size("x", 0), 1))
    b.Add("x", b.dense("dense", b.embed(places), 64), to_names=["y"])
    model = make_model(b.nodes, {"x": (np.float32, None)}, "y", b.weights)
    session = open_session(model, compile_mode="frozen")
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert [step["flops"] for step in session.trace(feed) if step["kind"] == "dense"] == [2 * 40 * 64 * 64]


# ---- Once for each engine ----


def position_biases(shift=0):
    def write(b, length):
        places = b.Range(0, length, 1)
        distances = b.Add(b.Min(b.Abs(b.Sub(b.Unsqueeze(places, [1]), places)), 30), shift)
        return b.Transpose(b.Gather(b.learned("biases", 31, 3), distances), perm=[2, 0, 1])

    return write


LENGTH = 200
BIAS_BYTES = 3 * LENGTH * LENGTH * 4


def kinds(session, feed):
    return [step["kind"] for step in session.trace(feed)]


def test_position_biases_are_computed_once_and_counted():
    model, feed = attention(position_biases(), LENGTH)
    session, small = open_session(model), open_session(model, cache_bytes=8 * BIAS_BYTES)
    for each in (session, session, small):
        assert_close(each.run(None, feed), run_onnxruntime(model, feed))
    assert kinds(session, feed) == ["attention"]
    assert session.stats()["engine_bytes"] > BIAS_BYTES
    assert "gather" in kinds(small, feed)
    assert "gather" in kinds(open_session(model, run_bytes=6 * BIAS_BYTES), feed)
    _, shorter = attention(position_biases(), 70)
    assert_close(session.run(None, shorter), run_onnxruntime(model, shorter))


def test_a_stand_in_keeps_none():
    model, feed = attention(position_biases(), LENGTH)
    session = open_session(model, compile_mode="frozen")
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert "gather" in kinds(session, feed)


def test_a_bad_index_in_them_is_each_runs_error():
    model, feed = attention(position_biases(shift=1), LENGTH)
    session = open_session(model)
    for _ in range(2):
        with pytest.raises(ferrule.InvalidArgumentError, match="index 31 is out of range for size 31"):
            session.run(None, feed)


def test_random_numbers_are_drawn_in_each_run():
    model, feed = attention(lambda b, length: b.Abs(b.RandomNormalLike(position_biases()(b, length), seed=1.0)), 40)
    session, reference = open_session(model), open_session(model, backends=["reference"])
    for _ in range(3):
        assert_close(session.run(None, feed), reference.run(None, feed))


def test_an_output_that_follows_from_shapes_is_the_callers_own():
    b, feed = Builder(), {"x": random(60)}
    b.Identity(position_biases()(b, b.size("x", 0)), to_names=["y"])
    model = make_model(b.nodes, {"x": (np.float32, None)}, "y", b.weights)
    session = open_session(model)
    session.run(None, feed)[0][...] = 0
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))


@pytest.mark.parametrize("reader", ["MatMul", "Conv", "Gather"])
def test_engines_do_not_share_a_table_that_differs_only_in_its_values(reader, tmp_path):
    b = Builder()
    rows = b.size("x", 0)
    table = b.Sin(b.Cast(b.Range(rows, b.Add(rows, 64 * 64), 1), to=FLOAT))
    if reader == "MatMul":
        b.MatMul("x", b.Reshape(table, [64, 64]), to_names=["y"])
    elif reader == "Conv":
        b.Conv(b.Unsqueeze("x", [2, 3]), b.Reshape(table, [64, 64, 1, 1]), to_names=["y"])
    else:
        b.Gather(b.Reshape(table, [64, 64]), b.ArgMax("x", axis=1), to_names=["y"])
    model = make_model(b.nodes, {"x": (np.float32, None)}, "y", b.weights)
    for order in ((2, 3, 2), (3, 5, 2)):
        session = open_session(model, cache_dir=tmp_path / "cache")
        for count in order:
            feed = {"x": random(count, 64)}
            assert_close(session.run(None, feed), run_onnxruntime(model, feed), 1e-4)

"""Splitting a batch: the answer is that of the whole batch, or the batch is not split and the report says why."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from support import assert_close, make_model, node, open_session, random, run_onnxruntime

import ferrule

F32 = np.float32
ROWS = {"x": (F32, ["N", 4, 6])}
INTS = {f"i{value}".replace("-", "_"): np.array([value]) for value in (-1, 0, 1, 2, 4, 6, 24, 99)}
SCALARS = {"zero": np.int64(0), "one": np.int64(1)}
SIZE = [node("Shape", "x", "n", end=1), node("Squeeze", "n", "count")]


def outcome(nodes, inputs=ROWS, feed=None, weights=None, outputs="y", **options):
    """Checks the answer against ONNX Runtime's for the whole batch, and gives the report's word on the split."""
    used = {name for each in nodes for name in each.input}
    weights = {name: value for name, value in (INTS | SCALARS | (weights or {})).items() if name in used}
    model = make_model(nodes, inputs, outputs, weights)
    feed = feed or {"x": random(9, 4, 6)}
    session = open_session(model, **({"batch_split": 4} | options))
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    return session.report()["batch_split"] | {"runs": session.stats()["runs"]}


def reshaped(source, sizes, result):
    return [node("Concat", sizes, f"{result}_shape", axis=0), node("Reshape", [source, f"{result}_shape"], result)]


INDEPENDENT = {
    "softmax": [node("Softmax", "x", "y", axis=1)],
    "reduce": [node("ReduceMean", "x i1", "y", keepdims=0)],
    "rows on another axis": [node("Transpose", "x", "t", perm=[1, 0, 2]), node("ReduceMax", "t i0", "y", keepdims=0)],
    "merged and parted": [
        *SIZE,
        *reshaped("x", "i_1 i6", "a"),
        node("Softmax", "a", "b"),
        *reshaped("b", "n i24", "y"),
    ],
    "interleaved and parted": [
        node("Transpose", "x", "t", perm=[1, 0, 2]),
        *reshaped("t", "i_1 i6", "a"),
        node("Softmax", "a", "b"),
        *reshaped("b", "i4 i_1 i6", "y"),
    ],
    "attention": [node("Transpose", "x", "t", perm=[0, 2, 1]), node("MatMul", "x t", "s"), node("MatMul", "s x", "y")],
    "a token for each row": [
        *SIZE,
        node("Concat", "n i1 i6", "shape", axis=0),
        node("Expand", "token shape", "tokens"),
        node("Concat", "tokens x", "y", axis=1),
    ],
    "a mask from the shape": [node("Shape", "x", "s"), node("ConstantOfShape", "s", "m"), node("Max", "x m", "y")],
    "each row picks itself": [*SIZE, node("Range", "zero count one", "r"), node("Gather", "x r", "y")],
    "a slice up to the size": [*SIZE, node("Slice", "x i0 n i0", "y")],
    "convolution": [node("Conv", "x filter", "c", pads=[1, 1]), node("MaxPool", "c", "y", kernel_shape=[2])],
}


@pytest.mark.parametrize("case", INDEPENDENT)
def test_nine_rows_are_split_four_ways(case):
    result = outcome(INDEPENDENT[case], weights={"token": random(1, 1, 6), "filter": random(5, 4, 3)})
    assert (result["splits"], result["split_runs"]) == (True, 1), result["reason"]
    assert result["runs"] % 4 == 0


MIXED = {
    "softmax": ([node("Softmax", "x", "y", axis=0, name="over_rows")], "'over_rows' (Softmax) works along the batch"),
    "reduce": ([node("ReduceSum", "x i0", "m"), node("Sub", "x m", "y")], "mixes rows"),
    "cumulative sum": ([node("CumSum", "x zero", "y")], "mixes rows"),
    "reversed": ([node("Slice", "x i_1 far i0 i_1", "y")], "mixes rows"),
    "shifted": ([node("Pad", "x shift", "y")], "mixes rows"),
    "first row": ([node("Gather", "x i0", "f"), node("Add", "x f", "y")], "mixes rows"),
    "doubled": ([node("Concat", "x x", "y", axis=0)], "mixes rows"),
    "tiled": ([node("Tile", "x twice", "y")], "does not follow the batch"),
    "pairs of rows": ([node("Flatten", "x", "f"), node("Gemm", "f f", "y", transB=1)], "all rows share"),
    "reshaped across rows": ([*reshaped("x", "i24 i_1", "a"), node("Softmax", "a", "y")], "spreads the batch"),
    "interleaved output": ([node("Transpose", "x", "t", perm=[1, 0, 2]), *reshaped("t", "i_1 i6", "y")], "interleaved"),
    "divided by the size": (
        [*SIZE, node("Cast", "n", "f", to=TensorProto.FLOAT), node("Div", "x f", "y")],
        "changes with the size",
    ),
    "numbered rows": (
        [
            *SIZE,
            node("Range", "zero count one", "r"),
            node("Cast", "r", "f", to=TensorProto.FLOAT),
            *reshaped("f", "i_1 i1 i1", "column"),
            node("Add", "x column", "y"),
        ],
        "changes with the size",
    ),
    "rows picked backwards": (
        [*SIZE, node("Range", "zero count one", "r"), node("Neg", "r", "back"), node("Gather", "x back", "y")],
        "mixes rows",
    ),
    "the size as an output": ([node("Shape", "x", "y")], "output 'y' changes"),
    "one scale for all rows": ([node("DynamicQuantizeLinear", "x", "y scale zero_point")], "not known to keep rows"),
    "shapes from data": ([node("NonZero", "x", "y")], "depend on data"),
}


@pytest.mark.parametrize("case", MIXED)
def test_a_model_that_mixes_rows_is_not_split(case):
    nodes, reason = MIXED[case]
    weights = {"far": np.array([-99]), "shift": np.array([1, 0, 0, -1, 0, 0]), "twice": np.array([2, 1, 1])}
    result = outcome(nodes, weights=weights)
    assert (result["splits"], result["split_runs"]) == (False, 0)
    assert reason in result["reason"]


@pytest.mark.parametrize("declared", [[9, 9], [None, None], ["K", "M"]])
def test_an_input_without_a_batch_axis_goes_whole(declared):
    inputs = {"x": (F32, [None, 9]), "w": (F32, declared), "bias": (F32, [9])}
    feed = {"x": random(9, 9), "w": random(9, 9, seed=1), "bias": random(9)}
    nodes = [node("MatMul", "x w", "p"), node("Add", "p bias", "y"), node("Neg", "w", "same")]
    assert outcome(nodes, inputs, feed, outputs="y same")["split_runs"] == 1


def test_a_recurrent_layer_has_its_batch_on_the_second_axis():
    nodes = [node("GRU", "x w r", "y last", hidden_size=3)]
    inputs, weights = {"x": (F32, ["steps", "batch", 6])}, {"w": random(1, 9, 6), "r": random(1, 9, 3)}
    assert outcome(nodes, inputs, {"x": random(4, 9, 6)}, weights, "y last")["split_runs"] == 1


def test_the_users_word_stands_in_for_the_analysis():
    nodes = [node("Einsum", "x", "y", equation="nij->jn")]
    assert not outcome(nodes)["splits"]
    assert outcome(nodes, batch_axes={"x": 0, "y": 1})["split_runs"] == 1
    with pytest.raises(ferrule.Error, match="no dynamic axis 1"):
        outcome(nodes, batch_axes={"x": 1})
    with pytest.raises(ferrule.Error, match="batch_axes: the model has no input 'z'"):
        outcome(nodes, batch_axes={"z": 0})
    with pytest.raises(ferrule.Error, match="joining the parts of output 'y'"):
        outcome(nodes, batch_axes={"x": 0})


def test_the_summary_predicts_before_any_run():
    model = make_model(MIXED["softmax"][0], ROWS, "y")
    assert (
        "Batches are not split: with axis 0 of 'x' as the batch, node" in open_session(model, batch_split=2).summary()
    )
    model = make_model(INDEPENDENT["softmax"], ROWS, "y")
    assert "split into at most 2 parts" in open_session(model, batch_split=2).summary()


@pytest.mark.parametrize("rows", [0, 1, 2, 5])
def test_a_batch_may_have_fewer_rows_than_parts(rows):
    assert outcome([node("Relu", "x", "y")], feed={"x": random(rows, 4, 6)})["runs"] == min(max(rows, 1), 4)


def random_step(rng, source, result):
    """One operator, or a few, on a tensor of rank 3, with no regard for where the batch is."""
    axis = int(rng.integers(3))
    name = f"i{axis}"
    return [
        [node("Transpose", source, result, perm=rng.permutation(3).tolist())],
        [node("Softmax", source, result, axis=axis)],
        [node("ReduceMax", [source, name], result + "m"), node("Sub", [source, result + "m"], result)],
        [node("Concat", [source, source], result, axis=axis)],
        [node("Slice", [source, "i0", "i2", name], result)],
        [node("Gather", [source, "i_1"], result, axis=axis)],
        [node("Transpose", source, result + "t", perm=[0, 2, 1]), node("MatMul", [source, result + "t"], result)],
        reshaped(source, rng.permutation(["i_1", "i1", "i1"]).tolist(), result),
        [
            node("Shape", source, result + "s"),
            node("Gather", [result + "s", "turn"], result + "g"),
            node("Reshape", [source, result + "g"], result),
        ],
    ][rng.integers(9)]


def test_random_graphs_are_split_only_if_that_changes_nothing():
    rng, split = np.random.default_rng(0), 0
    for _ in range(300):
        names = ["x", *(f"v{i}" for i in range(rng.integers(4))), "y"]
        nodes = [each for pair in itertools.pairwise(names) for each in random_step(rng, *pair)]
        feed = {"x": random(int(rng.choice([2, 4, 6, 7])), 4, 6)}
        split += outcome(nodes, feed=feed, weights={"turn": rng.permutation(3)}, batch_split=2)["split_runs"]
    assert 60 < split < 240

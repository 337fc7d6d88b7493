"""The engine cache as a user of `cpu` meets it, and single operators."""

import numpy as np
import pytest
from cache_models import Dense, counts
from support import assert_close, make_model, node, open_session, random

import ferrule


@pytest.mark.parametrize(
    ("mode", "compiles", "stand_in_runs"), [("strict", 3, 0), ("lazy", 2, 2), ("background", 2, 4), ("frozen", 0, 7)]
)
def test_modes(mode, compiles, stand_in_runs):
    dense = Dense()
    session = open_session(dense.model(), compile_mode=mode)
    for rows in [1, 1, 2, 2, 2, 3, 1]:
        dense.check(session, rows)
        session.wait()
    stats = session.stats()
    assert counts(stats, "compiles stand_in_runs runs") == (compiles, stand_in_runs, 7)
    assert stats["hits"] + stats["misses"] == 7
    assert (stats["compile_seconds"] > 0) == (compiles > 0)


def test_values_that_decide_shapes_are_in_the_signature():
    x, shape = random(2, 9), np.array([9, 2])
    session = open_session(make_model([node("Reshape", "x shape", "y")], {"x": x, "shape": shape}, "y"))
    for rows in [9, 3, 9]:
        assert_close(session.run(None, {"x": x, "shape": np.array([rows, -1])})[0], x.reshape(rows, -1))
    segment = session.stats()["segments"][0]
    assert counts(segment, "compiles hits") == (2, 1)
    assert "x: float32[2, 9], shape: int64[2] = (3, -1)" in segment["last_miss"]


def test_a_hot_length_gets_its_engine_after_many_seen_once():
    dense = Dense()
    session = open_session(dense.model(), compile_mode="background")
    dense.check(session, *range(1, 101), 200, 200)
    session.wait()
    for _ in range(998):
        session.run(None, dense.feed(200))
    assert counts(session.stats(), "compiles hits") == (2, 998)


@pytest.mark.parametrize("mode", ["strict", "background"])
def test_ten_thousand_shapes_stay_within_the_budget(mode):
    budget = 1 << 20
    model = make_model([node("Relu", "x", "y")], {"x": (np.float32, ["rows", "columns"])}, "y")
    session = open_session(model, compile_mode=mode, cache_bytes=budget)
    x = random(100 * 100)
    for rows in range(1, 101):
        for columns in range(1, 101):
            session.run(None, {"x": x[: rows * columns].reshape(rows, columns)})
        assert session.stats()["bytes"] <= budget
    session.wait()
    session.trim()
    assert session.stats()["bytes"] == 0


def test_scratch_comes_back_after_one_huge_batch():
    weights = {"up": random(16, 512), "down": random(512, 16)}
    nodes = [node("MatMul", "x up", "wide"), node("Softmax", "wide", "soft", axis=0), node("MatMul", "soft down", "y")]
    session = open_session(make_model(nodes, {"x": (np.float32, ["rows", 16])}, "y", weights))
    session.run(None, {"x": random(10_000, 16)})
    assert session.stats()["scratch_bytes"] > 16 << 20
    for _ in range(10):
        session.run(None, {"x": random(2, 16)})
    assert session.stats()["scratch_bytes"] < 1 << 20


@pytest.mark.parametrize("mode", ["strict", "background"])
def test_wrong_shapes_leave_the_segment_where_it_was(mode):
    inputs = {"a": (np.float32, ["m"]), "b": (np.float32, ["n"])}
    session = open_session(make_model([node("Add", "a b", "y")], inputs, "y"), compile_mode=mode)
    for _ in range(3):
        with pytest.raises(ferrule.InvalidArgumentError, match="Add"):
            session.run(None, {"a": random(2), "b": random(3)})
    assert_close(session.run(None, {"a": random(3), "b": random(3)})[0], 2 * random(3))
    session.wait()
    assert [(each["backend"], each["failures"]) for each in session.report()["segments"]] == [("cpu", [])]


def test_an_operator_uses_the_cache():
    softmax = ferrule.Operator("Softmax", {"axis": 0}, compile_mode="strict")
    for rows in [3, 4, 3]:
        x = random(rows, 5).astype(np.float64)
        assert_close(softmax(x.astype(np.float32)), np.exp(x) / np.exp(x).sum(0))
    assert counts(softmax.session(random(1)).stats(), "compiles hits") == (2, 1)


def test_an_operators_attributes_get_their_types():
    x = np.array([[-1, 2, 3]], np.float32)
    assert_close(ferrule.Operator("LeakyRelu", {"alpha": 2})(x), [[-2, 2, 3]])
    assert_close(ferrule.Operator("Transpose", {"perm": [1, 0]})(x), x.T)
    assert_close(ferrule.Operator("Pad", {"mode": "edge"})(x, np.array([0, 1, 0, 0])), [[-1, -1, 2, 3]])
    assert_close(ferrule.Operator("Clip")(x, None, np.float32(2)), [[-1, 2, 2]])
    sevens = ferrule.Operator("ConstantOfShape", {"value": {"dtype": "int32", "values": [7]}})(np.array([2]))
    assert (sevens.dtype, sevens.tolist()) == (np.int32, [7, 7])
    halves = ferrule.Operator("Split", {"axis": 1, "split": [1, 2]}, outputs=2, opset=11)(x)
    assert_close(halves, [x[:, :1], x[:, 1:]])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("Nonsense",), "Nonsense"), (("Softmax", {"axis": [1, "a"]}), "attribute 'axis'"), (("",), '"op" is missing')],
)
def test_a_wrong_operator_is_refused(arguments, words):
    with pytest.raises(ferrule.Error, match=words):
        ferrule.Operator(*arguments, backends=["cpu"])(random(2))

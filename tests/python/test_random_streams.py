"""A seed starts one stream for the session, as in ONNX Runtime: runs and trips differ, and sessions agree."""

import concurrent.futures
import math
import os

import numpy as np
import onnxruntime
import pytest
from support import make_graph, make_model, node, open_session

import ferrule

X = np.full((1, 64), 0.5, np.float32)
WEIGHTS = {"ratio": np.float32(0.5), "training": np.array(True)}
DRAWS = {
    "RandomUniform": ("", {"shape": [1, 64], "seed": 3.0}),
    "RandomNormal": ("", {"shape": [1, 64], "seed": 3.0}),
    "RandomUniformLike": ("x", {"seed": 3.0}),
    "RandomNormalLike": ("x", {"seed": 3.0}),
    "Bernoulli": ("x", {"seed": 3.0}),
    "Multinomial": ("x", {"sample_size": 16, "seed": 3.0}),
    "Dropout": ("x ratio training", {"seed": 3}),
}


def draw(op, output, **changes):
    inputs, attributes = DRAWS[op]
    return node(op, inputs, output, **attributes | changes)


def model_of(op, **changes):
    return make_model([draw(op, "y", **changes)], {"x": X}, "y", WEIGHTS)


def runs(session, count, **feed):
    return [session.run(None, {"x": X} | feed)[0].tobytes() for _ in range(count)]


@pytest.mark.parametrize("op", DRAWS)
def test_runs_differ_and_sessions_agree(op):
    model = model_of(op)
    peer = [runs(onnxruntime.InferenceSession(model.SerializeToString()), 5) for _ in range(2)]
    assert len(set(peer[0])) == 5
    assert peer[0] == peer[1]

    expected = runs(open_session(model, backends=["reference"]), 5)
    assert len(set(expected)) == 5
    assert not set(expected) & set(runs(open_session(model_of(op, seed=DRAWS[op][1]["seed"] + 1)), 5))
    # The stream goes on from the stand-in to the engine, and past an eviction.
    session = ferrule.InferenceSession(model)
    got = runs(session, 2)
    session.wait()
    got += runs(session, 1)
    session.trim()
    assert got + runs(session, 2) == expected


@pytest.mark.parametrize("op", DRAWS)
def test_each_trip_of_a_loop_draws_anew(op):
    ports = {"i": np.array(0), "go": np.array(True)}
    body = make_graph([node("Identity", "go", "again"), draw(op, "drawn")], ports, "again drawn")
    model = make_model([node("Loop", ["trips", ""], "y", body=body)], {"x": X}, "y", WEIGHTS | {"trips": np.array(20)})
    session = ferrule.InferenceSession(model)
    trips = [trip.tobytes() for _ in range(2) for trip in session.run(None, {"x": X})[0]]
    assert trips == runs(open_session(model_of(op)), 40)
    assert len(set(trips)) == 40


def test_the_stream_goes_on_when_a_weight_is_fed():
    model = make_model([draw("RandomNormalLike", "n"), node("Add", "n w", "y")], {"x": X, "w": X}, "y", {"w": X})
    session = ferrule.InferenceSession(model)
    assert runs(session, 1) + runs(session, 1, w=X) + runs(session, 1) == runs(ferrule.InferenceSession(model), 3)


def test_threads_share_the_stream_and_repeat_nothing():
    model = model_of("RandomNormal")
    session = ferrule.InferenceSession(model)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        drawn = [each for part in pool.map(runs, [session] * 4, [50] * 4) for each in part]
    assert sorted(drawn) == sorted(runs(open_session(model), 200))


def test_later_draws_have_the_distribution_and_are_independent():
    session = open_session(model_of("RandomNormal", mean=3.0, scale=2.0))
    drawn = np.array([np.frombuffer(each, np.float32) for each in runs(session, 400)])
    assert (drawn.mean(), drawn.std(0).mean()) == pytest.approx((3, 2), abs=0.05)
    assert abs(np.corrcoef(drawn[1:].ravel(), drawn[:-1].ravel())[0, 1]) < 0.03


def test_without_a_seed_sessions_and_forked_children_differ():
    model = model_of("RandomUniform", seed=None)
    session = open_session(model)
    drawn = runs(session, 1) + runs(open_session(model), 1)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, runs(session, 1)[0])
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        drawn += [pipe.read(), *runs(session, 1)]
    os.waitpid(child, 0)
    assert len(set(drawn)) == 4
    assert {len(each) for each in drawn} == {X.nbytes}


def test_the_first_seeded_draw_is_numpys():
    model = make_model([node("RandomUniform", "", "y", shape=[2000], seed=7.0, dtype=11)], {}, "y")
    assert np.array_equal(open_session(model).run(None, {})[0], np.random.RandomState(7).random_sample(2000))


def test_normal_draws_have_the_density_out_into_the_tails():
    count = 2_000_000
    model = make_model([node("RandomNormal", "", "y", shape=[count], seed=1.0, dtype=11)], {}, "y")
    edges = [-np.inf, *np.linspace(-4.2, 4.2, 169), np.inf]
    expected = count * np.diff([math.erf(edge / math.sqrt(2)) / 2 for edge in edges])
    got, _ = np.histogram(open_session(model).run(None, {})[0], edges)
    assert ((got - expected) ** 2 / expected).sum() < 240  # chi-squared with 169 degrees of freedom, at p = 3e-4

"""Giving a live session a precision for each layer."""

import json
import pickle
import threading

import numpy as np
import pytest
from choices_support import CHOICES, WEIGHTS, WIDTH, calibration, exact, feed, forced, lowered, two_layers
from conv_nets import Net
from onnx import helper
from support import (
    assert_close,
    make_graph,
    make_model,
    node,
    open_session,
    random,
    relative_error,
    require_backend,
)

import ferrule

ROUNDED = {"layers": {"first": forced("f16")}}


def answer(session, given=None):
    return session.run(None, given or feed())[0]


# ---- Names ----


def test_every_layer_has_a_name_of_its_own():
    twice = [node("MatMul", "a a", "b", name="inner"), node("MatMul", "b b", "c")]
    function = helper.make_function("local", "Twice", ["a"], ["c"], twice, [helper.make_opsetid("", 21)])
    branch = make_graph([node("MatMul", "x x", "z", name="same")], {}, "z")
    nodes = [
        node("MatMul", "x x", "p", name="same"),
        node("Twice", "p", "q", domain="local", name="call"),
        node("If", "flag", "r", then_branch=branch, else_branch=branch),
        node("MatMul", "n n", "m", name="integers"),
        node("Einsum", "q", "s", equation="ij->ji", name="transposes"),
        node("Gemm", "s r", "y"),
    ]
    model = make_model(nodes, {"x": random(4, 4), "flag": np.array(True), "n": np.ones((2, 2), np.int32)}, "y m")
    model.functions.append(function)
    # Bundles keep these names, so no release may change them.
    expected = ["same", "call/inner", "call/MatMul#3", "same#5", "same#6", "Gemm#9"]
    assert open_session(model).choices()["layers"] == dict.fromkeys(expected)


def test_a_long_name_is_cut_between_characters():
    inner = [node("MatMul", "a a", "b", name="é" * 101)]
    model = make_model([node("Square", "x", "y", domain="local", name="层" * 70)], {"x": random(4, 4)}, "y")
    model.functions.append(helper.make_function("local", "Square", ["a"], ["b"], inner, [helper.make_opsetid("", 21)]))
    assert list(open_session(model).choices()["layers"]) == ["层" * 66 + "/" + "é" * 100]


def test_names_that_are_not_utf8_can_be_given_back():
    model = two_layers(("caf#", "caf$")).SerializeToString()
    session = ferrule.InferenceSession(model.replace(b"caf#", b"caf\xe9").replace(b"caf$", b"caf\xe8"))
    layers = dict(zip(session.choices()["layers"], ["f16", "int8"], strict=True))
    session.set_choices({"layers": layers})
    assert pickle.loads(pickle.dumps(session)).choices()["layers"] == layers


def test_choices_come_back_as_they_were_set():
    session = open_session(two_layers())
    assert session.choices() == {
        "version": 1,
        "layers": {"first": None, "second": None},
        "calibration": [],
        "outcome": None,
    }
    session.set_choices(CHOICES)
    got = session.choices()
    assert (got["layers"], got["outcome"]) == (CHOICES["layers"], CHOICES["outcome"])
    (entry,), (given,) = got["calibration"], CHOICES["calibration"]
    assert (entry["value"], entry["node"], entry["axis"]) == ("x", None, -1)
    for name in ["lowest", "highest", "mean", "rms"]:
        np.testing.assert_array_equal(np.float32(entry[name]), np.float32(given[name]))
    other = open_session(two_layers())
    other.set_choices(json.dumps(got))
    assert other.choices() == got


GOOD = calibration("t", random(3, WIDTH))


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("[", "not JSON"),
        ({"first": "f16"}, 'expected {"layers"'),
        ({"layers": ["first"]}, 'expected {"layers"'),
        ({"layers": {}, "calibrations": []}, "unknown member 'calibrations'.*'calibration'"),
        ({"layers": {"first": {"precision": "f16", "force": True}}}, "'first'.*unknown member 'force'"),
        ({"layers": {"first": {"precision": "f16", "forced": 1}}}, "true or false"),
        ({"calibration": [GOOD | {"counts": 3}]}, "'t'.*unknown member 'counts'"),
        ({"layers": {"frist": "f16"}}, "no layer 'frist'.*'first'"),
        ({"layers": {"tanh": "f16"}}, r"'tanh' \(Tanh\) is not a layer"),
        ({"layers": {"first": "f8"}}, "'first'.*must be f32, f16"),
        ({"layers": {"first": 8}}, "'first'.*must be f32, f16"),
        ({"calibration": [{}]}, 'name of its "value"'),
        ({"calibration": [GOOD | {"value": "u"}]}, "'u'.*no such"),
        ({"calibration": [GOOD | {"node": "first"}]}, "'t'.*no such value"),
        ({"calibration": [GOOD | {"axis": 2}]}, "must be 1 or -1"),
        ({"calibration": [GOOD | {"mean": [0]}]}, '"mean" must be a list'),
        ({"calibration": [GOOD | {"rms": ["nan"] * WIDTH}]}, '"rms" must be a list with a finite'),
        ({"calibration": [GOOD | {"lowest": [99] * WIDTH}]}, "channel 0"),
        ({"layers": {}, "outcome": {"gain": 2}}, '"outcome" must have'),
        ({"version": 2, "layers": {}}, "version 1 only"),
    ],
)
def test_bad_choices_are_refused_and_change_nothing(choices, message):
    session = open_session(two_layers())
    session.set_choices(ROUNDED)
    before = session.choices()
    with pytest.raises(ferrule.Error, match=message):
        session.set_choices(choices)
    assert session.choices() == before


# ---- Adopting ----


@pytest.mark.parametrize("mode", ["strict", "background", "frozen"])
def test_every_shape_and_the_stand_in_use_the_choices_until_they_are_taken_back(mode):
    session = open_session(two_layers(), compile_mode=mode)
    before = answer(open_session(two_layers(), compile_mode=mode))
    answer(session)
    session.set_choices(ROUNDED)
    for rows in [48, 1, 7, 100]:
        assert lowered(session, feed(rows)) == {"first": "f16"}
        assert 1e-6 < relative_error(answer(session, feed(rows)), exact(feed(rows))) < 1e-3
    session.set_choices({})
    np.testing.assert_array_equal(answer(session), before)


def test_a_layer_may_be_more_precise_than_the_option():
    session = open_session(two_layers(), precision="int8")
    session.set_choices({"layers": {"first": "f32", "second": "f32"}})
    np.testing.assert_array_equal(answer(session), answer(open_session(two_layers())))


def test_the_disk_tier_keeps_choices_apart(cache_dir):
    answers = []
    for choices in [{}, ROUNDED, {}, ROUNDED]:
        session = open_session(two_layers(), cache_dir=cache_dir)
        session.set_choices(choices)
        answers.append((answer(session).tobytes(), session.stats()["disk_hits"]))
        session.wait()
    assert [hits for _, hits in answers] == [0, 0, 1, 1]
    assert answers[0][0] == answers[2][0] != answers[1][0] == answers[3][0]


def test_the_disk_tier_and_a_bundle_keep_calibrations_apart(cache_dir, tmp_path):
    net = Net(16)
    net.conv(net.relu(net.conv("x", 16, 3)), 16, 3)
    x = {"x": random(1, 16, 12, 12)}
    model = make_model(net.nodes, x, net.convs[-1], net.weights)

    def calibrated(scale, **options):
        session = open_session(model, **options)
        if scale:
            session.set_choices({"layers": dict.fromkeys(net.convs, forced("int8"))})
            session.build([{"x": scale * random(1, 16, 12, 12, seed=seed)} for seed in range(8)])
        return session

    expected = {scale: answer(calibrated(scale, cache_dir=""), x).tobytes() for scale in [1, 2, None]}
    assert len(set(expected.values())) == 3
    for scale in [*expected, *expected]:
        session = calibrated(scale, cache_dir=cache_dir)
        assert answer(session, x).tobytes() == expected[scale]
        session.wait()
    calibrated(1).save(tmp_path / "model.ferrule")
    assert answer(open_session(tmp_path / "model.ferrule", precision="f32"), x).tobytes() == expected[None]
    assert answer(open_session(tmp_path / "model.ferrule"), x).tobytes() == expected[1]


def test_bodies_of_control_flow_use_them():
    ports = {"i": np.int64(0), "go": np.array(True), "a": (np.float32, None)}
    body = make_graph([node("MatMul", "a u", "b", name="first"), node("Identity", "go", "on")], ports, "on b")
    loop = node("Loop", ["turns", "", "x"], "y", body=body)
    session = open_session(make_model([loop], feed(), "y", {"u": WEIGHTS["u"], "turns": np.array(2)}))
    session.set_choices(ROUNDED)
    assert lowered(session, feed()) == {"first": "f16"}
    assert_close(answer(session), feed()["x"].astype(np.float64) @ WEIGHTS["u"] @ WEIGHTS["u"], 1e-3)


def test_fed_defaults_and_split_batches_use_them():
    model = two_layers()
    model.graph.input.append(helper.make_tensor_value_info("v", 1, [WIDTH, WIDTH]))
    session = open_session(model, batch_split=2)
    fed = feed() | {"v": 2 * WEIGHTS["v"]}
    session.build([fed])
    session.set_choices(ROUNDED)
    compiles = session.stats()["compiles"]
    assert lowered(session, fed) == {"first": "f16"}
    assert_close(answer(session, fed), 2 * exact(fed), 1e-3)
    assert session.stats()["compiles"] == compiles
    assert lowered(session, feed()) == {"first": "f16"}
    assert session.report()["batch_split"]["split_runs"] > 0


def test_profiles_recordings_and_statistics_are_kept():
    session = open_session(two_layers(), compile_mode="frozen")
    session.build([feed(2), feed(9)], "range")
    profiles = session.profiles()
    session.record()
    answer(session, feed(20))
    before = session.stats()
    session.set_choices(ROUNDED)
    assert (session.profiles(), session.stats()["runs"]) == (profiles, before["runs"])
    answer(session, feed(5))
    assert session.stats()["stand_in_runs"] == before["stand_in_runs"]
    answer(session, feed(30))
    session.build((), "range")
    assert [30, WIDTH] in [each["x"]["max"] for each in session.profiles()["inputs"]]


def test_profiles_and_recordings_keep_the_values_that_decide_shapes():
    nodes = [node("Reshape", "x shape", "r"), node("MatMul", "r u", "y", name="first")]
    feeds = [feed() | {"shape": np.int64([rows, -1, WIDTH])} for rows in (2, 3)]
    session = open_session(make_model(nodes, feeds[0], "y", {"u": WEIGHTS["u"]}), compile_mode="frozen")
    session.build(feeds[0], "optimal")
    session.record()
    answer(session, feeds[1])
    for choices in [ROUNDED, {}] * 3:
        session.set_choices(choices)
    session.build((), "optimal")
    (segment,) = session.profiles()["segments"]
    assert sorted(each["shape"]["opt_values"] for each in segment["profiles"]) == [[2, -1, WIDTH], [3, -1, WIDTH]]


def test_a_binding_outlives_the_choices_that_it_was_made_under():
    session, given, y = open_session(two_layers()), feed(), np.zeros((48, WIDTH), np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", given["x"])
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)
    session.set_choices(ROUNDED)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(y, answer(session))


def test_runs_in_flight_give_the_answer_of_the_old_choices_or_of_the_new():
    session, alternatives = open_session(two_layers()), [ROUNDED, {"layers": {"second": forced("f16")}}, {}]
    allowed, seen, is_over = set(), set(), threading.Event()
    for choices in alternatives:
        session.set_choices(choices)
        allowed.add(answer(session).tobytes())

    def serve():
        while not is_over.is_set():
            seen.add(answer(session).tobytes())
            session.report()

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    for choices in alternatives * 20:
        session.set_choices(choices)
        seen.add(answer(session).tobytes())
    is_over.set()
    for thread in threads:
        thread.join()
    assert seen == allowed


def test_the_old_engines_and_weights_are_freed():
    def resident():
        with open("/proc/self/statm") as numbers:
            return 4096 * int(numbers.read().split()[1])

    weights, x = random(2048, 2048), {"x": random(16, 2048)}
    session = open_session(make_model([node("MatMul", "x w", "y", name="first")], x, "y", {"w": weights}))
    session.build(x)
    before, prepared = resident(), session.stats()["prepared_bytes"]
    for choices in [ROUNDED, {}] * 2 + [ROUNDED]:
        session.set_choices(choices)
    assert session.stats()["prepared_bytes"] < 0.6 * prepared
    assert resident() < before


# ---- Other devices ----


def test_openvino_knows_only_the_option_and_leaves_a_more_precise_layer_to_cpu():
    require_backend("openvino")
    session = open_session(two_layers(), device="openvino:CPU", precision="int8", min_segment_size=1)
    session.build([feed(2), feed(48)], "range")
    assert_close(answer(session), exact(feed()), 2e-2)
    session.set_choices({"layers": {"first": "f32", "second": "int8"}})
    report = session.report()
    placed = {name: segment["backend"] for segment in report["segments"] for name in segment["nodes"]}
    assert (placed["first"], placed["second"]) == ("cpu", "openvino")
    assert "f32 was chosen for it" in report["refusals"][0]["reason"]
    compiles = session.stats()["compiles"]
    assert_close(answer(session, feed(9)), exact(feed(9)), 2e-2)
    assert session.stats()["compiles"] == compiles


def test_shapes_that_were_recorded_under_another_partition_with_openvino_are_built():
    require_backend("openvino")
    options = {"device": "openvino:CPU", "precision": "int8", "min_segment_size": 1, "compile_mode": "frozen"}
    session = open_session(two_layers(), **options)
    session.record()
    answer(session)
    session.set_choices({"layers": {"first": "f32"}})
    session.build()
    before = session.stats()["stand_in_runs"]
    assert_close(answer(session), exact(feed()), 2e-2)
    assert session.stats()["stand_in_runs"] == before
